#include "client/internal/cluster/session.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <iostream>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/counts.h"
#include "proto/net/grpc_settings.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// Long enough for any save or restore. A shard that falls silent is noticed much sooner, by pings.
constexpr absl::Duration kLengthy = absl::Hours(24);

// What one of several addresses gets to answer in.
constexpr absl::Duration kTry = absl::Seconds(1);

std::atomic<bool> forked = false;

// Calls `attempt` again and again while it is UNAVAILABLE. `label` is of what it has last tried.
absl::Status Retry(absl::FunctionRef<absl::Status(std::string& label)> attempt, absl::Time deadline,
                   bool pooled, const ClientOptions& options) {
  absl::Status last;
  std::string label = "the cluster";
  for (Backoff backoff = CallBackoff(pooled); Now() < deadline && !options.interrupted();
       backoff.Pause(deadline)) {
    absl::Status status = attempt(label);
    if (absl::IsUnimplemented(status)) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is no paramd that speaks protocol version %d, or is older than this client", label,
          kProtocolVersion));
    }
    if (absl::IsDeadlineExceeded(status)) continue;
    if (!absl::IsUnavailable(status)) return status;
    // With little time left, a shard may be too quick to blame one of its peers.
    if (last.ok() || deadline - Now() > absl::Milliseconds(100)) last = std::move(status);
  }
  return TimedOut(label, last);
}

// Adds a shard's share to the totals, unless the two are of different catalogs.
bool AddShare(const v1::DescribeResponse& share, std::vector<v1::TensorInfo>& totals) {
  if (!std::ranges::equal(share.tensors(), totals, {}, &v1::TensorInfo::generation,
                          &v1::TensorInfo::generation)) {
    return false;
  }
  auto total = totals.begin();
  for (const v1::TensorInfo& info : share.tensors()) {
    MergeCounts(info, *total);
    total->set_origin(std::max(total->origin(), info.origin()));
    total->set_rows(total->rows() + info.rows());
    total->set_bytes(total->bytes() + info.bytes());
    ++total;
  }
  return true;
}

}  // namespace

absl::Status TimedOut(std::string_view shard, const absl::Status& last) {
  return absl::DeadlineExceededError(
      absl::StrCat("timed out waiting for ", shard, last.ok() ? "" : ": ", last.message()));
}

absl::Status CheckProcess() {
  if (!forked.load(std::memory_order_relaxed)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had connected to paramd, and cannot use a client; use "
      "the cluster in the parent only, or start the child with spawn or exec");
}

absl::StatusOr<v1::Caller> Session::MakeCaller(ClientOptions& options) {
  [[maybe_unused]] static const int kWatching =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  RETURN_IF_ERROR(CheckProcess());
  if (options.dialer == nullptr) options.dialer = &Dialer::Real();
  if (!options.interrupted) options.interrupted = [] { return false; };
  RETURN_IF_ERROR(CheckPlainName("job", options.job));
  if (options.timeout <= absl::ZeroDuration() || options.connect_timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("timeout and connect_timeout must be above 0");
  }
  RETURN_IF_ERROR(CheckRank(options.rank.value_or(0)));
  if (options.name.empty()) {
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), HOST_NAME_MAX);
    options.name = absl::StrCat(host.data(), ":", getpid());
  }
  RETURN_IF_ERROR(Within("the trainer's name", CheckTensorName(options.name)));
  if (!options.log)
    options.log = [](std::string_view line) { std::cerr << absl::StrCat("paramd: ", line, "\n"); };
  if (!v1::Encoding_IsValid(options.gradient_encoding) ||
      !v1::Encoding_IsValid(options.weight_encoding) || options.weight_encoding == v1::INT8) {
    return absl::InvalidArgumentError(
        "gradients can travel as bfloat16, float16 or int8, and weights as bfloat16 or float16");
  }
  v1::Caller caller;
  caller.set_protocol(kProtocolVersion);
  caller.set_job(options.job);
  caller.set_name(options.name);
  return caller;
}

absl::StatusOr<Credentials> Session::OpenCredentials(const ClientOptions& options) {
  const char* variable = std::getenv("PARAMD_CREDENTIALS");  // NOLINT(concurrency-mt-unsafe)
  return Credentials::Open(options.credentials.value_or(variable == nullptr ? "" : variable));
}

absl::Status Session::Renew(absl::Time deadline) {
  ASSIGN_OR_RETURN(const auto cluster, Call<v1::Cluster>(kLeader, "Paramd/GetCluster",
                                                         v1::GetClusterRequest(), deadline));
  const MutexLock lock(mu_);
  caller_.set_horizon(cluster.horizon());
  trainer_ = RandomId();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Session>> Session::Connect(std::string_view address,
                                                          ClientOptions options) {
  ASSIGN_OR_RETURN(const std::vector<Address> given, ParseAddresses(address));
  v1::GetClusterRequest request;
  ASSIGN_OR_RETURN(*request.mutable_caller(), MakeCaller(options));
  ASSIGN_OR_RETURN(Credentials credentials, OpenCredentials(options));
  std::unique_ptr<Session> session(
      new Session(std::move(options), std::move(credentials), request.caller(), given));
  const absl::Time deadline = Now() + session->options_.connect_timeout;
  v1::Cluster cluster;
  ASSIGN_OR_RETURN(const std::string from, CallAny(given, session->directory_, "Paramd/GetCluster",
                                                   request, session->options_, cluster));
  RETURN_IF_ERROR(CheckProtocol(cluster.protocol()));
  RETURN_IF_ERROR(session->directory_.Adopt(from, cluster));
  if (!cluster.has_self() && cluster.version() != 0) {
    ASSIGN_OR_RETURN(cluster, session->Call<v1::Cluster>(kLeader, "Paramd/GetCluster", request,
                                                         std::max(deadline, Now() + kTry)));
  }
  if (const v1::Loss& loss = cluster.loss(); !loss.description().empty()) {
    session->options_.log(
        absl::StrCat("at ",
                     absl::FormatTime("%F %T UTC", absl::FromUnixMicros(loss.unix_micros()),
                                      absl::UTCTimeZone()),
                     ", ", loss.description()));
  }
  const MutexLock lock(session->mu_);
  session->caller_.set_loss_seen(cluster.loss().number());
  session->caller_.set_horizon(cluster.horizon());
  return session;
}

std::function<bool()> Session::GiveUp(MapPtr map, uint32_t shard) {
  if (!map->pooled()) return options_.interrupted;
  return [this, map = std::move(map), shard] {
    const std::string address = map->addresses[shard].ToString();
    directory_.Refresh(kSilentPeriod, address);
    const MapPtr newest = directory_.map();
    return Interrupted() || shard >= newest->shards() ||
           newest->addresses[shard].ToString() != address;
  };
}

absl::StatusOr<v1::OpenPipeResponse> Session::AskForPipe(const MapPtr& map, uint32_t shard,
                                                         absl::Time deadline) {
  v1::OpenPipeRequest request;
  (*request.mutable_caller() = caller()).set_shard(shard);
  v1::OpenPipeResponse response;
  RETURN_IF_ERROR(directory_.ChannelTo(map->addresses[shard].ToString())
                      ->Call("Paramd/OpenPipe", request, deadline, response, GiveUp(map, shard)));
  return response;
}

v1::Caller Session::caller() const {
  const ReaderMutexLock lock(mu_);
  return caller_;
}

absl::StatusOr<std::string> Session::CallAny(absl::Span<const Address> addresses,
                                             Directory& directory, std::string_view method,
                                             const google::protobuf::MessageLite& request,
                                             const ClientOptions& options,
                                             google::protobuf::MessageLite& response) {
  const absl::Time deadline = Now() + options.connect_timeout;
  std::string address;
  size_t tries = 0;
  const auto attempt = [&](std::string& label) {
    label = address = addresses[tries++ % addresses.size()].ToString();
    return directory.ChannelTo(address)->Call(
        method, request, addresses.size() > 1 ? std::min(deadline, Now() + kTry) : deadline,
        response, options.interrupted);
  };
  RETURN_IF_ERROR(Retry(attempt, deadline, /*pooled=*/false, options));
  return address;
}

absl::Status Session::CallShard(uint32_t shard, std::string_view method,
                                const google::protobuf::MessageLite& request, absl::Time deadline,
                                bool lengthy, google::protobuf::MessageLite& response) {
  bool gone = false;
  const auto attempt = [&](std::string& label) {
    const MapPtr known = map();
    gone = shard >= known->shards();
    if (gone) return absl::OkStatus();
    label = known->Label(shard);
    const std::string address = known->addresses[shard].ToString();
    absl::Status status = directory_.ChannelTo(address)->Call(
        method, request, lengthy ? deadline + kLengthy : deadline, response, GiveUp(known, shard));
    if (absl::IsUnavailable(status)) directory_.Refresh(kFailingPeriod, address);
    return status;
  };
  RETURN_IF_ERROR(Retry(attempt, deadline, map()->pooled(), options_));
  return gone ? Resized() : absl::OkStatus();
}

absl::StatusOr<std::vector<v1::TensorInfo>> Session::Describe(
    absl::Span<const std::string_view> names, absl::Time deadline) {
  v1::DescribeRequest request;
  for (const std::string_view name : names) {
    RETURN_IF_ERROR(CheckTensorName(name));
    request.add_names(name);
  }
  // Shards differ only while a change of the catalog is on its way to them.
  for (Backoff backoff = CallBackoff(/*pooled=*/false);; backoff.Pause()) {
    ASSIGN_OR_RETURN(const auto first,
                     Call<v1::DescribeResponse>(kLeader, "Paramd/Describe", request, deadline));
    if (first.map_version() > directory_.version()) directory_.Refresh(absl::ZeroDuration());
    const uint32_t shards = map()->shards();
    std::vector<v1::TensorInfo> totals(first.tensors().begin(), first.tensors().end());
    uint32_t shard = 1;
    for (; shard < shards; ++shard) {
      const auto share = Call<v1::DescribeResponse>(shard, "Paramd/Describe", request, deadline);
      if (!share.ok() && !absl::IsNotFound(share.status()) && !IsResized(share.status()))
        return share.status();
      if (!share.ok() || !AddShare(*share, totals)) break;
    }
    if (shard == shards) return totals;
  }
}

absl::StatusOr<std::shared_ptr<const Handle>> Session::MakeHandle(v1::TensorInfo info,
                                                                  absl::Time deadline) {
  if (!info.definition().shares().empty()) {
    ASSIGN_OR_RETURN(const Spec alias, Spec::Create(info.definition()));
    ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> targets,
                     Describe({alias.definition.shares()}, deadline));
    info = targets.at(0);
    RETURN_IF_ERROR(alias.CheckShares(info.definition()));
  }
  ASSIGN_OR_RETURN(Spec spec, Spec::Create(info.definition()));
  return std::make_shared<Handle>(std::move(spec), info.generation(), info.lost(), info.origin());
}

absl::StatusOr<Handles> Session::Resolve(absl::Span<const std::string_view> names,
                                         absl::Time deadline) {
  RETURN_IF_ERROR(CheckProcess());
  Handles handles;
  handles.reserve(names.size());
  std::set<std::string_view> unknown;
  uint64_t loss_seen = 0;
  {
    const ReaderMutexLock lock(mu_);
    loss_seen = caller_.loss_seen();
    for (const std::string_view name : names) {
      const auto found = handles_.find(name);
      handles.push_back(found == handles_.end() ? nullptr : found->second);
      if (found == handles_.end()) unknown.insert(name);
    }
  }
  if (unknown.empty()) return handles;

  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos,
                   Describe(std::vector(unknown.begin(), unknown.end()), deadline));
  absl::flat_hash_map<std::string, std::shared_ptr<const Handle>> described;
  for (const v1::TensorInfo& info : infos) {
    ASSIGN_OR_RETURN(described[info.definition().name()], MakeHandle(info, deadline));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (handles[i] == nullptr) handles[i] = described[names[i]];
    if (handles[i] == nullptr)
      return absl::FailedPreconditionError("a shard described another tensor than was asked");
  }
  const MutexLock lock(mu_);
  // What was learnt before a crash may no longer say what is lost.
  if (caller_.loss_seen() == loss_seen) handles_.merge(described);
  return handles;
}

absl::StatusOr<bool> Session::FollowAlterations(absl::Span<const std::string_view> names,
                                                absl::Time deadline) {
  const std::set<std::string_view> distinct(names.begin(), names.end());
  if (distinct.empty()) return true;
  const absl::StatusOr<std::vector<v1::TensorInfo>> infos =
      Describe(std::vector(distinct.begin(), distinct.end()), deadline);
  if (absl::IsNotFound(infos.status())) return false;
  RETURN_IF_ERROR(infos.status());
  bool only_altered = true;
  for (const v1::TensorInfo& info : *infos) {
    ASSIGN_OR_RETURN(std::shared_ptr<const Handle> fresh, MakeHandle(info, deadline));
    const MutexLock lock(mu_);
    const auto known = handles_.find(info.definition().name());
    if (known != handles_.end() && known->second->origin == fresh->origin) {
      known->second = std::move(fresh);
    } else {
      only_altered = false;
    }
  }
  return only_altered;
}

void Session::Forget(absl::Span<const std::string_view> names) {
  const MutexLock lock(mu_);
  for (const std::string_view name : names) handles_.erase(name);
}

absl::Status Session::Refresh(absl::Span<const std::string_view> names, absl::Time deadline) {
  ASSIGN_OR_RETURN(const Handles known, Resolve(names, deadline));
  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos, Describe(names, deadline));
  for (size_t i = 0; i < std::min(known.size(), infos.size()); ++i) {
    const v1::Definition& before = known[i]->spec.definition;
    if (before.type() != infos[i].definition().type() ||
        ShapeText(before) != ShapeText(infos[i].definition()))
      Forget({names[i]});
  }
  return absl::OkStatus();
}

void Session::ForgetAll() {
  const MutexLock lock(mu_);
  handles_.clear();
}

absl::Status Session::CheckForLoss(absl::Time deadline) {
  ASSIGN_OR_RETURN(const auto cluster, Call<v1::Cluster>(kLeader, "Paramd/GetCluster",
                                                         v1::GetClusterRequest(), deadline));
  const MutexLock lock(mu_);
  if (cluster.loss().number() <= caller_.loss_seen()) return absl::OkStatus();
  caller_.set_loss_seen(cluster.loss().number());
  handles_.clear();
  return LossError(cluster.loss().description());
}

bool Session::LearnOfLoss(const v1::Caller& caller, absl::Time deadline) {
  return !absl::IsDataLoss(CheckForLoss(deadline)) &&
         this->caller().loss_seen() != caller.loss_seen();
}

}  // namespace paramd::internal
