#ifndef PARAMD_SERVER_JOB_JOBS_H_
#define PARAMD_SERVER_JOB_JOBS_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "server/job/job.h"

namespace paramd {

// All jobs of a shard. Each lives as long as this does. Thread-safe.
class Jobs {
 public:
  explicit Jobs(JobSettings settings) : settings_(std::move(settings)), none_("", settings_) {}

  // A job that does not exist is one without tensors, so asking for it takes no memory.
  Job& Find(std::string_view name) {
    const ReaderMutexLock lock(mu_);
    const auto found = jobs_.find(name);
    return found == jobs_.end() ? none_ : found->second;
  }

  Job& FindOrAdd(const std::string& name) {
    const MutexLock lock(mu_);
    const auto [place, added] = jobs_.try_emplace(name, name, settings_);
    for (const std::shared_ptr<LogSink>& sink : sinks_) {
      if (added && !sink->closed()) place->second.Attach(sink);
    }
    return place->second;
  }

  // As Job::Attach, for the jobs to come too. None may be added meanwhile.
  void Attach(const std::shared_ptr<LogSink>& sink) {
    for (Job* job : All()) job->Attach(sink);
    const MutexLock lock(mu_);
    std::erase_if(sinks_, [](const std::shared_ptr<LogSink>& old) { return old->closed(); });
    sinks_.push_back(sink);
  }

  // By name.
  std::vector<Job*> All() {
    const ReaderMutexLock lock(mu_);
    std::vector<Job*> all;
    all.reserve(jobs_.size());
    for (auto& [name, job] : jobs_) all.push_back(&job);
    return all;
  }

 private:
  const JobSettings settings_;
  Job none_;
  Mutex mu_;
  std::map<std::string, Job, std::less<>> jobs_ ABSL_GUARDED_BY(mu_);
  std::vector<std::shared_ptr<LogSink>> sinks_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOBS_H_
