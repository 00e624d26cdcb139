#ifndef PARAMD_PROTO_BASE_NOTIFICATION_H_
#define PARAMD_PROTO_BASE_NOTIFICATION_H_

#include <atomic>

#include "absl/time/time.h"
#include "proto/base/environment.h"
#include "proto/base/mutex.h"

namespace paramd {

// Tells any number of threads that something has happened for good. Thread-safe.
class Notification {
 public:
  // A second call does nothing.
  void Notify() {
    const MutexLock lock(mu_);
    notified_ = true;
  }

  bool notified() const { return notified_; }

  // Returns whether it has been notified.
  bool WaitUntil(absl::Time deadline) const {
    const MutexLock lock(mu_);
    return mu_.AwaitUntil([&] { return notified(); }, deadline);
  }
  bool WaitFor(absl::Duration most) const { return WaitUntil(Now() + most); }
  void Wait() const { WaitUntil(absl::InfiniteFuture()); }

 private:
  mutable Mutex mu_;
  std::atomic<bool> notified_ = false;
};

// Has one thread look for work, again and again. A Wake that nobody waits for is kept.
// Thread-safe.
class Wakeup {
 public:
  void Wake() {
    const MutexLock lock(mu_);
    woken_ = true;
  }

  void WaitFor(absl::Duration most) {
    const MutexLock lock(mu_);
    mu_.AwaitUntil([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return woken_; }, Now() + most);
    woken_ = false;
  }

 private:
  Mutex mu_;
  bool woken_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_NOTIFICATION_H_
