#include "server/job/gate.h"

#include <algorithm>

namespace paramd {

absl::Status Gate::Await(absl::FunctionRef<bool()> admits,
                         absl::Time deadline) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  while (state_ != State::kStopped) {
    if (admits()) return absl::OkStatus();
    const absl::Time expiry = expiry_;
    const auto has_news = [&] {
      return state_ == State::kStopped || expiry_ != expiry || admits();
    };
    if (mu_.AwaitUntil(has_news, std::min(deadline, expiry))) continue;
    if (deadline <= expiry)
      return absl::UnavailableError(state_ == State::kOpen
                                        ? "the trainer's last push is not yet answered"
                                        : "the shard is waiting for the leader to end a cut");
    Open();
  }
  return absl::UnavailableError("the shard is stopping");
}

absl::Status Gate::AwaitReadable(absl::Time deadline) {
  return Await([&] { return state_ != State::kClosed; }, deadline);
}

void Gate::Enter(uint64_t trainer) {
  ++inside_;
  if (trainer != 0) trainers_.insert(trainer);
}

void Gate::Leave(uint64_t trainer) {
  --inside_;
  trainers_.erase(trainer);
}

void Gate::Hold(absl::Time expiry) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  // A gate that an unfinished cut has closed stays closed.
  if (state_ == State::kClosed || state_ == State::kStopped) return;
  state_ = State::kHolding;
  expiry_ = expiry;
  mu_.Await([&] { return beginners_ == 0; });
}

bool Gate::KeepHolding() {
  expiry_ = absl::InfiniteFuture();
  return state_ != State::kOpen;
}

void Gate::Close() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  if (state_ != State::kStopped) state_ = State::kClosed;
  mu_.Await([&] { return is_empty(); });
}

void Gate::Stop() {
  state_ = State::kStopped;
  Close();
}

void Gate::Open() {
  if (state_ != State::kStopped) state_ = State::kOpen;
  expiry_ = absl::InfiniteFuture();
}

}  // namespace paramd
