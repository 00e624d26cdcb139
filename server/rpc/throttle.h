#ifndef PARAMD_SERVER_RPC_THROTTLE_H_
#define PARAMD_SERVER_RPC_THROTTLE_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace paramd {

// Bounds the bytes of the messages that are being worked on. Those that wait stay in their sockets,
// and go in the order in which they came. Thread-safe.
class Throttle {
 public:
  // Smaller messages pass freely: each connection has one at most.
  static constexpr uint64_t kFreeBytes = uint64_t{64} << 10;

  class Lease {
   public:
    Lease(Throttle& throttle, uint64_t bytes)
        : throttle_(throttle), bytes_(bytes <= kFreeBytes ? 0 : std::min(bytes, throttle.limit_)) {
      if (bytes_ == 0) return;
      const absl::MutexLock lock(throttle.mu_);
      const uint64_t ticket = throttle.next_ticket_++;
      const auto fits = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return throttle.served_ == ticket && throttle.used_ + bytes_ <= throttle.limit_;
      };
      throttle.mu_.Await(absl::Condition(&fits));
      ++throttle.served_;
      throttle.used_ += bytes_;
      crowded_ = throttle.used_ > throttle.limit_ / 2;
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      if (bytes_ == 0) return;
      const absl::MutexLock lock(throttle_.mu_);
      throttle_.used_ -= bytes_;
    }

    bool counts() const { return bytes_ > 0; }
    bool crowded() const { return crowded_; }

   private:
    Throttle& throttle_;
    const uint64_t bytes_;
    bool crowded_ = false;
  };

  explicit Throttle(uint64_t limit) : limit_(limit) {}

 private:
  const uint64_t limit_;
  absl::Mutex mu_;
  uint64_t used_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t next_ticket_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t served_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RPC_THROTTLE_H_
