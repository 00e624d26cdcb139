// Edits of synchronous weights between two rounds.
//
// Ranks that run one program each make the same edit, such as a decay, to their own copy of a
// weight. It must reach the cluster once. If one rank assigned it while another was still reading
// the round's weights, that one would read the edit, and then make it a second time.

#ifndef PARAMD_SERVER_JOB_EDIT_CLAIMS_H_
#define PARAMD_SERVER_JOB_EDIT_CLAIMS_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/paramd.pb.h"
#include "server/job/job_core.h"

namespace paramd {

// On the leader, as the protocol's ClaimEdits describes it.
absl::Status ClaimEdits(JobCore& core, const v1::ClaimEditsRequest& request, absl::Time deadline,
                        v1::ClaimEditsResponse& response);

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_EDIT_CLAIMS_H_
