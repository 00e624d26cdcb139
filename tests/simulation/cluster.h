#ifndef PARAMD_TESTS_SIMULATION_CLUSTER_H_
#define PARAMD_TESTS_SIMULATION_CLUSTER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/client.h"
#include "client/options.h"
#include "server/api/node.h"
#include "server/membership/metadata_store.h"
#include "server/runtime/options.h"
#include "server/runtime/runtime.h"
#include "tests/simulation/disk.h"
#include "tests/simulation/etcd.h"
#include "tests/simulation/network.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/wires.h"

namespace paramd::sim {

struct ClusterPlan {
  uint32_t shards = 1;
  // With etcd, there are so many daemons. With 0, the shards have --peers.
  uint32_t pool = 0;
  // How many names the daemons give for their machines. With 0, each has its own.
  uint32_t hosts = 0;
  // Everything but a daemon's place in the cluster.
  NodeOptions options = {.data_dir = "/data",
                         .max_memory_bytes = uint64_t{1} << 30,
                         .snapshot_interval = absl::ZeroDuration()};
};

// One life of a daemon, from its start to its end.
struct Daemon {
  Process& process;
  std::unique_ptr<Runtime> runtime;
  std::unique_ptr<MetadataStore> store;
  // Null until it has opened its data directory.
  std::unique_ptr<Node> node;
  // The latest term of a leader whose step it has taken.
  uint64_t term = 0;
  bool healthy = false;
  bool stopping = false;
  // Set once it has ended: OK for exit code 0.
  std::optional<absl::Status> exit;
};

struct Machine {
  Machine(const std::string& name, Scheduler& scheduler)
      : name(name), address(name + ":7400"), disk(scheduler) {}

  bool is_up() const { return daemon != nullptr && !daemon->exit; }

  const std::string name;
  const std::string address;
  SimulatedDisk disk;
  // The latest.
  Daemon* daemon = nullptr;
};

// Real nodes on simulated machines, with what their clients need to reach them. It also knows
// whether the faults so far can have cost a shard its last copy.
class Cluster {
 public:
  // Starts every daemon.
  Cluster(Scheduler& scheduler, ClusterPlan plan);

  const ClusterPlan& plan() const { return plan_; }
  Scheduler& scheduler() const { return scheduler_; }
  Wires& wires() { return wires_; }
  SimulatedEtcd& etcd() { return etcd_; }
  std::deque<Machine>& machines() { return machines_; }

  // These do nothing to a machine that is already so. Stop is SIGTERM, and does not wait.
  void Start(Machine& machine);
  void Stop(Machine& machine);
  void Kill(Machine& machine);
  // Returns how the daemon has ended.
  absl::Status AwaitExit(const Daemon& daemon, absl::Duration most = absl::Minutes(10));

  // The map that etcd has now.
  const v1::ClusterMap& map() const { return map_; }
  Machine& MachineAt(const std::string& address);
  Machine& Primary(uint32_t shard);
  Machine& Standby(uint32_t shard);
  // Whether every daemon is healthy, and each shard has a standby that the pool can spare.
  bool IsWhole() const;

  // Whether some shard has, at some time, had no copy left but what its snapshots hold.
  bool may_have_lost() const { return may_have_lost_; }
  // Whether that would be so if the machine's daemon were killed now.
  bool HasOnlyCopy(const Machine& machine) const;

  // Is called before a daemon answers a peer, on the thread that answers. It may block.
  std::function<void(Machine&, const v1::PeerRequest&)> on_peer_call = [](auto&&...) {};
  // Is called once it has answered, and may change the answer.
  std::function<void(const v1::PeerRequest&, v1::PeerResponse&)> on_peer_reply = [](auto&&...) {};

  // For a client in the calling process.
  absl::StatusOr<Client> Connect(ClientOptions options = {});
  absl::StatusOr<std::vector<v1::ShardStatus>> GetStatus();

 private:
  NodeOptions OptionsOf(const Machine& machine) const;
  // The daemon's main function.
  absl::Status Serve(Machine& machine, Daemon& daemon);
  absl::Status Answer(Machine& machine, Daemon& daemon, const StreamPtr& stream);
  absl::Status AnswerPeer(Machine& machine, Daemon& daemon, const Call& call,
                          const v1::PeerRequest& request, v1::PeerResponse& response);
  void End(Daemon& daemon, absl::Status exit);
  void NotePut(const etcd::KeyValue& entry, const Process& writer);
  // Whether some shard has no copy left, if `doomed` dies too.
  bool LacksCopy(const Process* doomed) const;

  Scheduler& scheduler_;
  const ClusterPlan plan_;
  Wires wires_{scheduler_};
  SimulatedDialer dialer_{wires_};
  SimulatedEtcd etcd_{wires_};
  std::deque<Machine> machines_;
  std::string addresses_;

  v1::ClusterMap map_;
  std::map<uint64_t, const Daemon*> incarnations_;
  bool may_have_lost_ = false;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_CLUSTER_H_
