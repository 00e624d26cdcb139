#ifndef PARAMD_CLIENT_INTERNAL_SCAN_H_
#define PARAMD_CLIENT_INTERNAL_SCAN_H_

#include <string>

#include "absl/status/statusor.h"
#include "client/internal/courier.h"
#include "client/internal/session.h"
#include "client/tensors.h"

namespace paramd::internal {

// As Client::ScanNext. It lists the ids of a range of positions on every shard, and then pulls
// them.
absl::StatusOr<RowBatch> ScanNext(Session& session, Courier& courier, const std::string& table,
                                  ScanCursor& cursor, const ScanOptions& options);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_SCAN_H_
