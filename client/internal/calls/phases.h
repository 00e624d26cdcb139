#ifndef PARAMD_CLIENT_INTERNAL_CALLS_PHASES_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_PHASES_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/internal/calls/call_contexts.h"
#include "client/internal/pipes/exchange.h"

namespace paramd::internal {

// Sends a push's messages in the order that its shards need. The leader goes first if it must
// measure the staleness, and the last parts wait for all others if the push ends together. After a
// failure it can be called again.
absl::Status RunPush(Exchange& exchange, CallContext& context, absl::Time deadline);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_PHASES_H_
