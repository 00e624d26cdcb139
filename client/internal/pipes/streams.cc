#include "client/internal/pipes/streams.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"

namespace paramd::internal {

// A shard that waits for other trainers says so more often than this.
constexpr absl::Duration kSilence = absl::Milliseconds(300);

// A call that has found a shard failing for so long says so, once.
constexpr absl::Duration kWorthALine = absl::Seconds(10);

// One shard's part of a Run.
struct Streams::Attempt {
  bool active() const { return !flow.done() && refusal.ok(); }

  uint32_t shard;
  Flow flow;
  Backoff backoff;
  absl::Status refusal;
  absl::Status last_failure;
  absl::Time next_try = absl::InfinitePast();
  bool has_opened = false;
  // When it last got anywhere.
  absl::Time moved;
  absl::Time failing_since = absl::InfiniteFuture();
  bool logged = false;
};

bool Streams::all_local() const {
  const auto is = [](bool local) {
    return [local](const std::unique_ptr<Pipe>& pipe) {
      return pipe != nullptr && pipe->is_local() == local;
    };
  };
  return std::ranges::any_of(pipes_, is(true)) && std::ranges::none_of(pipes_, is(false));
}

bool Streams::Advance(Attempt& attempt, absl::Time deadline) {
  std::unique_ptr<Pipe>& pipe = pipes_[attempt.shard];
  absl::Status status;
  if (pipe == nullptr) {
    if (Now() < attempt.next_try) return false;
    absl::StatusOr<std::unique_ptr<Pipe>> opened =
        session_.dialer().OpenPipe(session_, map_, attempt.shard, deadline);
    status = opened.status();
    attempt.has_opened = true;
    if (opened.ok()) pipe = *std::move(opened);
  }
  if (status.ok()) {
    const Message* awaited = attempt.flow.Awaited();
    const absl::StatusOr<bool> moved = pipe->Advance(attempt.flow);
    if (awaited != nullptr && attempt.flow.Awaited() != awaited) {
      attempt.backoff.Reset();
      attempt.failing_since = absl::InfiniteFuture();
      attempt.last_failure = absl::OkStatus();
    }
    if (moved.ok()) return *moved;
    status = moved.status();
  }
  pipe = nullptr;
  // Only gRPC itself says this, when it is short of threads or memory. A shard counts what it
  // leaves out.
  if (absl::IsResourceExhausted(status)) status = absl::UnavailableError(status.message());
  // A pipe keeps the token that it was opened with, and the file may have a newer one.
  if (absl::IsUnauthenticated(status) && !attempt.has_opened)
    status = absl::UnavailableError(status.message());
  attempt.flow.Break(/*refused=*/!absl::IsUnavailable(status));
  attempt.next_try = Now() + attempt.backoff.Next();
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) {
    attempt.refusal = std::move(status);
  } else if (absl::IsUnavailable(status)) {
    attempt.failing_since = std::min(attempt.failing_since, Now());
    if (Now() - attempt.failing_since > kWorthALine && !std::exchange(attempt.logged, true))
      session_.options().log(
          absl::StrCat("waiting for ", map_->Label(attempt.shard), ": ", status.message()));
    attempt.last_failure = std::move(status);
    session_.directory().Refresh(kFailingPeriod, map_->addresses[attempt.shard].ToString());
  }
  return true;
}

void Streams::FollowMap(absl::Span<Attempt> attempts) {
  if (session_.directory().version() == map_->version) return;
  const MapPtr old = std::exchange(map_, session_.map());
  const auto has_moved = [&](uint32_t shard) {
    return old->epoch != map_->epoch ||
           old->addresses[shard].ToString() != map_->addresses[shard].ToString();
  };
  for (uint32_t shard = 0; shard < pipes_.size(); ++shard) {
    if (has_moved(shard)) pipes_[shard] = nullptr;
  }
  for (Attempt& attempt : attempts) {
    if (!has_moved(attempt.shard)) continue;
    attempt.flow.Break(/*refused=*/false);
    attempt.next_try = absl::InfinitePast();
  }
  pipes_.resize(map_->shards());
}

absl::Status Streams::Run(Exchange& exchange, absl::Time deadline) {
  FollowMap({});
  if (map_->epoch != exchange.map->epoch) return Resized();
  const absl::Time start = Now();
  absl::InlinedVector<Attempt, 4> attempts;
  for (uint32_t shard = 0; shard < pipes_.size(); ++shard) {
    if (!exchange.shards[shard].done())
      attempts.push_back(
          {shard, Flow(exchange, exchange.shards[shard]), CallBackoff(map_->pooled())});
  }
  absl::InlinedVector<const Pipe*, 4> awaited;
  absl::Time next_check = start + kInterruptPeriod;
  for (absl::Time now;
       std::ranges::any_of(attempts, &Attempt::active) && (now = Now()) < deadline;) {
    if (now >= next_check && session_.Interrupted()) break;
    if (now >= next_check) next_check = now + kInterruptPeriod;
    FollowMap(absl::MakeSpan(attempts));
    if (map_->epoch != exchange.map->epoch) return Resized();
    bool moved = false;
    absl::Time wake = std::min(deadline, next_check);
    awaited.clear();
    for (Attempt& attempt : attempts) {
      if (!attempt.active()) continue;
      if (Advance(attempt, deadline)) {
        moved = true;
        attempt.moved = now;
      } else if (map_->pooled() && now - std::max(attempt.moved, start) > kSilence) {
        session_.directory().Refresh(kSilentPeriod, map_->addresses[attempt.shard].ToString());
        moved |= session_.directory().version() != map_->version;
      }
      if (pipes_[attempt.shard] == nullptr) {
        wake = std::min(wake, attempt.next_try);
      } else {
        awaited.push_back(pipes_[attempt.shard].get());
      }
    }
    if (!moved) session_.dialer().AwaitPipes(awaited, wake);
  }

  absl::Status refusal;
  absl::Status late;
  for (Attempt& attempt : attempts) {
    refusal.Update(attempt.refusal);
    std::unique_ptr<Pipe>& pipe = pipes_[attempt.shard];
    if (attempt.active()) {
      pipe = nullptr;
      attempt.flow.Break(/*refused=*/false);
      const std::string& waiting = exchange.shards[attempt.shard].waiting;
      late.Update(TimedOut(map_->Label(attempt.shard), attempt.last_failure.ok() && !waiting.empty()
                                                           ? absl::UnavailableError(waiting)
                                                           : attempt.last_failure));
    } else if (pipe != nullptr) {
      pipe->AwaitRelease();
    }
  }
  if (exchange.map_version > map_->version) session_.directory().Refresh(kFailingPeriod);
  return refusal.ok() ? late : refusal;
}

}  // namespace paramd::internal
