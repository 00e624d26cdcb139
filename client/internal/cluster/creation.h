#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_CREATION_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_CREATION_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/internal/calls/call_contexts.h"
#include "client/internal/cluster/session.h"
#include "client/tensors.h"

namespace paramd::internal {

// Claims the names, sends the values of those that it wins, and publishes them.
absl::Status CreateTensors(Session& session, CallContexts& contexts,
                           absl::Span<const NewTensor> tensors, absl::Time deadline);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_CREATION_H_
