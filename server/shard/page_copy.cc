#include "server/shard/page_copy.h"

#include <tuple>

namespace paramd {

void SendPages(absl::Span<Job* const> jobs, LogShipper& shipper, Progress& progress) {
  std::vector<std::tuple<Job*, uint64_t, uint64_t>> tensors;
  uint64_t total = 0;
  for (Job* job : jobs) {
    for (const Entry& entry : job->Entries())
      total += std::get<2>(tensors.emplace_back(job, entry.generation, entry.tensor->bytes()));
  }
  Progress::Scope work(progress, total, /*interruptible=*/false);

  for (auto [job, generation, left] : tensors) {
    for (Tensor::Cursor cursor; !shipper.closed() && job->SendPage(shipper, generation, cursor);) {
      const uint64_t bytes = std::min(left, std::exchange(cursor.bytes, 0));
      left -= bytes;
      work.on_bytes()(bytes).IgnoreError();
      shipper.AwaitLull();
    }
    work.on_bytes()(left).IgnoreError();
  }
}

}  // namespace paramd
