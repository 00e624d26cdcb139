#ifndef PARAMD_SERVER_SHARD_PAGE_COPY_H_
#define PARAMD_SERVER_SHARD_PAGE_COPY_H_

#include "absl/types/span.h"
#include "server/checkpoint/progress.h"
#include "server/job/job.h"
#include "server/log/log_shipper.h"

namespace paramd {

// Copies the stored pages of the jobs, while training goes on.
void SendPages(absl::Span<const JobPtr> jobs, LogShipper& shipper, Progress& progress);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_PAGE_COPY_H_
