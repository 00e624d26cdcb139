#ifndef PARAMD_PROTO_BASE_BACKOFF_H_
#define PARAMD_PROTO_BASE_BACKOFF_H_

#include <algorithm>
#include <utility>

#include "absl/time/time.h"
#include "proto/base/environment.h"
#include "proto/base/notification.h"

namespace paramd {

// The pauses between the tries of something that may fail for a while. Each is twice the one
// before, up to a limit. Not thread-safe.
//
//   for (Backoff backoff(first, most); !Try().ok();) {
//     if (!backoff.Pause(deadline)) return TimedOut();
//   }
class Backoff {
 public:
  Backoff(absl::Duration first, absl::Duration most) : first_(first), most_(most), next_(first) {}

  // For a caller that does its own waiting.
  absl::Duration Next() {
    return std::exchange(next_, std::min(std::max(2 * next_, absl::Milliseconds(1)), most_));
  }
  // Whether the tries have failed so often that the pauses no longer grow.
  bool at_limit() const { return next_ >= most_; }
  // After a success.
  void Reset() { next_ = first_; }

  // Sleeps for the next pause. False if the deadline, or `stop`, has come by its end.
  bool Pause(absl::Time deadline = absl::InfiniteFuture()) {
    Sleep(std::min(Next(), deadline - Now()));
    return Now() < deadline;
  }
  bool Pause(const Notification& stop) { return !stop.WaitFor(Next()); }

 private:
  absl::Duration first_;
  absl::Duration most_;
  absl::Duration next_;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_BACKOFF_H_
