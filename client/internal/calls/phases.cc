#include "client/internal/calls/phases.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// Gives the other shards the staleness that the leader has found.
void PassOnStaleness(Exchange& exchange) {
  for (Exchange::Shard& shard : absl::MakeSpan(exchange.shards).subspan(1)) {
    for (v1::Step& step : *shard.messages[0].request->mutable_push()->mutable_steps()) {
      const auto outcome = exchange.outcomes.find(step.generation());
      if (std::ranges::count(exchange.to_weigh, step.generation()) > 0)
        step.set_staleness(outcome == exchange.outcomes.end() ? 0 : outcome->second.staleness());
    }
  }
  exchange.to_weigh.clear();
}

// Whether one shard alone may have refused its share.
bool IsRefusal(const absl::Status& status) {
  return absl::IsResourceExhausted(status) || absl::IsInvalidArgument(status);
}

// Sends each shard no more than its first `limit(shard)` messages.
absl::Status RunFirst(Exchange& exchange, absl::FunctionRef<size_t(uint32_t)> limit,
                      CallContext& context, absl::Time deadline) {
  for (uint32_t shard = 0; shard < exchange.shards.size(); ++shard)
    exchange.shards[shard].limit = limit(shard);
  absl::Status status = context.streams.Run(exchange, deadline);
  for (Exchange::Shard& shard : exchange.shards) shard.limit = SIZE_MAX;
  return status;
}

}  // namespace

absl::Status RunPush(Exchange& exchange, CallContext& context, absl::Time deadline) {
  if (!exchange.to_weigh.empty()) {
    const auto leaders_first = [](uint32_t shard) { return shard == kLeader ? 1 : 0; };
    RETURN_IF_ERROR(RunFirst(exchange, leaders_first, context, deadline));
    PassOnStaleness(exchange);
  }
  if (exchange.ends_together) {
    const auto but_last = [&](uint32_t shard) {
      return exchange.shards[shard].messages.size() - 1;
    };
    const absl::Status sent = RunFirst(exchange, but_last, context, deadline);
    if (IsRefusal(sent)) {
      // The other shards finish the push, so that the trainer's next cannot join the same round.
      const auto all_unless_refused = [&](uint32_t shard) {
        const size_t answered = exchange.shards[shard].answered;
        return answered < but_last(shard) ? answered : SIZE_MAX;
      };
      RunFirst(exchange, all_unless_refused, context, deadline).IgnoreError();
    }
    RETURN_IF_ERROR(sent);
  }
  return context.streams.Run(exchange, deadline);
}

}  // namespace paramd::internal
