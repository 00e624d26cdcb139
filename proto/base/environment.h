// Clocks, sleep and randomness. The daemon and the client get them only here, so that one seed can
// decide them all in a simulation.

#ifndef PARAMD_PROTO_BASE_ENVIRONMENT_H_
#define PARAMD_PROTO_BASE_ENVIRONMENT_H_

#include <cstdint>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace paramd {

// What a simulation puts in the place of the operating system's clocks, threads and randomness. It
// runs one thread at a time. Other code uses the functions below, and Mutex and the executor.
class Environment {
 public:
  // Null in production, so the real clocks and threads cost one test of a pointer.
  static Environment* Simulated() { return simulated_; }

  virtual absl::Time Now() = 0;
  virtual absl::Time WallTime() = 0;
  virtual uint64_t Random() = 0;

  // Starts a thread in the caller's process.
  virtual void Spawn(absl::AnyInvocable<void()> work) = 0;
  // May let other threads run first, as the operating system may at any lock.
  virtual void Preempt() = 0;
  // Suspends the caller until the deadline, or until a Wake for `key` finds `ready` true.
  virtual void Block(const void* key, absl::FunctionRef<bool()> ready, absl::Time deadline) = 0;
  virtual void Wake(const void* key) = 0;

 protected:
  // While the object lives, it is the environment of the whole process.
  Environment() { simulated_ = this; }
  ~Environment() { simulated_ = nullptr; }

 private:
  static inline Environment* simulated_ = nullptr;
};

// The time of every lease, deadline and timeout. It never steps, whatever an operator or NTP does
// to the wall clock. It counts from the machine's boot, so it means nothing in another process. It
// runs on while the machine is suspended, as the peers' clocks do.
absl::Time Now();

// The time to store, send or show. It can jump in either direction.
absl::Time WallTime();

void Sleep(absl::Duration duration);

// A random number other than 0.
uint64_t RandomId();

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_ENVIRONMENT_H_
