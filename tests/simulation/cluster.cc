#include "tests/simulation/cluster.h"

#include "client/admin.h"
#include "google/protobuf/text_format.h"
#include "proto/base/messages.h"
#include "server/api/methods.h"
#include "server/membership/etcd.h"
#include "spdlog/spdlog.h"

namespace paramd::sim {
namespace {

// A request on one line, without its long lists.
std::string Summary(const google::protobuf::Message& request) {
  constexpr size_t kMostBytes = 300;
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetTruncateStringFieldLongerThan(24);
  std::string text;
  printer.PrintToString(request, &text);
  return text.substr(0, kMostBytes);
}

}  // namespace

Cluster::Cluster(Scheduler& scheduler, ClusterPlan plan)
    : scheduler_(scheduler), plan_(std::move(plan)) {
  etcd_.on_put = [this](const etcd::KeyValue& entry, const Process& writer) {
    NotePut(entry, writer);
  };
  for (uint32_t i = 0; i < std::max(plan_.pool, plan_.shards); ++i) {
    machines_.emplace_back(absl::StrCat("m", i), scheduler_);
    absl::StrAppend(&addresses_, i == 0 ? "" : ",", machines_.back().address);
  }
  for (Machine& machine : machines_) Start(machine);
}

NodeOptions Cluster::OptionsOf(const Machine& machine) const {
  NodeOptions options = plan_.options;
  const auto index = static_cast<uint32_t>(
      std::ranges::find(machines_, machine.name, &Machine::name) - machines_.begin());
  if (plan_.pool > 0) {
    options.pool = {machine.address,
                    absl::StrCat("host", plan_.hosts == 0 ? index : index % plan_.hosts),
                    plan_.shards};
    return options;
  }
  options.shard = index;
  for (const Machine& peer : machines_) options.peers.push_back(peer.address);
  return options;
}

void Cluster::Start(Machine& machine) {
  if (machine.is_up()) return;
  // It is never freed: its threads end where they are, so no destructor could run.
  auto* daemon = new Daemon{scheduler_.AddProcess(machine.name, machine.name)};
  if (machine.daemon != nullptr) daemon->process.wall_offset = machine.daemon->process.wall_offset;
  machine.daemon = daemon;
  scheduler_.Spawn(daemon->process,
                   [this, &machine, daemon] { End(*daemon, Serve(machine, *daemon)); });
}

absl::Status Cluster::Serve(Machine& machine, Daemon& daemon) {
  spdlog::info("starting");
  const NodeOptions options = OptionsOf(machine);
  daemon.runtime = std::make_unique<Runtime>(options, machine.disk);
  if (options.pooled())
    daemon.store =
        MakeEtcdMetadataStore({{std::string(SimulatedEtcd::kAddress)}}, dialer_.network());
  ASSIGN_OR_RETURN(daemon.node,
                   Node::Open(options, *daemon.runtime, dialer_.network(), daemon.store.get()));
  wires_.Listen(machine.address, [this, &machine, &daemon](const StreamPtr& stream) {
    return Answer(machine, daemon, stream);
  });
  daemon.node->Start([&daemon](bool healthy) { daemon.healthy = healthy; });
  scheduler_.Await(&daemon, [&] { return daemon.stopping; });
  spdlog::info("stopping");
  return daemon.node->Stop();
}

absl::Status Cluster::AnswerPeer(Machine& machine, Daemon& daemon, const Call& call,
                                 const v1::PeerRequest& request, v1::PeerResponse& response) {
  on_peer_call(machine, request);
  const uint64_t term = daemon.term;
  RETURN_IF_ERROR(daemon.node->HandlePeer(call, request, response));
  on_peer_reply(request, response);
  if (!request.has_adopt() && !request.has_hold() && !request.has_drain() && !request.has_act() &&
      !request.has_move())
    return absl::OkStatus();
  if (request.term() < term)
    scheduler_.Fail("it has taken a step of a leader that it knew to be replaced");
  daemon.term = std::max(daemon.term, request.term());
  return absl::OkStatus();
}

absl::Status Cluster::Answer(Machine& machine, Daemon& daemon, const StreamPtr& stream) {
  const Call call{stream->client->name, Now() + stream->timeout};
  const auto answer_all = [&]<typename Request, typename Response>(absl::Status (Node::*method)(
                              const Call&, const Request&, Response&)) {
    for (Request request; wires_.Receive(*stream, request);) {
      if (spdlog::should_log(spdlog::level::trace))
        spdlog::trace("{} of {}: {}", stream->method, stream->client->name, Summary(request));
      Response response;
      if constexpr (std::is_same_v<Request, v1::PeerRequest>) {
        RETURN_IF_ERROR(AnswerPeer(machine, daemon, call, request, response));
      } else {
        RETURN_IF_ERROR((*daemon.node.*method)(call, request, response));
      }
      wires_.Reply(stream, response);
      if (stream->method != kExchangeMethod) break;
    }
    return absl::OkStatus();
  };
  absl::Status status = stream->method == kExchangeMethod ? answer_all(&Node::Exchange)
                                                          : absl::UnimplementedError("");
  ForEachMethod([&](std::string_view service, std::string_view name, auto method) {
    if (stream->method.starts_with(service) && stream->method.substr(service.size() + 1) == name)
      status = answer_all(method);
  });
  if (!status.ok() && !stream->closed)
    spdlog::debug("{} of {}: {}", stream->method, stream->client->name, status.ToString());
  // A daemon says this only of its own broken invariants, and a client would try again in silence.
  if (absl::IsInternal(status)) scheduler_.Fail(status.message());
  return status;
}

void Cluster::Stop(Machine& machine) {
  machine.daemon->stopping = true;
  scheduler_.Wake(machine.daemon);
}

void Cluster::Kill(Machine& machine) {
  if (machine.is_up()) End(*machine.daemon, absl::CancelledError("it was killed"));
}

void Cluster::End(Daemon& daemon, absl::Status exit) {
  spdlog::info("{} has ended: {}", daemon.process.name, exit.ToString());
  daemon.exit = std::move(exit);
  may_have_lost_ |=
      plan_.pool == 0 ? !daemon.exit->ok() && daemon.node != nullptr : LacksCopy(nullptr);
  wires_.Reset(daemon.process);
  scheduler_.Wake(&daemon);
  scheduler_.Kill(daemon.process);
}

absl::Status Cluster::AwaitExit(const Daemon& daemon, absl::Duration most) {
  if (!scheduler_.Await(&daemon, [&] { return daemon.exit.has_value(); }, Now() + most))
    scheduler_.Fail(
        absl::StrCat(daemon.process.name, " has not ended within ", absl::FormatDuration(most)));
  return *daemon.exit;
}

Machine& Cluster::MachineAt(const std::string& address) {
  const auto found = std::ranges::find(machines_, address, &Machine::address);
  if (found == machines_.end()) scheduler_.Fail("no machine has the address " + Quoted(address));
  return *found;
}

Machine& Cluster::Primary(uint32_t shard) {
  return plan_.pool == 0 ? machines_[shard]
                         : MachineAt(map_.seats(static_cast<int>(shard)).primary().address());
}

Machine& Cluster::Standby(uint32_t shard) {
  return MachineAt(map_.seats(static_cast<int>(shard)).standby().address());
}

bool Cluster::IsWhole() const {
  const auto ready = std::ranges::count(map_.seats(), v1::Seat::READY, &v1::Seat::stage);
  const auto spares = static_cast<int>(plan_.pool) - map_.seats_size();
  return !map_.has_resize() && ready == std::min(map_.seats_size(), spares) &&
         std::ranges::all_of(machines_, [](const Machine& machine) {
           return machine.is_up() && machine.daemon->healthy;
         });
}

void Cluster::NotePut(const etcd::KeyValue& entry, const Process& writer) {
  if (entry.key().ends_with("/map") && map_.ParseFromString(entry.value())) {
    may_have_lost_ |= LacksCopy(nullptr);
    return;
  }
  v1::Process registered;
  if (!registered.ParseFromString(entry.value())) scheduler_.Fail("a registration cannot be read");
  // A registration that arrives after its writer's successor has started finds no daemon, and
  // counts as that of one which was killed.
  const Daemon* daemon = MachineAt(registered.address()).daemon;
  incarnations_.try_emplace(registered.incarnation(),
                            &daemon->process == &writer ? daemon : nullptr);
}

// This goes by the promise, and not by what the daemons do: one that is alive, or has exited with
// 0, answers for the copy that the map says it has.
bool Cluster::LacksCopy(const Process* doomed) const {
  const auto has_died = [&](const v1::Process& holder) {
    const Daemon* daemon = incarnations_.at(holder.incarnation());
    return daemon == nullptr || &daemon->process == doomed || (daemon->exit && !daemon->exit->ok());
  };
  return std::ranges::any_of(
      map_.seats() | std::views::take(map_.placement().shards()), [&](const v1::Seat& seat) {
        return has_died(seat.primary()) &&
               (seat.stage() == v1::Seat::SEEDING || has_died(seat.standby()));
      });
}

bool Cluster::HasOnlyCopy(const Machine& machine) const {
  return plan_.pool == 0 || LacksCopy(&machine.daemon->process);
}

absl::StatusOr<Client> Cluster::Connect(ClientOptions options) {
  options.dialer = &dialer_;
  options.credentials = "";
  options.name = scheduler_.process().name;
  options.connect_timeout = absl::Minutes(10);
  if (!options.log) options.log = [](std::string_view line) { spdlog::info("{}", line); };
  return Client::Connect(addresses_, std::move(options));
}

absl::StatusOr<std::vector<v1::ShardStatus>> Cluster::GetStatus() {
  return Admin::GetStatus(addresses_, {.name = "status", .credentials = "", .dialer = &dialer_});
}

}  // namespace paramd::sim
