#ifndef PARAMD_PROTO_BASE_MUTEX_H_
#define PARAMD_PROTO_BASE_MUTEX_H_

#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "proto/base/environment.h"

namespace paramd {

// An absl::Mutex whose waits go by Now(), and which a simulation can schedule.
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (Environment::Simulated() != nullptr) return LockSimulated(/*shared=*/false);
    mu_.lock();
  }
  void lock_shared() ABSL_SHARED_LOCK_FUNCTION() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (Environment::Simulated() != nullptr) return LockSimulated(/*shared=*/true);
    mu_.lock_shared();
  }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return mu_.try_lock();
  }
  void unlock() ABSL_UNLOCK_FUNCTION() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mu_.unlock();
    if (Environment* simulated = Environment::Simulated()) simulated->Wake(this);
  }
  void unlock_shared() ABSL_UNLOCK_FUNCTION() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mu_.unlock_shared();
    if (Environment* simulated = Environment::Simulated()) simulated->Wake(this);
  }

  // Lets go of the mutex until `holds()` or the deadline, and returns whether it holds. The
  // predicate is tested each time that any thread unlocks the mutex, and on that thread, so it may
  // read only what changes under the mutex.
  template <typename Predicate>
  bool AwaitUntil(const Predicate& holds, absl::Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    return holds() || Wait(holds, deadline);
  }
  template <typename Predicate>
  void Await(const Predicate& holds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    AwaitUntil(holds, absl::InfiniteFuture());
  }

 private:
  void LockSimulated(bool shared);
  bool Wait(absl::FunctionRef<bool()> holds, absl::Time deadline);

  absl::Mutex mu_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mu) ABSL_EXCLUSIVE_LOCK_FUNCTION(mu) : mu_(mu) { mu_.lock(); }
  // Locks the mutex at a moment when `holds()`.
  template <typename Predicate>
  MutexLock(Mutex& mu, const Predicate& holds) ABSL_EXCLUSIVE_LOCK_FUNCTION(mu) : mu_(mu) {
    mu_.lock();
    mu_.Await(holds);
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mu_.unlock(); }

 private:
  Mutex& mu_;
};

class ABSL_SCOPED_LOCKABLE ReaderMutexLock {
 public:
  explicit ReaderMutexLock(Mutex& mu) ABSL_SHARED_LOCK_FUNCTION(mu) : mu_(mu) { mu_.lock_shared(); }
  ReaderMutexLock(const ReaderMutexLock&) = delete;
  ReaderMutexLock& operator=(const ReaderMutexLock&) = delete;
  ~ReaderMutexLock() ABSL_UNLOCK_FUNCTION() { mu_.unlock_shared(); }

 private:
  Mutex& mu_;
};

// A lock for long work, for which a thread can stop waiting.
class TimedMutex {
 public:
  using Lock = std::unique_lock<TimedMutex>;

  // The result is false if the deadline has passed first.
  Lock LockBy(absl::Time deadline);
  Lock LockWhenFree() { return LockBy(absl::InfiniteFuture()); }
  void unlock();

 private:
  Mutex mu_;
  bool held_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_MUTEX_H_
