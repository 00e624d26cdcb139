#ifndef PARAMD_CLIENT_INTERNAL_CALLS_WORKER_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_WORKER_H_

#include <cstdint>
#include <deque>
#include <future>
#include <utility>

#include "absl/status/status.h"
#include "proto/base/executor.h"
#include "proto/base/mutex.h"

namespace paramd::internal {

// Runs a client's asynchronous calls in order on one thread, which starts with the first of them.
// Thread-safe.
class Worker {
 public:
  using Call = std::packaged_task<absl::Status()>;

  Worker() = default;
  // Runs the calls that are left.
  ~Worker() {
    const MutexLock lock(mu_);
    stopping_ = true;
  }

  std::future<absl::Status> Submit(Call call) {
    const MutexLock lock(mu_);
    if (!thread_.valid()) thread_ = Task([this] { Run(); });
    ++submitted_;
    return calls_.emplace_back(std::move(call)).get_future();
  }

  // Waits for the calls submitted so far.
  void Drain() {
    const MutexLock lock(mu_);
    mu_.Await([&, last = submitted_]()
                  ABSL_NO_THREAD_SAFETY_ANALYSIS { return finished_ >= last; });
  }

 private:
  void Run() {
    const auto has_news = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return stopping_ || !calls_.empty();
    };
    const MutexLock lock(mu_);
    for (mu_.Await(has_news); !calls_.empty(); mu_.Await(has_news)) {
      Call call = std::move(calls_.front());
      calls_.pop_front();
      mu_.unlock();
      std::exchange(call, {})();
      mu_.lock();
      ++finished_;
    }
  }

  Mutex mu_;
  std::deque<Call> calls_ ABSL_GUARDED_BY(mu_);
  uint64_t submitted_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t finished_ ABSL_GUARDED_BY(mu_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  Task thread_ ABSL_GUARDED_BY(mu_);  // Last, so that it is joined first.
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_WORKER_H_
