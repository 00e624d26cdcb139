// The trainers' calls: each checks its caller, and goes to the part of the node that does the work.

#include <algorithm>
#include <memory>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/api/node.h"
#include "server/leader/team_review.h"
#include "server/shard/team_monitor.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

absl::StatusOr<std::string> JobOf(const v1::Caller& caller) {
  RETURN_IF_ERROR(CheckProtocol(caller.protocol()));
  if (!caller.name().empty())
    RETURN_IF_ERROR(Within("the caller's name", CheckTensorName(caller.name())));
  if (caller.job().empty()) return std::string(kDefaultJob);
  RETURN_IF_ERROR(CheckPlainName("job", caller.job()));
  return caller.job();
}

std::string DescribeCaller(const Call& call, const v1::Caller& caller) {
  return caller.name().empty() ? call.address
                               : absl::StrCat(Quoted(caller.name()), " at ", call.address);
}

}  // namespace

absl::Time Node::Patience(const Call& call, absl::Duration most) {
  const absl::Time now = Now();
  return now + std::min(most, (call.deadline - now) / 2);
}

absl::StatusOr<Node::Admitted> Node::Authorize(const Call& call, const v1::Caller& caller,
                                               Role role) const {
  ASSIGN_OR_RETURN(std::string job, JobOf(caller));
  ASSIGN_OR_RETURN(std::string holder, access_->Check(call.token, role, job));
  return Admitted{std::move(job), std::move(holder)};
}

absl::StatusOr<Node::Admitted> Node::Admit(const Call& call, const v1::Caller& caller,
                                           Role role) const {
  ASSIGN_OR_RETURN(Admitted who, Authorize(call, caller, role));
  who.shard_host = shard_host();
  if (who.shard_host == nullptr) return absl::UnavailableError("this process holds no shard");
  if (caller.has_shard() && caller.shard() != who.shard_host->index())
    return absl::UnavailableError(
        absl::StrCat("this process does not hold shard ", caller.shard()));
  RETURN_IF_ERROR(who.shard().life().AwaitServing(Patience(call, absl::Seconds(1))));
  return who;
}

absl::StatusOr<Node::Admitted> Node::AdmitToLeader(const Call& call, const v1::Caller& caller,
                                                   Role role) const {
  ASSIGN_OR_RETURN(Admitted who, Admit(call, caller, role));
  if (who.shard_host->index() != kLeader)
    return absl::FailedPreconditionError(
        absl::StrCat("this call goes to the leader, ", peers_->Label(kLeader)));
  who.leader = who.shard_host->leader();
  if (who.leader == nullptr) return Stopping();
  return who;
}

absl::Status Node::Audit(const Call& call, const v1::Caller& caller, const Admitted& who,
                         std::string_view deed, absl::Status status) {
  if (!status.ok() && !absl::IsUnavailable(status)) return status;
  spdlog::info(
      "job {}: {}{} {} {}", Quoted(who.job), DescribeCaller(call, caller),
      who.holder.empty() ? "" : absl::StrCat(", with the token of ", Quoted(who.holder), ","),
      status.ok() ? "has" : "may have", deed);
  return status;
}

absl::Status Node::GetCluster(const Call& call, const v1::GetClusterRequest& request,
                              v1::Cluster& response) {
  RETURN_IF_ERROR(Authorize(call, request.caller(), Role::kReader).status());
  const MapPtr map = peers_->map();
  if (map->seats().empty()) return absl::UnavailableError(Status(nullptr, "").detail());
  response.set_protocol(kProtocolVersion);
  for (const v1::Seat& seat : map->seats() | std::views::take(map->placement().shards()))
    response.add_shards(seat.primary().address());
  *response.mutable_slots() = map->placement().slots();
  response.set_epoch(map->placement().epoch());
  response.set_version(map->version());
  if (pool_agent_ != nullptr) {
    std::set<std::string> others;
    for (const v1::Process& process : pool_agent_->pool().view().processes)
      others.insert(process.address());
    for (const v1::Seat& seat : map->seats()) others.insert(seat.standby().address());
    for (const std::string& shard : response.shards()) others.erase(shard);
    others.erase("");
    response.mutable_others()->Assign(others.begin(), others.end());
    const bool serves = std::ranges::count(response.shards(), options_.pool.address) > 0;
    if (request.map_only() || (!serves && !request.caller().has_shard())) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kReader));
  response.set_self(who.shard_host->index());
  response.set_horizon(who.shard().job(who.job)->Inspect(&JobState::horizon));
  who.shard().ledger().Read([&](const v1::Ledger& ledger) {
    if (ledger.losses().contains(who.job)) *response.mutable_loss() = ledger.losses().at(who.job);
  });
  return absl::OkStatus();
}

absl::Status Node::Create(const Call& call, const v1::CreateRequest& request,
                          v1::CreateResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  return who.leader->catalog().Create(who.job, request, Patience(call), response);
}

absl::Status Node::Remove(const Call& call, const v1::RemoveRequest& request,
                          v1::RemoveResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kOperator));
  const int count = request.tensors_size();
  return Audit(
      call, request.caller(), who,
      absl::StrCat("removed ", Quoted(count == 0 ? request.name() : request.tensors(0).name()),
                   count > 1 ? absl::StrCat(" and ", count - 1, " more") : ""),
      who.leader->catalog().Remove(who.job, request, Patience(call)));
}

absl::Status Node::Describe(const Call& call, const v1::DescribeRequest& request,
                            v1::DescribeResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kReader));
  response.set_map_version(peers_->map()->version());
  return who.shard().job(who.job)->reads().Describe(request, Patience(call), response);
}

// A trainer can assign with every step, so only each one's first is logged.
void Node::LogOverwrite(const Call& call, const v1::PushRequest& request, const Admitted& who) {
  constexpr size_t kMostRemembered = 10'000;
  const bool overwrites =
      request.kind() != v1::PushRequest::INITIAL && Change{.kind = request.kind()}.replaces();
  if (!overwrites || request.part() != 0 ||
      (!request.steps().empty() && request.steps(0).absent()) ||
      (request.trainer() != 0 && who.shard_host->index() != kLeader))
    return;
  {
    const MutexLock lock(mu_);
    if (overwriters_.size() == kMostRemembered) overwriters_.clear();
    if (!overwriters_
             .insert(absl::HashOf(who.job, who.holder, request.trainer(),
                                  request.trainer() == 0 ? call.address : ""))
             .second)
      return;
  }
  const auto name_of = [&](const auto& named) {
    for (const Entry& entry : who.shard().job(who.job)->Entries()) {
      if (entry.generation == named.generation()) return entry.name();
    }
    return named.name();
  };
  const std::string first = !request.steps().empty()   ? name_of(request.steps(0))
                            : request.pieces().empty() ? ""
                                                       : name_of(request.pieces(0));
  Audit(
      call, request.caller(), who,
      absl::StrCat(request.kind() == v1::PushRequest::DELETE ? "deleted rows" : "assigned weights",
                   ", starting with ", Quoted(first)),
      absl::OkStatus())
      .IgnoreError();
}

absl::Status Node::Confirm(const Call& call, const Admitted& who, v1::Values& response) const {
  if (pool_agent_ == nullptr) return absl::OkStatus();
  response.set_map_version(peers_->map()->version());
  return who.shard().standby().Confirm(Patience(call));
}

absl::Status Node::Push(const Call& call, const v1::PushRequest& request, v1::Values& response) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kTrainer));
  if (const std::shared_ptr<LogShipper> standby = who.shard().standby().shipper())
    RETURN_IF_ERROR(standby->CheckFlowing());
  absl::Status status =
      who.shard().job(who.job)->pushes().Push(request, call.route, Patience(call), response);
  if (status.ok()) LogOverwrite(call, request, who);
  if (status.ok()) {
    status = Confirm(call, who, response);
    // To resend this one would apply it again.
    if (request.trainer() == 0 && !status.ok())
      return absl::DeadlineExceededError(
          absl::StrCat("the push may have been applied: ", status.message()));
  }
  if (!absl::IsInvalidArgument(status)) return status;
  const std::string message = absl::StrFormat(
      "refused a push from %s%s: %s", DescribeCaller(call, request.caller()),
      request.trainer() == 0 ? "" : absl::StrFormat(" (trainer %016x)", request.trainer()),
      status.message());
  spdlog::warn("job {}: {}", Quoted(who.job), message);
  return absl::InvalidArgumentError(message);
}

absl::Status Node::Pull(const Call& call, const v1::PullRequest& request, v1::Values& response) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kReader));
  RETURN_IF_ERROR(
      who.shard().job(who.job)->reads().Pull(request, call.route, Patience(call), response));
  return Confirm(call, who, response);
}

absl::Status Node::Exchange(const Call& call, const v1::ExchangeRequest& request,
                            v1::Values& response) {
  return request.has_push() ? Push(call, request.push(), response)
                            : Pull(call, request.pull(), response);
}

absl::Status Node::AdmitPipe(const Call& call, const v1::Caller& caller) {
  return Admit(call, caller, Role::kReader).status();
}

absl::Status Node::Reserve(const Call& call, const v1::ReserveRequest& request,
                           v1::ReserveResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kTrainer));
  const JobPtr job = who.shard().job(who.job);
  if (absl::Status status = job->pushes().Reserve(request); !absl::IsResourceExhausted(status))
    return status;
  // A cut lets the shards forget the pushes that are whole, as those of trainers that have gone.
  v1::PeerRequest::Review review;
  review.set_job(who.job);
  AskForReview(who.shard_host->peers(), std::move(review)).IgnoreError();
  job->pushes().ReleaseIdleRoom();
  return job->pushes().Reserve(request);
}

absl::Status Node::Heartbeat(const Call& call, const v1::HeartbeatRequest& request,
                             v1::HeartbeatResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  const JobPtr job = who.shard().job(who.job);
  Liveness& liveness = job->liveness();
  if (!request.dead().empty()) who.leader->attendance().Drop(who.job, request.dead());
  if (!(request.dead().empty() ? liveness.Hear(request) : liveness.HearOfDeath(request.dead())))
    return absl::OkStatus();
  v1::PeerRequest::Review review;
  review.set_if_needed(true);
  return ReviewTeams(who.leader->coordinator(), *job, review, Patience(call));
}

absl::Status Node::Alter(const Call& call, const v1::AlterRequest& request,
                         v1::AlterResponse& /*response*/) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  const int count = request.alterations_size();
  if (count == 0) return absl::OkStatus();
  RETURN_IF_ERROR(who.leader->catalog().Alter(who.job, request, Patience(call)));
  return Audit(call, request.caller(), who,
               absl::StrCat("altered ", Quoted(request.alterations(0).name()),
                            count > 1 ? absl::StrCat(" and ", count - 1, " more") : ""),
               absl::OkStatus());
}

absl::Status Node::Scan(const Call& call, const v1::ScanRequest& request,
                        v1::ScanResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, Admit(call, request.caller(), Role::kReader));
  RETURN_IF_ERROR(who.shard().job(who.job)->reads().Scan(request, Patience(call), response));
  v1::Values unused;
  return Confirm(call, who, unused);
}

absl::Status Node::ClaimEdits(const Call& call, const v1::ClaimEditsRequest& request,
                              v1::ClaimEditsResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  return who.shard().job(who.job)->ClaimEdits(request, Patience(call), response);
}

absl::Status Node::Attend(const Call& call, const v1::AttendRequest& request,
                          v1::AttendResponse& response) {
  ASSIGN_OR_RETURN(const Admitted who, AdmitToLeader(call, request.caller(), Role::kTrainer));
  return who.leader->attendance().Attend(who.job, request, response);
}

}  // namespace paramd
