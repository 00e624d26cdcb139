#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_SCAN_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_SCAN_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/internal/calls/call_driver.h"
#include "client/internal/cluster/session.h"
#include "client/tensors.h"

namespace paramd::internal {

// As Client::ScanNext. It lists the ids of a range of positions on every shard, and then pulls
// them.
absl::StatusOr<RowBatch> ScanNext(Session& session, CallDriver& driver, const std::string& table,
                                  ScanCursor& cursor, const ScanOptions& options);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_SCAN_H_
