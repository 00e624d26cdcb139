#ifndef PARAMD_SERVER_TRAINING_JOBS_H_
#define PARAMD_SERVER_TRAINING_JOBS_H_

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/training/job.h"

namespace paramd {

// All jobs of a shard. Each lives as long as this does. Thread-safe.
class Jobs {
 public:
  explicit Jobs(JobSettings settings) : settings_(std::move(settings)), none_("", settings_) {}

  // A job that does not exist is one without tensors, so asking for it takes no memory.
  Job& Find(std::string_view name) {
    const absl::ReaderMutexLock lock(mu_);
    const auto found = jobs_.find(name);
    return found == jobs_.end() ? none_ : found->second;
  }

  Job& FindOrAdd(const std::string& name) {
    const absl::MutexLock lock(mu_);
    return jobs_.try_emplace(name, name, settings_).first->second;
  }

  // By name.
  std::vector<Job*> All() {
    const absl::ReaderMutexLock lock(mu_);
    std::vector<Job*> all;
    all.reserve(jobs_.size());
    for (auto& [name, job] : jobs_) all.push_back(&job);
    return all;
  }

 private:
  const JobSettings settings_;
  Job none_;
  absl::Mutex mu_;
  std::map<std::string, Job, std::less<>> jobs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_TRAINING_JOBS_H_
