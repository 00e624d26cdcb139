#include "server/shard/shard_life.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace paramd {
namespace {

// How long a prepared shard waits before it asks the leader what became of the cut.
constexpr absl::Duration kDecisionPatience = absl::Seconds(1);

}  // namespace

void ShardLife::Enter(Phase phase) {
  const MutexLock lock(mu_);
  phase_ = phase;
}

void ShardLife::Stop() {
  const MutexLock lock(mu_);
  stopping_ = true;
}

absl::Status ShardLife::AwaitServing(absl::Time deadline) const {
  if (is_serving()) return absl::OkStatus();
  if (is_standby()) return absl::UnavailableError("this process is a standby");
  const MutexLock lock(mu_);
  if (mu_.AwaitUntil([&] { return has_served() || stopping(); }, deadline))
    return stopping() ? Stopping() : absl::OkStatus();
  // Only a mistake in the configuration is not worth another try.
  const absl::StatusCode code =
      absl::IsFailedPrecondition(obstacle_) ? obstacle_.code() : absl::StatusCode::kUnavailable;
  return {code, absl::StrCat("the shard has not joined its cluster: ", obstacle_.message())};
}

void ShardLife::SetObstacle(absl::Status obstacle) {
  const MutexLock lock(mu_);
  obstacle_ = std::move(obstacle);
}

void ShardLife::Describe(v1::ShardStatus& status) const {
  const ReaderMutexLock lock(mu_);
  if (stopping()) return status.set_state(v1::ShardStatus::STOPPING);
  if (is_standby()) return status.set_state(v1::ShardStatus::STANDBY);
  if (has_served()) return status.set_state(v1::ShardStatus::SERVING);
  status.set_state(v1::ShardStatus::JOINING);
  status.set_detail(obstacle_.message());
}

void ShardLife::SetPreparedSince(absl::Time since) {
  const MutexLock lock(mu_);
  prepared_since_ = since;
}

bool ShardLife::NeedsLeader() const {
  const ReaderMutexLock lock(mu_);
  return phase_ != Phase::kServing || prepared_since_ != absl::InfiniteFuture();
}

void ShardLife::AwaitNeedForLeader() const {
  const MutexLock lock(mu_);
  const auto is_over = [&] { return phase_ != Phase::kServing || stopping(); };
  while (!is_over()) {
    const absl::Time since = prepared_since_;
    const auto has_news = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return is_over() || prepared_since_ != since;
    };
    if (!mu_.AwaitUntil(has_news, since + kDecisionPatience)) return;
  }
}

}  // namespace paramd
