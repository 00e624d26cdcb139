#include "server/leader/backups.h"

#include <algorithm>

namespace paramd {

absl::Status Backups::Run() {
  const MutexLock lock(mu_);
  absl::Status status = CopyAndDrop();
  failed_ = !status.ok();
  return status;
}

absl::Status Backups::CopyAndDrop() {
  // Saves go on meanwhile. A snapshot that one of them retires keeps its backup until a later run
  // has copied the snapshot that takes its place.
  v1::PeerRequest::BackUp drop;
  drop.set_drop_retired(true);
  uint64_t version = 0;
  shard_.ledger().Read([&](const v1::Ledger& ledger) {
    version = ledger.version();
    for (const v1::Manifest& manifest : ledger.retired()) drop.add_retired(manifest.id());
  });
  // A standby that has taken over early may lack the parts that it is to back up.
  const absl::Status fetched =
      coordinator_.Ask(v1::PeerRequest::Fetch(), absl::InfiniteFuture()).status();

  ASSIGN_OR_RETURN(const std::vector<v1::BackUpReply> copied,
                   coordinator_.Ask(v1::PeerRequest::BackUp(), absl::InfiniteFuture()));
  if (copied.empty() || std::ranges::any_of(copied, [&](const v1::BackUpReply& shard) {
        return shard.ledger_version() < version;
      }))
    return absl::UnavailableError("a shard has yet to hear of the newest snapshot");
  RETURN_IF_ERROR(coordinator_.Ask(drop, absl::InfiniteFuture()).status());
  return fetched;
}

}  // namespace paramd
