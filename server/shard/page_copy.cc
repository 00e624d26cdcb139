#include "server/shard/page_copy.h"

namespace paramd {

void SendPages(absl::Span<const JobPtr> jobs, LogShipper& shipper, Progress& progress,
               Turns* turns) {
  struct Copy {
    JobPtr job;
    Replication::PageCursor cursor;
    uint64_t bytes_left;
  };
  std::vector<Copy> copies;
  uint64_t total = 0;
  for (const JobPtr& job : jobs) {
    for (const Entry& entry : job->Entries()) {
      copies.push_back({job, {entry.name(), entry.origin}, entry.tensor->bytes()});
      total += copies.back().bytes_left;
    }
  }
  Progress::Scope work(progress, total, /*interruptible=*/false);
  for (auto& [job, cursor, bytes_left] : copies) {
    while (!shipper.closed()) {
      // The wait is short, so that a shipper that has been closed is noticed.
      absl::StatusOr<Turns::Turn> turn =
          turns == nullptr ? Turns::Turn()
                           : turns->TakeBy(Turns::Scope::Ledger(), "seeding a standby",
                                           Now() + absl::Milliseconds(100));
      if (!turn.ok()) continue;
      if (!job->replication().SendPage(shipper, cursor)) break;
      *turn = {};
      const uint64_t bytes = std::min(bytes_left, std::exchange(cursor.position.bytes, 0));
      bytes_left -= bytes;
      work.on_bytes()(bytes).IgnoreError();
      shipper.AwaitLull();
    }
    work.on_bytes()(bytes_left).IgnoreError();
  }
}

}  // namespace paramd
