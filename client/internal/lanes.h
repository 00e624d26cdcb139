#ifndef PARAMD_CLIENT_INTERNAL_LANES_H_
#define PARAMD_CLIENT_INTERNAL_LANES_H_

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "client/internal/scratch.h"
#include "client/internal/session.h"
#include "client/internal/streams.h"

namespace paramd::internal {

// What one call needs to itself.
struct Lane {
  explicit Lane(Session& session) : streams(session) {}

  Streams streams;
  Scratch scratch;
};

// As many lanes as there have been calls at once. Thread-safe.
class Lanes {
 public:
  using Lease = std::unique_ptr<Lane, std::function<void(Lane*)>>;

  explicit Lanes(Session& session) : session_(session) {}

  Lease Take() {
    const MutexLock lock(mu_);
    if (idle_.empty()) idle_.push_back(std::make_unique<Lane>(session_));
    Lease lease(idle_.back().release(),
                [this](Lane* lane) { Return(std::unique_ptr<Lane>(lane)); });
    idle_.pop_back();
    return lease;
  }

 private:
  void Return(std::unique_ptr<Lane> lane) {
    lane->scratch.Reset();
    if (lane->streams.all_local()) lane->scratch.Share();
    const MutexLock lock(mu_);
    idle_.push_back(std::move(lane));
  }

  Session& session_;
  Mutex mu_;
  std::vector<std::unique_ptr<Lane>> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_LANES_H_
