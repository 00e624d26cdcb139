#ifndef PARAMD_SERVER_HEALTH_DOORBELL_H_
#define PARAMD_SERVER_HEALTH_DOORBELL_H_

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace paramd {

// Wakes one thread. A ring that nobody waits for is kept. Thread-safe.
class Doorbell {
 public:
  void Ring() {
    const absl::MutexLock lock(mu_);
    rung_ = true;
  }

  void Await(absl::Duration most) {
    const absl::MutexLock lock(mu_);
    mu_.AwaitWithTimeout(absl::Condition(&rung_), most);
    rung_ = false;
  }

 private:
  absl::Mutex mu_;
  bool rung_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_HEALTH_DOORBELL_H_
