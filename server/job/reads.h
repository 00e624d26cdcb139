#ifndef PARAMD_SERVER_JOB_READS_H_
#define PARAMD_SERVER_JOB_READS_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/job/job_core.h"
#include "server/job/liveness.h"
#include "server/job/reply.h"

namespace paramd {

// The calls that change nothing. Each looks its tensors up under the job's mutex, and reads them
// without it. One that has to wait for a cut gives UNAVAILABLE at its deadline. Thread-safe.
class Reads {
 public:
  Reads(JobCore& core, Liveness& liveness) : core_(core), liveness_(liveness) {}

  absl::Status Pull(const v1::PullRequest& request, const Route& route, absl::Time deadline,
                    v1::Values& reply);
  absl::Status Describe(const v1::DescribeRequest& request, absl::Time deadline,
                        v1::DescribeResponse& response);
  absl::Status Scan(const v1::ScanRequest& request, absl::Time deadline,
                    v1::ScanResponse& response);

 private:
  absl::Status AwaitVersions(const v1::PullRequest& request, absl::Time deadline, v1::Values& reply)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mu);

  JobCore& core_;
  Liveness& liveness_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_READS_H_
