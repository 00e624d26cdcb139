#include "server/shard/slot_collector.h"

#include "proto/base/environment.h"

namespace paramd {

void SlotCollector::Start(absl::Span<const JobPtr> jobs) {
  Await(/*hurry=*/true);
  std::vector<std::weak_ptr<Tensor>> tensors;
  for (const JobPtr& job : jobs) {
    for (const Entry& entry : job->Entries()) tensors.push_back(entry.tensor);
  }
  done_ = hurried_ = false;
  const MutexLock lock(mu_);
  work_ = Future([this, tensors = std::move(tensors)] { Run(tensors); });
}

void SlotCollector::Run(const std::vector<std::weak_ptr<Tensor>>& tensors) {
  // The cut that has started it ends first.
  absl::Duration owed = absl::Milliseconds(100);
  for (const std::weak_ptr<Tensor>& wanted : tensors) {
    const std::shared_ptr<Tensor> tensor = wanted.lock();
    Tensor::Cursor cursor;
    for (bool more = tensor != nullptr; more;) {
      if (interrupted_) return;
      if (owed > absl::Milliseconds(1) && !hurried_) Sleep(std::exchange(owed, {}));
      const absl::Time start = Now();
      more = tensor->Purge(cursor);
      owed += 3 * std::min(Now() - start, absl::Milliseconds(20));
    }
  }
  done_ = true;
}

void SlotCollector::Await(bool hurry) {
  if (hurry) hurried_ = true;
  mu_.lock();
  const Task work = work_;
  mu_.unlock();
  work.Wait();
}

}  // namespace paramd
