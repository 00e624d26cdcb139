#ifndef PARAMD_CLIENT_INTERNAL_CALLS_REROUTE_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_REROUTE_H_

#include "client/internal/calls/scratch.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"

namespace paramd::internal {

// Divides what is unanswered of a numbered push by the session's newest map. The result has its own
// copy of the values, and reads nothing. `written` are the push's tensors.
//
// A resize switches at a cut. So either no shard has begun the push, and all of it is unanswered,
// or every shard has it whole, and takes the result for a repeat.
Exchange Reroute(const Exchange& push, const Handles& written, const Session& session,
                 Scratch& scratch);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_REROUTE_H_
