// The clock of every lease, deadline and timeout.

#ifndef PARAMD_PROTO_CLOCK_H_
#define PARAMD_PROTO_CLOCK_H_

#include <ctime>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace paramd {

// A time that never steps, whatever an operator or NTP does to the wall clock. It counts from the
// machine's boot, so it means nothing in another process: a time that is stored, sent or shown
// comes from absl::Now(). It runs on while the machine is suspended, as the peers' clocks do.
inline absl::Time Now() {
  timespec since_boot{};
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  return absl::TimeFromTimespec(since_boot);
}

// Waits until `holds()` or the deadline, and returns whether it holds. Abseil's own
// AwaitWithDeadline goes by the wall clock.
template <typename Predicate>
bool AwaitUntil(absl::Mutex& mu, const Predicate& holds, absl::Time deadline)
    ABSL_SHARED_LOCKS_REQUIRED(mu) {
  return holds() || mu.AwaitWithTimeout(absl::Condition(&holds), deadline - Now());
}

}  // namespace paramd

#endif  // PARAMD_PROTO_CLOCK_H_
