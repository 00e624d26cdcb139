#include "client/internal/heartbeat.h"

#include <algorithm>

#include "proto/clock.h"

namespace paramd::internal {

Heartbeat::~Heartbeat() {
  const absl::MutexLock lock(mu_);
  stopping_ = true;
}

void Heartbeat::Start(const Handles& tensors) {
  double seconds = 1;
  for (const auto& tensor : tensors) {
    if (tensor->spec.has_team())
      seconds = std::min(seconds, tensor->spec.mode().dead_seconds() / 5);
  }
  const absl::MutexLock lock(mu_);
  if (interval_ == absl::InfiniteDuration()) thread_ = std::jthread([this] { Run(); });
  interval_ = std::min(interval_, absl::Seconds(seconds));
}

absl::Status Heartbeat::Send(v1::HeartbeatRequest::Wish wish, absl::Time deadline) {
  v1::HeartbeatRequest request;
  request.set_trainer(session_.trainer());
  request.set_wish(wish);
  return session_.Call<v1::HeartbeatResponse>(kLeader, "Paramd/Heartbeat", request, deadline)
      .status();
}

absl::Status Heartbeat::Tell(v1::HeartbeatRequest::Wish wish, absl::Time deadline) {
  {
    const absl::MutexLock lock(mu_);
    if (interval_ == absl::InfiniteDuration()) return absl::OkStatus();
  }
  return Send(wish, deadline);
}

void Heartbeat::Run() {
  while (true) {
    {
      const absl::MutexLock lock(mu_);
      const absl::Duration interval = interval_;
      const auto changed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return stopping_ || interval_ != interval;
      };
      mu_.AwaitWithTimeout(absl::Condition(&changed), interval);
      if (stopping_) return;
    }
    // If the leader is away, it starts its timers afresh when it is back.
    Send(v1::HeartbeatRequest::STAY, Now() + absl::Seconds(1)).IgnoreError();
  }
}

}  // namespace paramd::internal
