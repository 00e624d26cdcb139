#include "server/shard/part_fetcher.h"

#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/storage/chunked_source.h"

namespace paramd {
namespace {

// How long a load waits for the only process that has a part, as while that restarts.
constexpr absl::Duration kHolderGrace = absl::Seconds(30);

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

absl::StatusOr<bool> PartFetcher::FetchPart(const v1::Manifest& manifest, uint32_t part) {
  v1::PeerRequest::ReadPart request;
  request.mutable_manifest()->set_job(manifest.job());
  request.mutable_manifest()->set_name(manifest.name());
  request.mutable_manifest()->set_id(manifest.id());
  request.set_part(part);

  absl::Status trouble;
  for (const std::string& address : Sources(pool_->view(), options_.shard)) {
    if (address == options_.pool.address) continue;
    const std::unique_ptr<PeerChannel> channel = peers_.Dial(address);
    const auto read = [&](uint64_t offset, uint32_t bytes) -> absl::StatusOr<absl::Cord> {
      v1::PeerRequest::ReadPart chunk = request;
      chunk.set_offset(offset);
      chunk.set_bytes(bytes);
      ASSIGN_OR_RETURN(const v1::ReadPartReply reply,
                       channel->Call(peers_.Envelope(options_.shard), std::move(chunk),
                                     Now() + absl::Seconds(3)));
      return reply.chunk();
    };
    const std::string name =
        absl::StrFormat("part %d of snapshot %s on %s", part, Quoted(manifest.name()), address);
    absl::Status status = archive_.Keep(
        manifest, part, *OpenChunked(name, manifest.parts(static_cast<int>(part)).bytes(), read));
    if (status.ok()) return true;
    if (absl::IsResourceExhausted(status)) return status;
    if (!absl::IsNotFound(status) && !absl::IsDataLoss(status)) trouble = std::move(status);
  }
  RETURN_IF_ERROR(trouble);
  return false;
}

absl::StatusOr<bool> PartFetcher::FetchMissing(absl::Span<const v1::Manifest> manifests) {
  absl::Status status;
  bool all = true;
  for (const v1::Manifest& manifest : manifests) {
    for (const uint32_t part : archive_.PartsHere(manifest)) {
      ASSIGN_OR_RETURN(const bool here,
                       archive_.fs().Exists(PartPath(archive_.Directory(manifest), part)));
      const absl::StatusOr<bool> fetched = here ? true : FetchPart(manifest, part);
      status.Update(fetched.status());
      all &= fetched.value_or(false);
    }
  }
  RETURN_IF_ERROR(status);
  return all;
}

absl::Status PartFetcher::Fetch(const v1::PeerRequest::Fetch& request) {
  if (pool_ == nullptr) return absl::OkStatus();
  const MutexLock lock(mu_);
  std::vector<v1::Manifest> manifests;
  for (const v1::Manifest& extra : request.manifests()) {
    if (extra.id() == 0) continue;
    RETURN_IF_ERROR(CheckManifest(extra));
    RETURN_IF_ERROR(CheckPlainName("job", extra.job()));
    manifests.push_back(extra);
  }
  ledger_.Read([&](const v1::Ledger& ledger) {
    manifests.insert(manifests.end(), ledger.snapshots().rbegin(), ledger.snapshots().rend());
    manifests.insert(manifests.end(), ledger.unlisted().begin(), ledger.unlisted().end());
  });
  return FetchMissing(manifests).status();
}

absl::Status PartFetcher::Require(absl::Span<const v1::Manifest> manifests) {
  if (pool_ == nullptr || manifests.empty()) return absl::OkStatus();
  const MutexLock lock(mu_);
  const absl::StatusOr<bool> fetched = FetchMissing(manifests);
  missing_since_ = std::min(missing_since_, Now());
  if (!fetched.value_or(false) && Now() - missing_since_ < kHolderGrace) {
    return absl::UnavailableError(
        absl::StrCat("the shard waits for its part of snapshot ", Quoted(manifests[0].name()), ": ",
                     fetched.ok() ? "no process that is up has it" : fetched.status().message()));
  }
  missing_since_ = absl::InfiniteFuture();
  return absl::OkStatus();
}

}  // namespace paramd
