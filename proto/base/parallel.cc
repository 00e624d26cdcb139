#include "proto/base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "absl/base/no_destructor.h"
#include "proto/base/environment.h"
#include "proto/base/executor.h"
#include "proto/base/machine.h"

namespace paramd {
namespace {

// Less is done before a helper has woken.
constexpr size_t kLeastBytes = size_t{2} << 20;

struct Loop {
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
    for (int i = 1; i < WorkerThreads(); ++i) Detach([this] { Help(); });
  }

  void Run(Loop& loop) {
    bool offered = false;
    {
      const MutexLock lock(mu_);
      offered = loop_ == nullptr;
      if (offered) loop_ = &loop;
    }
    if (offered) ++started_;
    loop.Run();
    if (!offered) return;
    {
      const MutexLock lock(mu_);
      loop_ = nullptr;
    }
    while (loop.helpers > 0) sched_yield();
  }

 private:
  void Help() {
    const auto has_work = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return loop_ != nullptr && loop_->next < loop_->count;
    };
    while (true) {
      Loop* loop = nullptr;
      {
        const MutexLock lock(mu_, has_work);
        loop = loop_;
        ++loop->helpers;
      }
      const uint64_t started = started_;
      loop->Run();
      --loop->helpers;
      // One loop often follows another, and to wake takes longer than that.
      for (const absl::Time end = Now() + absl::Microseconds(100);
           started_ == started && Now() < end;)
        sched_yield();
    }
  }

  Mutex mu_;
  Loop* loop_ ABSL_GUARDED_BY(mu_) = nullptr;
  std::atomic<uint64_t> started_ = 0;
};

}  // namespace

void ParallelFor(size_t count, size_t bytes, absl::FunctionRef<void(size_t)> work) {
  // The helpers spin, which would stop virtual time.
  if (count < 2 || bytes < kLeastBytes || WorkerThreads() < 2 ||
      Environment::Simulated() != nullptr) {
    for (size_t i = 0; i < count; ++i) work(i);
    return;
  }
  static absl::NoDestructor<Pool> pool;
  Loop loop{count, work};
  pool->Run(loop);
}

}  // namespace paramd
