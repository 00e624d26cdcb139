#include "server/log/log_shipper.h"

#include <tuple>

#include "proto/base/backoff.h"
#include "proto/base/environment.h"

namespace paramd {
namespace {

constexpr size_t kBatchBytes = size_t{2} << 20;
constexpr size_t kQueueBytes = 8 * kBatchBytes;
constexpr absl::Duration kHeartbeat = absl::Milliseconds(200);
constexpr absl::Duration kRetry = absl::Milliseconds(10);
constexpr absl::Duration kMostSilence = absl::Seconds(2);
// A network that is slower than this is taken for a broken one.
constexpr double kLeastBytesPerSecond = 8e6;

absl::Status WaitingForStandby() {
  return absl::UnavailableError("the shard is waiting for its standby, or for etcd to drop it");
}

}  // namespace

LogShipper::LogShipper(const PeerClients& peers, const std::string& address,
                       v1::PeerRequest envelope, std::optional<SlotSet> slots,
                       std::function<void()> failed)
    : LogSink(slots),
      channel_(peers.Dial(address)),
      asks_(peers.Dial(address)),
      envelope_(std::move(envelope)),
      failed_(std::move(failed)),
      sender_([this] { Run(); }) {}

void LogShipper::Append(v1::Event event) {
  const size_t bytes = event.ByteSizeLong();
  const MutexLock lock(mu_);
  // Even a closed shipper counts it, so that Confirm does not take it for sent.
  ++appended_;
  if (closed_) return;
  queue_.emplace_back(std::move(event), bytes);
  queued_bytes_ += bytes;
}

void LogShipper::AwaitRoom() {
  const auto has_room = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return queued_bytes_ < kQueueBytes || !bounded_;
  };
  // A lost receiver makes no room. The shard then takes no new push, so the queue stays bounded.
  const MutexLock lock(mu_);
  while (!has_room() && !IsLostLocked()) mu_.AwaitUntil(has_room, Now() + kHeartbeat);
}

void LogShipper::AwaitLull() {
  const auto is_quiet = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return queued_bytes_ < kBatchBytes / 2;
  };
  const MutexLock lock(mu_);
  mu_.AwaitUntil(is_quiet, Now() + absl::Milliseconds(50));
}

absl::Status LogShipper::Flush(absl::Time deadline) {
  const MutexLock lock(mu_);
  const auto done = [&, target = appended_, now = Now()]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return taken_ >= target && asked_ > now - kFreshness;
  };
  const auto over = [&] { return done() || closed_; };
  wanted_ |= !done();
  mu_.AwaitUntil(over, deadline);
  if (closed_) return status_.ok() ? absl::UnavailableError("the copy was called off") : status_;
  return done() ? absl::OkStatus() : absl::UnavailableError("it does not answer");
}

void LogShipper::Require() {
  const MutexLock lock(mu_);
  required_ = true;
}

bool LogShipper::required() const {
  const MutexLock lock(mu_);
  return required_ && !outcome_;
}

absl::Status LogShipper::Confirm(absl::Time deadline) {
  const MutexLock lock(mu_);
  if (!required_) return absl::OkStatus();
  // Once the shipper has failed, changes are no longer appended to it.
  const auto confirmed = [&, target = appended_, now = Now()]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return outcome_ || (!closed_ && taken_ >= target && asked_ > now - kFreshness);
  };
  wanted_ |= !confirmed();
  if (!mu_.AwaitUntil(confirmed, deadline)) return WaitingForStandby();
  return outcome_.value_or(absl::OkStatus());
}

absl::Status LogShipper::status() const {
  const MutexLock lock(mu_);
  return status_;
}

absl::Duration LogShipper::silence() const {
  const MutexLock lock(mu_);
  return Now() - heard_;
}

bool LogShipper::IsLostLocked() const {
  // One failure may only mean that this process was paused.
  return !status_.ok() || (failures_ > 1 && Now() - heard_ > kMostSilence);
}

bool LogShipper::IsLost() const {
  const MutexLock lock(mu_);
  return IsLostLocked();
}

absl::Status LogShipper::CheckFlowing() const {
  const MutexLock lock(mu_);
  return required_ && !outcome_ && IsLostLocked() ? WaitingForStandby() : absl::OkStatus();
}

void LogShipper::Fail(absl::Status why) {
  {
    const MutexLock lock(mu_);
    if (closed_.exchange(true)) return;
    status_ = std::move(why);
    queue_.clear();
    queued_bytes_ = 0;
  }
  channel_->Close();
  asks_->Close();
  if (!status().ok()) failed_();
}

void LogShipper::End(absl::Status outcome) {
  {
    const MutexLock lock(mu_);
    if (!outcome_) outcome_ = std::move(outcome);
  }
  Fail(absl::OkStatus());
}

void LogShipper::Unbind() {
  asks_->Close();
  const MutexLock lock(mu_);
  bounded_ = false;
}

size_t LogShipper::NextBatch(v1::PeerRequest& request) {
  const auto is_due = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return closed_ || wanted_ || queued_bytes_ >= kBatchBytes / 2;
  };
  v1::PeerRequest::LogBatch& batch = *request.mutable_log_batch();
  batch.mutable_events()->DeleteSubrange(0, batch.events_size());
  batch.set_number(batch.number() + 1);
  const MutexLock lock(mu_);
  mu_.AwaitUntil(is_due, Now() + kHeartbeat);
  for (size_t bytes = 0; !queue_.empty(); queue_.pop_front()) {
    auto& [event, size] = queue_.front();
    if (bytes > 0 && bytes + size > kBatchBytes) break;
    bytes += size;
    queued_bytes_ -= size;
    *batch.add_events() = std::move(event);
  }
  wanted_ &= !queue_.empty();
  batch.set_required(required_);
  return batch.events_size();
}

absl::Status LogShipper::Deliver(const v1::PeerRequest& request) {
  const absl::Duration patience =
      absl::Seconds(1 + (static_cast<double>(request.ByteSizeLong()) / kLeastBytesPerSecond));
  for (Backoff backoff(kRetry, kRetry); !closed_; backoff.Pause()) {
    const absl::Time start = Now();
    v1::LogBatchReply response;
    absl::Status status = channel_->Send(request, start + patience, response);
    {
      const MutexLock lock(mu_);
      failures_ = status.ok() ? 0 : failures_ + 1;
      if (status.ok()) {
        asked_ = start;
        heard_ = Now();
      }
    }
    if (status.ok() && !response.busy()) return status;
    // A receiver that may be taken for up to date is never given up here. Only the map can drop it.
    if (!status.ok() && (!absl::IsUnavailable(status) || (IsLost() && !required()))) return status;
  }
  return absl::UnavailableError("the copy was called off");
}

void LogShipper::Run() {
  for (v1::PeerRequest request = envelope_; !closed_;) {
    const size_t events = NextBatch(request);
    if (absl::Status status = Deliver(request); !status.ok()) {
      Fail(std::move(status));
      return;
    }
    const MutexLock lock(mu_);
    taken_ += events;
  }
}

}  // namespace paramd
