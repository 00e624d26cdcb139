#include "server/log/log_receiver.h"

#include "proto/base/environment.h"
#include "server/log/log_shipper.h"

namespace paramd {

absl::Status LogReceiver::Stage(const v1::Event& event) {
  if (event.has_handover()) {
    handed_over_ = true;
    return absl::OkStatus();
  }
  if (!stages_ || event.job().empty()) return replay_(event);
  if (!event.has_commit()) {
    staged_[event.job()].push_back(event);
    return absl::OkStatus();
  }
  for (const v1::Event& staged : std::exchange(staged_[event.job()], {}))
    RETURN_IF_ERROR(replay_(staged));
  return absl::OkStatus();
}

absl::Status LogReceiver::CheckMoving(uint64_t batch) {
  const std::pair now(batch, progress_());
  const MutexLock lock(mu_);
  if (std::exchange(found_, now) != now) moved_ = Now();
  if (Now() - moved_ > absl::Seconds(30))
    failure_ = absl::AbortedError("it has been stuck for 30 s, perhaps on its disk");
  return failure_;
}

absl::Status LogReceiver::Take(const v1::PeerRequest::LogBatch& batch,
                               v1::LogBatchReply& response) {
  // A batch can take long, as with a restore. Its repeats show the shipper that the work goes
  // on.
  const TimedMutex::Lock lock = work_.LockBy(Now() + absl::Milliseconds(200));
  response.set_busy(!lock);
  if (!lock) return CheckMoving(batch.number());
  RETURN_IF_ERROR(refusal_);
  RETURN_IF_ERROR(failure());
  if (closed_) return absl::UnavailableError("the standby is taking over");
  if (batch.number() > batch_ + 1) return absl::FailedPreconditionError("a batch is missing");
  absl::Status status;
  for (const v1::Event& event : batch.events()) {
    if (batch.number() > batch_ && status.ok()) status = Stage(event);
  }
  batch_ = std::max<uint64_t>(batch_, batch.number());
  heard_ = Now();
  required_ = batch.required();
  if (status.ok()) return status;
  const MutexLock failing(mu_);
  // No other try can mend it.
  return failure_ = absl::IsUnavailable(status) ? absl::AbortedError(status.message()) : status;
}

void LogReceiver::Refuse(absl::Status why) {
  const TimedMutex::Lock lock = work_.LockWhenFree();
  refusal_ = std::move(why);
}

bool LogReceiver::Close(bool in_any_case) {
  const TimedMutex::Lock lock = work_.LockBy(Now() + absl::Milliseconds(20));
  if (!lock || !failure().ok()) return false;
  return closed_ = in_any_case || handed_over_ || Now() - heard_ > 1.5 * LogShipper::kFreshness;
}

void LogReceiver::Reopen() {
  const TimedMutex::Lock lock = work_.LockWhenFree();
  closed_ = false;
}

void LogReceiver::AwaitStale() {
  const TimedMutex::Lock lock = work_.LockWhenFree();
  if (!handed_over_) Sleep(heard_ + LogShipper::kFreshness - Now());
}

absl::Status LogReceiver::failure() const {
  const MutexLock lock(mu_);
  return failure_;
}

}  // namespace paramd
