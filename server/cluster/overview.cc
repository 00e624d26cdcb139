// What the status page and the metrics show.

#include <future>

#include "absl/strings/ascii.h"
#include "proto/status_macros.h"
#include "server/cluster/node.h"

namespace paramd {
namespace {

// The status page lists so many of a job's tensors.
constexpr int kMostListed = 500;

void AddJob(Shard& shard, Job& job, bool lists, v1::Overview::Job& out) {
  out.set_name(job.name());
  *out.mutable_status() = shard.Status(job.name());
  out.mutable_status()->clear_shards();
  out.mutable_status()->mutable_newest_snapshot()->clear_trainers();
  job.traffic().Report(*out.mutable_traffic());
  out.set_quota_bytes(shard.budget().Of(job.name()).limit());
  for (const Entry& entry : job.Entries()) {
    out.set_bytes(out.bytes() + entry.tensor->bytes());
    out.set_rows(out.rows() + entry.tensor->rows());
    if (lists && !entry.draft && out.tensors_size() < kMostListed)
      entry.Describe(*out.add_tensors());
  }
  shard.ReadLedger([&](const v1::Ledger& ledger) {
    for (const v1::Manifest& manifest : ledger.snapshots()) {
      if (lists && manifest.job() == job.name()) (*out.add_snapshots() = manifest).clear_trainers();
    }
  });
}

}  // namespace

void Node::CountRefusal(std::string_view cause) {
  const absl::MutexLock lock(mu_);
  ++refusals_[absl::AsciiStrToLower(cause)];
}

v1::Overview Node::OwnOverview(bool lists) {
  v1::Overview overview;
  *overview.mutable_status() = shard_->Status("");
  for (Job* job : shard_->jobs()) AddJob(*shard_, *job, lists, *overview.add_jobs());
  const absl::MutexLock lock(mu_);
  overview.mutable_status()->set_snapshot_error(snapshot_error_);
  overview.set_snapshot_failures(snapshot_failures_);
  overview.mutable_refusals()->insert(refusals_.begin(), refusals_.end());
  return overview;
}

absl::Status Node::Authenticate(const Call& call) {
  const absl::Status status = access_->Check(call.token, Role::kReader, "").status();
  return absl::IsUnauthenticated(status) ? status : absl::OkStatus();
}

absl::StatusOr<v1::ClusterOverview> Node::Oversee(const Call& call, bool whole_cluster) {
  RETURN_IF_ERROR(Authenticate(call));
  const auto ask = [&](uint32_t shard) {
    if (shard == options_.shard) return OwnOverview(/*lists=*/whole_cluster);
    v1::PeerRequest request;
    request.mutable_oversee();
    Sign(options_, request);
    v1::PeerResponse response;
    const absl::Status status = network_.Call(shard, request, call.deadline, response);
    v1::ShardStatus& about = *response.mutable_overview()->mutable_status();
    about.set_shard(shard);
    about.mutable_shards()->Assign(options_.peers.begin(), options_.peers.end());
    if (!status.ok()) about.set_detail(status.message());
    return std::move(*response.mutable_overview());
  };
  std::vector<std::future<v1::Overview>> asked;
  for (uint32_t shard = 0; shard < options_.shards(); ++shard) {
    if (whole_cluster || shard == options_.shard)
      asked.push_back(std::async(
          shard == options_.shard ? std::launch::deferred : std::launch::async, ask, shard));
  }
  const auto hidden = [&](std::string_view job) {
    return !access_->Check(call.token, Role::kReader, job).ok();
  };
  v1::ClusterOverview cluster;
  for (std::future<v1::Overview>& answer : asked) {
    v1::Overview& overview = *cluster.add_shards() = answer.get();
    auto& jobs = *overview.mutable_jobs();
    jobs.erase(std::remove_if(jobs.begin(), jobs.end(),
                              [&](const v1::Overview::Job& job) { return hidden(job.name()); }),
               jobs.end());
    HideOtherJobs(call, *overview.mutable_status());
  }
  return cluster;
}

void Node::HideOtherJobs(const Call& call, v1::ShardStatus& status) {
  // The reason can name any job's files. Only a token for all jobs matches one without a name.
  if (!status.snapshot_error().empty() && !access_->Check(call.token, Role::kReader, "").ok())
    status.set_snapshot_error("the leader's log says why");
}

}  // namespace paramd
