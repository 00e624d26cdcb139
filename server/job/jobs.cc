#include "server/job/jobs.h"

#include <ranges>

namespace paramd {

Jobs::~Jobs() {
  for (const JobPtr& job : All()) job->Retire();
}

JobPtr Jobs::Find(std::string_view name) const {
  const ReaderMutexLock lock(mu_);
  const auto found = jobs_.find(name);
  return found == jobs_.end() ? std::make_shared<Job>("", settings_) : found->second;
}

JobPtr Jobs::FindOrAdd(const std::string& name) {
  const MutexLock lock(mu_);
  JobPtr& job = jobs_[name];
  if (job != nullptr) return job;
  job = std::make_shared<Job>(name, settings_);
  if (const auto loss = losses_.find(name); loss != losses_.end()) job->SetLoss(loss->second);
  for (const std::shared_ptr<LogSink>& sink : sinks_) {
    if (!sink->closed()) job->replication().Attach(sink);
  }
  return job;
}

std::vector<JobPtr> Jobs::All() const {
  const ReaderMutexLock lock(mu_);
  const auto all = std::views::values(jobs_);
  return {all.begin(), all.end()};
}

void Jobs::DropEmpty() {
  for (const JobPtr& job : All()) {
    if (!job->Inspect(&JobState::is_empty)) continue;
    job->Retire();
    const MutexLock lock(mu_);
    jobs_.erase(job->name());
  }
}

void Jobs::SetLosses(const Losses& losses) {
  const MutexLock lock(mu_);
  losses_ = losses;
  for (const auto& [name, job] : jobs_) {
    if (const auto loss = losses.find(name); loss != losses.end()) job->SetLoss(loss->second);
  }
}

void Jobs::Attach(const std::shared_ptr<LogSink>& sink) {
  for (const JobPtr& job : All()) job->replication().Attach(sink);
  const MutexLock lock(mu_);
  std::erase_if(sinks_, [](const std::shared_ptr<LogSink>& old) { return old->closed(); });
  sinks_.push_back(sink);
}

}  // namespace paramd
