#include "client/internal/streams.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "proto/frames.h"

namespace paramd::internal {

// One shard's part of a Run.
struct Streams::Attempt {
  bool active() const { return !flow.done() && refusal.ok(); }

  uint32_t shard;
  Flow flow;
  absl::Status refusal;
  absl::Status last_failure;
  Backoff backoff;
  absl::Time next_try = absl::InfinitePast();
  bool has_opened = false;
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
    if (absl::Now() < attempt.next_try) return false;
    absl::StatusOr<std::unique_ptr<Pipe>> opened = Pipe::Open(session_, attempt.shard, deadline);
    status = opened.status();
    attempt.has_opened = true;
    if (opened.ok()) pipe = *std::move(opened);
  }
  if (status.ok()) {
    const Message* awaited = attempt.flow.Awaited();
    const absl::StatusOr<bool> moved = pipe->Advance(attempt.flow);
    if (awaited != nullptr && attempt.flow.Awaited() != awaited) {
      attempt.backoff = {};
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
  attempt.next_try = absl::Now() + attempt.backoff.Next();
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) {
    attempt.refusal = std::move(status);
  } else if (absl::IsUnavailable(status)) {
    attempt.last_failure = std::move(status);
  }
  return true;
}

absl::Status Streams::Run(Exchange& exchange, absl::Time deadline) {
  absl::InlinedVector<Attempt, 4> attempts;
  for (uint32_t shard = 0; shard < pipes_.size(); ++shard) {
    if (!exchange.shards[shard].done())
      attempts.push_back({shard, Flow(exchange, exchange.shards[shard])});
  }
  absl::InlinedVector<pollfd, 4> sockets;
  absl::Time next_check = absl::Now() + kInterruptPeriod;
  for (absl::Time now;
       std::ranges::any_of(attempts, &Attempt::active) && (now = absl::Now()) < deadline;) {
    if (now >= next_check && session_.Interrupted()) break;
    if (now >= next_check) next_check = now + kInterruptPeriod;
    bool moved = false;
    absl::Time wake = std::min(deadline, next_check);
    sockets.clear();
    for (Attempt& attempt : attempts) {
      if (!attempt.active()) continue;
      moved |= Advance(attempt, deadline);
      if (pipes_[attempt.shard] == nullptr) {
        wake = std::min(wake, attempt.next_try);
      } else {
        sockets.push_back(pipes_[attempt.shard]->Awaits());
      }
    }
    if (!moved) AwaitSockets(absl::MakeSpan(sockets), wake);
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
      late.Update(
          TimedOut(session_.Label(attempt.shard), attempt.last_failure.ok() && !waiting.empty()
                                                      ? absl::UnavailableError(waiting)
                                                      : attempt.last_failure));
    } else if (pipe != nullptr) {
      pipe->Settle();
    }
  }
  return refusal.ok() ? late : refusal;
}

}  // namespace paramd::internal
