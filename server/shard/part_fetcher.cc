#include "server/shard/part_fetcher.h"

#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/storage/chunked_source.h"

namespace paramd {
namespace {

// The shard's own primary first, then the others, then their standbys. The spares come last: one
// may have been a primary that was replaced before its standby had all snapshots.
std::vector<std::string> Sources(const Pool::View& view, uint32_t shard) {
  const v1::ClusterMap& map = *view.map;
  std::vector<std::string> addresses;
  for (const auto process : {&v1::Seat::primary, &v1::Seat::standby}) {
    for (int i = 0; i < map.seats_size(); ++i) {
      const v1::Seat& seat = map.seats((static_cast<int>(shard) + i) % map.seats_size());
      if (!(seat.*process)().address().empty()) addresses.push_back((seat.*process)().address());
    }
  }
  for (const v1::Process& process : view.processes) {
    if (std::ranges::count(addresses, process.address()) == 0)
      addresses.push_back(process.address());
  }
  return addresses;
}

}  // namespace

absl::Status PartFetcher::FetchPart(const v1::Manifest& manifest, uint32_t part) {
  v1::PeerRequest request = peers_.Envelope(options_.shard);
  v1::PeerRequest::ReadPart& read = *request.mutable_read_part();
  read.mutable_manifest()->set_job(manifest.job());
  read.mutable_manifest()->set_name(manifest.name());
  read.mutable_manifest()->set_id(manifest.id());
  read.set_part(part);
  absl::Status trouble;
  for (const std::string& address : Sources(pool_.view(), options_.shard)) {
    if (address == options_.pool.address) continue;
    const std::unique_ptr<PeerChannel> channel = peers_.Dial(address);
    const auto fetch = [&](uint64_t offset, uint32_t bytes) -> absl::StatusOr<absl::Cord> {
      v1::PeerRequest own = request;
      own.mutable_read_part()->set_offset(offset);
      own.mutable_read_part()->set_bytes(bytes);
      v1::PeerResponse response;
      RETURN_IF_ERROR(channel->Call(own, Now() + absl::Seconds(3), response));
      return response.chunk();
    };
    absl::Status status = shard_.archive().Keep(
        manifest, part,
        *OpenChunked(
            absl::StrFormat("part %d of snapshot %s on %s", part, Quoted(manifest.name()), address),
            manifest.parts(static_cast<int>(part)).bytes(), fetch));
    if (status.ok() || absl::IsResourceExhausted(status)) return status;
    if (!absl::IsNotFound(status) && !absl::IsDataLoss(status)) trouble = std::move(status);
  }
  return trouble;
}

// A save that is tried again keeps its id, so a file can be left from a cut that never counted.
absl::StatusOr<bool> PartFetcher::HasPart(const v1::Manifest& manifest, uint32_t part) {
  const Archive& archive = shard_.archive();
  const Path path = PartPath(archive.Directory(manifest), part);
  ASSIGN_OR_RETURN(const bool exists, archive.fs().Exists(path));
  const v1::Manifest::Part& wanted = manifest.parts(static_cast<int>(part));
  const std::pair key(manifest.id(), wanted.checksum());
  if (!exists || identified_.contains(key)) return exists;
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, archive.fs().OpenToRead(path));
  const absl::Status identity = CheckIdentity(*source, wanted);
  if (absl::IsDataLoss(identity)) return false;
  RETURN_IF_ERROR(identity);
  identified_.insert(key);
  return true;
}

absl::Status PartFetcher::Fetch(const v1::PeerRequest::Fetch& request) {
  const MutexLock lock(mu_);
  std::vector<v1::Manifest> manifests;
  for (const v1::Manifest& extra : request.manifests()) {
    if (extra.id() == 0) continue;
    RETURN_IF_ERROR(CheckManifest(extra));
    RETURN_IF_ERROR(CheckPlainName("job", extra.job()));
    manifests.push_back(extra);
  }
  shard_.ReadLedger([&](const v1::Ledger& ledger) {
    manifests.insert(manifests.end(), ledger.snapshots().rbegin(), ledger.snapshots().rend());
    manifests.insert(manifests.end(), ledger.unlisted().begin(), ledger.unlisted().end());
  });
  const Archive& archive = shard_.archive();
  std::erase_if(identified_, [&](const auto& key) {
    return std::ranges::count(manifests, key.first, &v1::Manifest::id) == 0;
  });
  absl::Status status;
  for (const v1::Manifest& manifest : manifests) {
    for (const uint32_t part : archive.PartsHere(manifest)) {
      ASSIGN_OR_RETURN(const bool here, HasPart(manifest, part));
      if (!here) status.Update(FetchPart(manifest, part));
    }
  }
  return status;
}

}  // namespace paramd
