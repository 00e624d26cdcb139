#ifndef PARAMD_SERVER_JOB_JOBS_H_
#define PARAMD_SERVER_JOB_JOBS_H_

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "proto/base/mutex.h"
#include "server/job/job.h"
#include "server/job/job_core.h"
#include "server/log/change_log.h"

namespace paramd {

// All jobs of a shard. A job lasts from its first tensor to its last, and for as long as a call
// still has it. Thread-safe.
class Jobs {
 public:
  using Losses = google::protobuf::Map<std::string, v1::Loss>;

  explicit Jobs(JobSettings settings) : settings_(std::move(settings)) {}
  ~Jobs();

  // Never null. For a job that does not exist, it is a new one without a name or tensors, which
  // answers calls as an empty job would and is then gone.
  JobPtr Find(std::string_view name) const;
  JobPtr FindOrAdd(const std::string& name);
  // By name.
  std::vector<JobPtr> All() const;

  // Frees the jobs that have neither tensors nor drafts. Every shard and standby does so at the
  // same change of the ledger, so they agree on which trainers they know.
  void DropEmpty();

  // These two hold for the jobs to come too. No job may be added during Attach.
  void SetLosses(const Losses& losses);
  void Attach(const std::shared_ptr<LogSink>& sink);

 private:
  const JobSettings settings_;
  mutable Mutex mu_;
  std::map<std::string, JobPtr, std::less<>> jobs_ ABSL_GUARDED_BY(mu_);
  Losses losses_ ABSL_GUARDED_BY(mu_);
  std::vector<std::shared_ptr<LogSink>> sinks_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOBS_H_
