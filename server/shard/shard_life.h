#ifndef PARAMD_SERVER_SHARD_SHARD_LIFE_H_
#define PARAMD_SERVER_SHARD_SHARD_LIFE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/base/mutex.h"

namespace paramd {

// Where a copy of a shard is in its life, and the waits for that to change. Thread-safe.
class ShardLife {
 public:
  // A standby:          kUnseeded --seed--> kStandby --takeover--> kPromoted
  // A primary:          kStarting --the leader's ledger--> kLoaded
  // One a resize adds:  kStarting --seed--> kFilling
  //
  // A rejoin cut takes each of the three on to kServing. A failed load leads from there to kApart,
  // and the next rejoin cut leads back.
  enum class Phase : uint8_t {
    kUnseeded,  // A standby that has nothing yet.
    kStandby,   // It follows its primary's log.
    kStarting,  // A primary that has not read its state.
    kLoaded,    // It has its state from its own files, which are still as it found them.
    kFilling,   // A resize has added the shard, and other shards send it their slots.
    kPromoted,  // It has taken over, and has not rejoined yet.
    kServing,
    kApart,  // It serves, but lacks something that the leader has decided.
  };

  explicit ShardLife(Phase first) : phase_(first) {}

  Phase phase() const { return phase_; }
  void Enter(Phase phase);
  bool is_standby() const { return IsAnyOf({Phase::kUnseeded, Phase::kStandby}); }
  bool is_empty() const { return IsAnyOf({Phase::kUnseeded, Phase::kStarting}); }
  bool has_served() const { return IsAnyOf({Phase::kServing, Phase::kApart}); }
  // Whether it may have state that its own disk lacks.
  bool is_ahead_of_disk() const { return !is_empty() && phase_ != Phase::kLoaded; }

  // A stop can come in any phase, and leaves that as it is, because the phase says what to store.
  void Stop();
  bool stopping() const { return stopping_; }
  bool is_serving() const { return has_served() && !stopping_; }

  // Waits until the shard serves. The error says what it is waiting for.
  absl::Status AwaitServing(absl::Time deadline) const;
  // Sets what that error says.
  void SetObstacle(absl::Status obstacle);
  // Fills in the state, and why it is not SERVING.
  void Describe(v1::ShardStatus& status) const;

  // Since when the oldest cut that has closed a gate has been waiting for the leader's decision.
  void SetPreparedSince(absl::Time since);
  // Whether only a word from the leader lets it go on with everything.
  bool NeedsLeader() const;
  // Returns once that has been so for long enough to ask, or once the shard is stopping.
  void AwaitNeedForLeader() const;

 private:
  bool IsAnyOf(std::initializer_list<Phase> phases) const {
    return std::ranges::count(phases, phase()) > 0;
  }

  mutable Mutex mu_;
  // These two change under the mutex, and every call reads them without.
  std::atomic<Phase> phase_;
  std::atomic<bool> stopping_ = false;
  absl::Status obstacle_ ABSL_GUARDED_BY(mu_) = absl::UnavailableError("it is loading its state");
  absl::Time prepared_since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
};

inline absl::Status Stopping() { return absl::UnavailableError("the shard is stopping"); }
inline absl::Status MustRejoin() {
  return absl::UnavailableError("the shard has to rejoin its cluster first");
}

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_LIFE_H_
