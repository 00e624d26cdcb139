#include "proto/base/mutex.h"

namespace paramd {

// All simulated threads share one real thread, which must never block. So they only ever try the
// real mutex, and leave the waiting to the simulation.
void Mutex::LockSimulated(bool shared) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Environment& simulated = *Environment::Simulated();
  simulated.Preempt();
  while (!(shared ? mu_.try_lock_shared() : mu_.try_lock()))
    simulated.Block(this, [] { return true; }, absl::InfiniteFuture());
}

bool Mutex::Wait(absl::FunctionRef<bool()> holds,
                 absl::Time deadline) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Environment* simulated = Environment::Simulated();
  if (simulated == nullptr) {
    const auto condition = [&] { return holds(); };
    if (deadline == absl::InfiniteFuture()) {
      mu_.Await(absl::Condition(&condition));
      return true;
    }
    // Abseil's own AwaitWithDeadline goes by the wall clock.
    return mu_.AwaitWithTimeout(absl::Condition(&condition), deadline - Now());
  }
  do {
    unlock();
    simulated->Block(this, holds, deadline);
    lock();
    if (holds()) return true;
  } while (Now() < deadline);
  return false;
}

TimedMutex::Lock TimedMutex::LockBy(absl::Time deadline) {
  const auto is_free = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !held_; };
  const MutexLock lock(mu_);
  if (!mu_.AwaitUntil(is_free, deadline)) return {};
  held_ = true;
  return {*this, std::adopt_lock};
}

void TimedMutex::unlock() {
  const MutexLock lock(mu_);
  held_ = false;
}

}  // namespace paramd
