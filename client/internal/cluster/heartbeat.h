#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_HEARTBEAT_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_HEARTBEAT_H_

#include <atomic>
#include <map>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/internal/cluster/session.h"
#include "proto/base/executor.h"

namespace paramd::internal {

// Tells the leader that this trainer is alive, from its first push to a team on, and renews its
// attendances. Thread-safe.
class Heartbeat {
 public:
  explicit Heartbeat(Session& session) : session_(session) {}
  ~Heartbeat();

  // Beats often enough for the modes of these tensors.
  void Start(const Handles& tensors);

  // Beats once. After PAUSE or LEAVE, the rounds no longer wait for this trainer.
  absl::Status Tell(v1::HeartbeatRequest::Wish wish, absl::Time deadline);

  // As HeartbeatRequest.finished.
  uint64_t finished() const { return finished_; }
  void set_finished(uint64_t sequence) { finished_ = sequence; }

  // Makes the call, and repeats it with every beat until one that leaves.
  absl::StatusOr<v1::AttendResponse> Attend(const v1::AttendRequest& request, absl::Time deadline);

 private:
  void BeatEvery(absl::Duration interval) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Run();

  Session& session_;
  Mutex mu_;
  absl::Duration interval_ ABSL_GUARDED_BY(mu_) = absl::InfiniteDuration();
  bool in_teams_ ABSL_GUARDED_BY(mu_) = false;
  // By id.
  std::map<uint64_t, v1::Attendee> attendances_ ABSL_GUARDED_BY(mu_);
  std::atomic<uint64_t> finished_ = 0;
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  Task thread_;  // Last, so that it is joined first.
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_HEARTBEAT_H_
