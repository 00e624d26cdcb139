#ifndef PARAMD_CLIENT_INTERNAL_HEARTBEAT_H_
#define PARAMD_CLIENT_INTERNAL_HEARTBEAT_H_

#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/internal/session.h"

namespace paramd::internal {

// Tells the leader that this trainer is alive, from its first push to a team on. Thread-safe.
class Heartbeat {
 public:
  explicit Heartbeat(Session& session) : session_(session) {}
  ~Heartbeat();

  // Beats often enough for the modes of these tensors.
  void Start(const Handles& tensors);

  // Returns once the rounds no longer wait for this trainer. Does nothing before Start.
  absl::Status Tell(v1::HeartbeatRequest::Wish wish, absl::Time deadline);

 private:
  absl::Status Send(v1::HeartbeatRequest::Wish wish, absl::Time deadline);
  void Run();

  Session& session_;
  absl::Mutex mu_;
  absl::Duration interval_ ABSL_GUARDED_BY(mu_) = absl::InfiniteDuration();
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_HEARTBEAT_H_
