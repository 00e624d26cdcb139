// What the status page and the metrics show.

#include <array>
#include <ranges>

#include "absl/strings/ascii.h"
#include "proto/limits.h"
#include "server/api/node.h"
#include "server/membership/seating.h"
#include "server/shard/shard_status.h"

namespace paramd {
namespace {

// The status page lists so many of a job's tensors.
constexpr int kMostListed = 500;

v1::PoolStatus DescribePool(const v1::ClusterMap& map, const Pool::View& view) {
  v1::PoolStatus pool;
  *pool.mutable_map() = map;
  pool.mutable_map()->mutable_placement()->clear_slots();
  for (const v1::Process& spare : Unseated(map, view.processes)) *pool.add_spares() = spare;
  pool.set_etcd_error(view.error.message());
  if (!map.has_resize()) return pool;
  pool.mutable_map()->mutable_resize()->mutable_target()->clear_slots();
  const v1::Placement& target = map.resize().target();
  for (int slot = 0; slot < std::min(target.slots_size(), map.placement().slots_size()); ++slot)
    pool.set_slots_moving(pool.slots_moving() +
                          (target.slots(slot) != map.placement().slots(slot)));
  return pool;
}

void AddJob(Shard& shard, Job& job, bool lists, v1::Overview::Job& out) {
  out.set_name(job.name());
  *out.mutable_status() = StatusOf(shard.core(), job.name());
  out.mutable_status()->mutable_newest_snapshot()->clear_trainers();
  job.traffic().Report(*out.mutable_traffic());
  out.set_quota_bytes(shard.core().runtime.memory.Of(job.name()).limit());
  for (const Entry& entry : job.Entries()) {
    out.set_bytes(out.bytes() + entry.tensor->bytes());
    out.set_rows(out.rows() + entry.tensor->rows());
    if (lists && !entry.draft && out.tensors_size() < kMostListed)
      entry.Describe(*out.add_tensors());
  }
  shard.ledger().Read([&](const v1::Ledger& ledger) {
    for (const v1::Manifest& manifest : ledger.snapshots()) {
      if (lists && manifest.job() == job.name()) (*out.add_snapshots() = manifest).clear_trainers();
    }
  });
}

}  // namespace

v1::ShardStatus Node::Status(ShardHost* own, const std::string& job) const {
  v1::ShardStatus status;
  status.set_state(v1::ShardStatus::SPARE);
  if (own != nullptr) status = StatusOf(own->shard().core(), job);
  status.set_snapshot_error(runtime_.problems.Get(v1::Problem::SNAPSHOTS).message());
  runtime_.problems.Report(options_.address(), status);
  status.set_version(kVersion);
  const MapPtr map = peers_->map();
  for (const v1::Seat& seat : map->seats() | std::views::take(map->placement().shards()))
    status.add_shards(seat.primary().address());
  if (pool_agent_ == nullptr) return status;
  const Pool::View view = pool_agent_->pool().view();
  *status.mutable_pool() = DescribePool(*map, view);
  status.mutable_pool()->set_address(options_.pool.address);
  if (map->seats().empty()) {
    status.set_detail(view.error.ok()
                          ? Obstacle(*map, view.processes, options_.pool.shards)
                          : absl::StrCat("etcd cannot be used: ", view.error.message()));
  }
  return status;
}

void Node::CountRefusal(std::string_view cause) {
  const MutexLock lock(mu_);
  ++refusals_[absl::AsciiStrToLower(cause)];
}

v1::Overview Node::OwnOverview(bool lists) {
  v1::Overview overview;
  const std::shared_ptr<ShardHost> own = shard_host();
  *overview.mutable_status() = Status(own.get(), "");
  // What a standby replays has been counted by its primary.
  if (own != nullptr && !own->shard().life().is_standby()) {
    for (const JobPtr& job : own->shard().jobs())
      AddJob(own->shard(), *job, lists, *overview.add_jobs());
    if (const std::shared_ptr<Leader> leader = own->leader())
      overview.set_snapshot_failures(leader->snapshot_failures());
  }
  const MutexLock lock(mu_);
  overview.mutable_refusals()->insert(refusals_.begin(), refusals_.end());
  return overview;
}

absl::Status Node::Authenticate(const Call& call) {
  const absl::Status status = access_->Check(call.token, Role::kReader, "").status();
  return absl::IsUnauthenticated(status) ? status : absl::OkStatus();
}

absl::StatusOr<v1::ClusterOverview> Node::Oversee(const Call& call, bool whole_cluster) {
  RETURN_IF_ERROR(Authenticate(call));
  const v1::ShardStatus known = Status(shard_host().get(), "");
  const std::string& address = options_.address();
  const auto own = [&] { return OwnOverview(/*lists=*/whole_cluster); };
  const auto ask = [&](uint32_t shard) {
    const absl::StatusOr<v1::OverseeReply> reply =
        peers_->Call(shard, v1::PeerRequest::Oversee(), call.deadline);
    v1::Overview overview = reply.ok() ? reply->overview() : v1::Overview();
    v1::ShardStatus& about = *overview.mutable_status();
    about.set_shard(shard);
    *about.mutable_shards() = known.shards();
    if (!reply.ok()) about.set_detail(reply.status().message());
    return overview;
  };
  peers_->Prune();
  std::vector<v1::Overview> answers(whole_cluster ? known.shards_size() : 1);
  RETURN_IF_ERROR(InParallel(answers.size(), [&](size_t shard) {
    const bool is_own = !whole_cluster || known.shards(static_cast<int>(shard)) == address;
    answers[shard] = is_own ? own() : ask(shard);
    return absl::OkStatus();
  }));
  const auto hidden = [&](std::string_view job) {
    return !access_->Check(call.token, Role::kReader, job).ok();
  };
  v1::ClusterOverview cluster;
  if (known.has_pool()) *cluster.mutable_pool() = known.pool();
  for (v1::Overview& answer : answers) {
    v1::Overview& overview = *cluster.add_shards() = std::move(answer);
    auto& jobs = *overview.mutable_jobs();
    jobs.erase(std::remove_if(jobs.begin(), jobs.end(),
                              [&](const v1::Overview::Job& job) { return hidden(job.name()); }),
               jobs.end());
    if (whole_cluster) overview.mutable_status()->clear_pool();
    HideOtherJobs(call, *overview.mutable_status());
  }
  return cluster;
}

void Node::HideOtherJobs(const Call& call, v1::ShardStatus& status) {
  // Only a token for all jobs matches a job without a name.
  if (access_->Check(call.token, Role::kReader, "").ok()) return;
  if (!status.snapshot_error().empty()) status.set_snapshot_error("the leader's log says why");
  for (v1::Problem& problem : *status.mutable_problems()) {
    // These reasons can name any job's files or tensors.
    constexpr std::array kAboutJobs = {v1::Problem::BACKUP, v1::Problem::SNAPSHOTS,
                                       v1::Problem::STANDBY_SNAPSHOTS, v1::Problem::CLUSTER};
    if (std::ranges::count(kAboutJobs, problem.kind()) > 0)
      problem.set_description(Problems::Describe(problem.kind(), "the process's log says why"));
  }
}

}  // namespace paramd
