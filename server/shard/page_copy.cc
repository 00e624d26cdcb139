#include "server/shard/page_copy.h"

namespace paramd {

void SendPages(absl::Span<const JobPtr> jobs, LogShipper& shipper, Progress& progress) {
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
    while (!shipper.closed() && job->replication().SendPage(shipper, cursor)) {
      const uint64_t bytes = std::min(bytes_left, std::exchange(cursor.position.bytes, 0));
      bytes_left -= bytes;
      work.on_bytes()(bytes).IgnoreError();
      shipper.AwaitLull();
    }
    work.on_bytes()(bytes_left).IgnoreError();
  }
}

}  // namespace paramd
