#ifndef PARAMD_SERVER_HOST_SHARD_HOST_H_
#define PARAMD_SERVER_HOST_SHARD_HOST_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/executor.h"
#include "proto/base/mutex.h"
#include "proto/base/notification.h"
#include "proto/net/network.h"
#include "server/leader/leader.h"
#include "server/log/log_receiver.h"
#include "server/membership/pool.h"
#include "server/peers/calls.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/runtime/runtime.h"
#include "server/shard/shard.h"

namespace paramd {

// A process's time with one copy of one shard: as its standby, its primary, or the one and then the
// other. With --peers there is one for the life of the process. Thread-safe.
class ShardHost final : public PeerHandler {
 public:
  // `pool` is null with --peers.
  static absl::StatusOr<std::shared_ptr<ShardHost>> Open(NodeOptions options, Runtime& runtime,
                                                         Network& network, Pool* pool,
                                                         bool standby);
  ~ShardHost() { Halt(); }

  // As Process.tenure.
  uint64_t id() const { return options_.tenure; }
  uint32_t index() const { return options_.shard; }
  PeerClients& peers() { return peers_; }
  Shard& shard() { return *shard_; }
  LogReceiver& receiver() { return receiver_; }
  // Null unless the process leads. Let go of it before the host.
  std::shared_ptr<Leader> leader() const;

  // Ends its time as a standby.
  void Promote();
  // Has the primary join the cluster in the background, and call `on_serving` once it has. Only the
  // first call counts.
  void Start(uint64_t term, std::function<void()> on_serving);
  // Refuses further work, and returns once its own has ended.
  void Halt();
  // Halts, and writes the state that the next start resumes from.
  absl::Status WriteState(absl::Duration disk_timeout);

  absl::Status Handle(const v1::PeerRequest& envelope, absl::Time deadline,
                      google::protobuf::MessageLite& reply) override;

 private:
  ShardHost(NodeOptions options, Runtime& runtime, Network& network, Pool* pool);

  // Asks the leader for a rejoin cut whenever the shard needs one.
  void StayJoined(const std::function<void()>& on_serving);
  absl::Status AskToRejoin();

  const NodeOptions options_;
  Runtime& runtime_;
  Pool* const pool_;
  Notification halted_;
  PeerClients peers_;
  std::unique_ptr<Shard> shard_;
  LogReceiver receiver_;

  // Held through Start and Halt.
  Mutex start_or_halt_;
  std::vector<Task> threads_ ABSL_GUARDED_BY(start_or_halt_);
  mutable Mutex mu_ ABSL_ACQUIRED_AFTER(start_or_halt_);
  std::shared_ptr<Leader> leader_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_HOST_SHARD_HOST_H_
