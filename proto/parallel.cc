#include "proto/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "proto/clock.h"
#include "proto/machine.h"

namespace paramd {
namespace {

// Less is done before a helper has woken.
constexpr size_t kLeastBytes = size_t{2} << 20;

struct Task {
  void Run() {
    for (size_t i = next++; i < count; i = next++) work(i);
  }

  const size_t count;
  const absl::FunctionRef<void(size_t)> work;
  std::atomic<size_t> next = 0;
  std::atomic<int> helpers = 0;
};

class Pool {
 public:
  Pool() {
    for (int i = 1; i < WorkerThreads(); ++i) std::thread([this] { Help(); }).detach();
  }

  void Run(Task& task) {
    bool offered = false;
    {
      const absl::MutexLock lock(mu_);
      offered = task_ == nullptr;
      if (offered) task_ = &task;
    }
    if (offered) ++started_;
    task.Run();
    if (!offered) return;
    {
      const absl::MutexLock lock(mu_);
      task_ = nullptr;
    }
    while (task.helpers > 0) sched_yield();
  }

 private:
  void Help() {
    const auto has_work = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return task_ != nullptr && task_->next < task_->count;
    };
    while (true) {
      Task* task = nullptr;
      {
        const absl::MutexLock lock(mu_, absl::Condition(&has_work));
        task = task_;
        ++task->helpers;
      }
      const uint64_t started = started_;
      task->Run();
      --task->helpers;
      // One task often follows another, and to wake takes longer than that.
      for (const absl::Time end = Now() + absl::Microseconds(100);
           started_ == started && Now() < end;)
        sched_yield();
    }
  }

  absl::Mutex mu_;
  Task* task_ ABSL_GUARDED_BY(mu_) = nullptr;
  std::atomic<uint64_t> started_ = 0;
};

}  // namespace

void ParallelFor(size_t count, size_t bytes, absl::FunctionRef<void(size_t)> work) {
  if (count < 2 || bytes < kLeastBytes || WorkerThreads() < 2) {
    for (size_t i = 0; i < count; ++i) work(i);
    return;
  }
  static absl::NoDestructor<Pool> pool;
  Task task{count, work};
  pool->Run(task);
}

}  // namespace paramd
