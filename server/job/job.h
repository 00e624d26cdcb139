#ifndef PARAMD_SERVER_JOB_JOB_H_
#define PARAMD_SERVER_JOB_JOB_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"
#include "server/job/catalog.h"
#include "server/job/edit_claims.h"
#include "server/job/job_core.h"
#include "server/job/job_cuts.h"
#include "server/job/liveness.h"
#include "server/job/pushes.h"
#include "server/job/reads.h"
#include "server/job/replication.h"
#include "server/job/rounds.h"
#include "server/job/traffic.h"

namespace paramd {

// One job on one shard. It owns the job's state, and the classes that each do one thing with it.
// Thread-safe.
class Job {
 public:
  // `settings` must outlive the job.
  Job(std::string name, const JobSettings& settings) : core_(std::move(name), settings) {}

  const std::string& name() const { return core_.name; }
  const Traffic& traffic() const { return core_.traffic; }

  Pushes& pushes() { return pushes_; }
  Reads& reads() { return reads_; }
  Rounds& rounds() { return rounds_; }
  Liveness& liveness() { return liveness_; }
  JobCuts& cuts() { return cuts_; }
  Replication& replication() { return replication_; }

  absl::Status ClaimEdits(const v1::ClaimEditsRequest& request, absl::Time deadline,
                          v1::ClaimEditsResponse& response) {
    return paramd::ClaimEdits(core_, request, deadline, response);
  }

  // Returns what `read` makes of the state, under the job's mutex.
  template <typename Read>
  auto Inspect(const Read& read) {
    const MutexLock lock(core_.mu);
    return std::invoke(read, std::as_const(core_.state));
  }
  // A copy of each, sorted, and with the drafts.
  std::vector<Entry> Entries();
  // The trainers' progress.
  v1::JobState Export();

  // The rest bring the job in line with the ledger, the placement or a file.

  // `edit` returns whether it has changed anything.
  void EditCatalog(absl::FunctionRef<bool(Catalog&)> edit);
  void SetLoss(const v1::Loss& loss);
  // Unless the saved state is `exact`, the shard has crashed since.
  void Resume(const v1::JobState& state, bool exact);
  // After a change of the owned slots.
  void KeepOwnedSlots();
  // Until its next version, no tensor tells a reader that its weights are unchanged.
  void BlurVersions();
  // Stops the job, and gives back the room that its trainers have reserved.
  void Retire();

 private:
  JobCore core_;
  Rounds rounds_{core_};
  Liveness liveness_{core_};
  Pushes pushes_{core_, rounds_, liveness_};
  Reads reads_{core_, liveness_};
  JobCuts cuts_{core_, rounds_};
  Replication replication_{core_};
};

using JobPtr = std::shared_ptr<Job>;

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOB_H_
