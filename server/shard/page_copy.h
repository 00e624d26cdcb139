#ifndef PARAMD_SERVER_SHARD_PAGE_COPY_H_
#define PARAMD_SERVER_SHARD_PAGE_COPY_H_

#include "absl/types/span.h"
#include "server/checkpoint/progress.h"
#include "server/job/job.h"
#include "server/log/log_shipper.h"
#include "server/runtime/turns.h"

namespace paramd {

// Copies the stored pages of the jobs, while training goes on.
//
// A standby is told of a change to the ledger before the shard makes it, and would drop a page that
// was copied in between as one of a tensor that is gone. So for a standby, give the shard's
// `turns`.
void SendPages(absl::Span<const JobPtr> jobs, LogShipper& shipper, Progress& progress,
               Turns* turns = nullptr);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_PAGE_COPY_H_
