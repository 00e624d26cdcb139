#include "client/internal/cluster/heartbeat.h"

#include <algorithm>

#include "proto/base/environment.h"

namespace paramd::internal {

Heartbeat::~Heartbeat() {
  const MutexLock lock(mu_);
  stopping_ = true;
}

void Heartbeat::Start(const Handles& tensors) {
  double seconds = 1;
  for (const auto& tensor : tensors) {
    if (tensor->spec.has_team())
      seconds = std::min(seconds, tensor->spec.mode().dead_seconds() / 5);
  }
  const MutexLock lock(mu_);
  in_teams_ = true;
  BeatEvery(absl::Seconds(seconds));
}

void Heartbeat::BeatEvery(absl::Duration interval) {
  if (interval_ == absl::InfiniteDuration()) thread_ = Task([this] { Run(); });
  interval_ = std::min(interval_, interval);
}

absl::StatusOr<v1::AttendResponse> Heartbeat::Attend(const v1::AttendRequest& request,
                                                     absl::Time deadline) {
  {
    const MutexLock lock(mu_);
    attendances_[request.self().id()] = request.self();
    if (request.leave()) attendances_.erase(request.self().id());
    BeatEvery(absl::Milliseconds(500));
  }
  return session_.Call<v1::AttendResponse>(kLeader, "Paramd/Attend", request, deadline);
}

absl::Status Heartbeat::Tell(v1::HeartbeatRequest::Wish wish, absl::Time deadline) {
  mu_.lock();
  const bool in_teams = in_teams_;
  const std::map<uint64_t, v1::Attendee> attendances = attendances_;
  if (wish == v1::HeartbeatRequest::LEAVE) attendances_.clear();
  mu_.unlock();
  absl::Status status;
  if (in_teams) {
    v1::HeartbeatRequest request;
    request.set_trainer(session_.trainer());
    request.set_wish(wish);
    request.set_finished(finished_);
    status = session_.Call<v1::HeartbeatResponse>(kLeader, "Paramd/Heartbeat", request, deadline)
                 .status();
  }
  for (const auto& [id, attendee] : attendances) {
    v1::AttendRequest request;
    *request.mutable_self() = attendee;
    request.set_leave(wish == v1::HeartbeatRequest::LEAVE);
    status.Update(
        session_.Call<v1::AttendResponse>(kLeader, "Paramd/Attend", request, deadline).status());
  }
  return status;
}

void Heartbeat::Run() {
  while (true) {
    {
      const MutexLock lock(mu_);
      const absl::Duration interval = interval_;
      const auto changed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return stopping_ || interval_ != interval;
      };
      mu_.AwaitUntil(changed, Now() + interval);
      if (stopping_) return;
    }
    // If the leader is away, it starts its timers afresh when it is back.
    Tell(v1::HeartbeatRequest::STAY, Now() + absl::Seconds(1)).IgnoreError();
  }
}

}  // namespace paramd::internal
