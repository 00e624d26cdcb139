#include "proto/base/executor.h"

#include <pthread.h>

#include <deque>
#include <thread>
#include <vector>

namespace paramd {
namespace {

constexpr absl::Duration kIdleLife = absl::Seconds(2);

class ThreadCache {
 public:
  static ThreadCache& Get() {
    // Never destroyed, because idle threads outlive main. A forked child has none of the threads,
    // and so starts afresh.
    static ThreadCache* cache = [] {
      pthread_atfork(nullptr, nullptr, [] { new (&Get()) ThreadCache; });
      return new ThreadCache;
    }();
    return *cache;
  }

  void Run(absl::AnyInvocable<void()> work) {
    {
      const MutexLock lock(mu_);
      if (queue_.size() < idle_) return queue_.push_back(std::move(work));
    }
    std::thread([this, work = std::move(work)]() mutable {
      for (; work != nullptr; work = AwaitWork()) std::exchange(work, nullptr)();
    }).detach();
  }

 private:
  // Returns null once the thread is to end.
  absl::AnyInvocable<void()> AwaitWork() {
    const auto has_work = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !queue_.empty(); };
    const MutexLock lock(mu_);
    ++idle_;
    const bool found = mu_.AwaitUntil(has_work, Now() + kIdleLife);
    --idle_;
    if (!found) return nullptr;
    absl::AnyInvocable<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  Mutex mu_;
  // Never longer than there are idle threads.
  std::deque<absl::AnyInvocable<void()>> queue_ ABSL_GUARDED_BY(mu_);
  size_t idle_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace

void Detach(absl::AnyInvocable<void()> work) {
  if (Environment* simulated = Environment::Simulated()) return simulated->Spawn(std::move(work));
  ThreadCache::Get().Run(std::move(work));
}

absl::Status InParallel(size_t count, absl::FunctionRef<absl::Status(size_t)> work) {
  std::vector<Future<absl::Status>> others;
  for (size_t i = 1; i < count; ++i) others.emplace_back([work, i] { return work(i); });
  absl::Status status = count == 0 ? absl::OkStatus() : work(0);
  for (const Future<absl::Status>& other : others) {
    const absl::Status& theirs = other.Get();
    const bool worse = !theirs.ok() && !absl::IsUnavailable(theirs) && absl::IsUnavailable(status);
    if (status.ok() || worse) status = theirs;
  }
  return status;
}

}  // namespace paramd
