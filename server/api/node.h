// A whole daemon but for its sockets: one method for each call of the protocol.

#ifndef PARAMD_SERVER_API_NODE_H_
#define PARAMD_SERVER_API_NODE_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/paramd.pb.h"
#include "proto/peer.pb.h"
#include "server/api/access.h"
#include "server/host/pool_agent.h"
#include "server/host/shard_host.h"

namespace paramd {

// What the transport knows of a call.
struct Call {
  std::string address;
  absl::Time deadline = absl::InfiniteFuture();
  TokenDigest token{};
  Route route;
};

// Thread-safe. The .proto files document the calls.
class Node {
 public:
  // Fails if the data directory cannot be this shard's. `runtime` must outlive the node. A process
  // of a pool needs a `store`.
  static absl::StatusOr<std::unique_ptr<Node>> Open(NodeOptions options, Runtime& runtime,
                                                    Network& network,
                                                    MetadataStore* store = nullptr);
  // Without Stop, the state is dropped as in a crash.
  ~Node();

  // Joins the cluster in the background, and tells `on_health` what health checks are to answer.
  void Start(std::function<void(bool)> on_health);

  // Refuses further calls, and hands over to the standby, or else writes the state that the next
  // start resumes from.
  absl::Status Stop();

  absl::Status GetCluster(const Call& call, const v1::GetClusterRequest& request,
                          v1::Cluster& response);
  absl::Status Create(const Call& call, const v1::CreateRequest& request,
                      v1::CreateResponse& response);
  absl::Status Remove(const Call& call, const v1::RemoveRequest& request,
                      v1::RemoveResponse& response);
  absl::Status Describe(const Call& call, const v1::DescribeRequest& request,
                        v1::DescribeResponse& response);
  absl::Status Push(const Call& call, const v1::PushRequest& request, v1::Values& response);
  absl::Status Pull(const Call& call, const v1::PullRequest& request, v1::Values& response);

  absl::Status Exchange(const Call& call, const v1::ExchangeRequest& request, v1::Values& response);
  // Whether the caller may open a pipe.
  absl::Status AdmitPipe(const Call& call, const v1::Caller& caller);
  absl::Status Reserve(const Call& call, const v1::ReserveRequest& request,
                       v1::ReserveResponse& response);
  absl::Status Heartbeat(const Call& call, const v1::HeartbeatRequest& request,
                         v1::HeartbeatResponse& response);

  absl::Status Alter(const Call& call, const v1::AlterRequest& request,
                     v1::AlterResponse& response);
  absl::Status Scan(const Call& call, const v1::ScanRequest& request, v1::ScanResponse& response);
  absl::Status ClaimEdits(const Call& call, const v1::ClaimEditsRequest& request,
                          v1::ClaimEditsResponse& response);
  absl::Status Attend(const Call& call, const v1::AttendRequest& request,
                      v1::AttendResponse& response);

  absl::Status GetStatus(const Call& call, const v1::StatusRequest& request,
                         v1::ShardStatus& response);
  absl::Status Set(const Call& call, const v1::SetRequest& request, v1::SetResponse& response);
  absl::Status Digest(const Call& call, const v1::DigestRequest& request,
                      v1::DigestResponse& response);
  absl::Status SaveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                            v1::Manifest& response);
  absl::Status ListSnapshots(const Call& call, const v1::SnapshotRequest& request,
                             v1::SnapshotList& response);
  absl::Status VerifySnapshot(const Call& call, const v1::SnapshotRequest& request,
                              v1::Manifest& response);
  absl::Status RemoveSnapshot(const Call& call, const v1::SnapshotRequest& request,
                              v1::Manifest& response);
  absl::Status Restore(const Call& call, const v1::RestoreRequest& request,
                       v1::RestoreResponse& response);
  absl::Status Resize(const Call& call, const v1::ResizeRequest& request, v1::ResizePlan& response);
  absl::Status ReadPart(const Call& call, const v1::ReadPartRequest& request,
                        v1::PartChunk& response);
  absl::Status WritePart(const Call& call, const v1::PartChunk& request,
                         v1::WritePartResponse& response);

  absl::Status HandlePeer(const Call& call, const v1::PeerRequest& request,
                          v1::PeerResponse& response);

  // UNAUTHENTICATED unless the shard knows the caller's token, or has no tokens.
  absl::Status Authenticate(const Call& call);
  // This shard, or all, with the jobs that the caller may read.
  absl::StatusOr<v1::ClusterOverview> Oversee(const Call& call, bool whole_cluster);
  MemoryBudget& memory() { return runtime_.memory; }

  // For the metrics. There are only a few causes.
  void CountRefusal(std::string_view cause);

 private:
  // A caller that may do what it asks.
  struct Admitted {
    std::string job;
    // The name that its token has.
    std::string holder;
    // Not null, once it is admitted.
    std::shared_ptr<ShardHost> shard_host;
    // Not null, once it is admitted to the leader.
    std::shared_ptr<Leader> leader;

    Shard& shard() const { return shard_host->shard(); }
  };

  // How long a call may wait. It ends before the caller's deadline, so that the caller learns what
  // it was waiting for, and soon enough that no thread is long kept for a caller that has gone.
  static absl::Time Patience(const Call& call, absl::Duration most = absl::Seconds(5));

  Node(NodeOptions options, Runtime& runtime) : options_(std::move(options)), runtime_(runtime) {}

  // Now and then, until the node stops: probes the disk, and frees the room of idle trainers.
  void RunCheckups();
  // Tells `on_health_`. Without an argument, the node's place in its cluster is as it was.
  void UpdateHealth(std::optional<bool> ready = std::nullopt);

  // Null for a spare.
  std::shared_ptr<ShardHost> shard_host() const {
    return pool_agent_ ? pool_agent_->shard_host() : shard_host_;
  }
  // Of the process and of one job, which may be none.
  v1::ShardStatus Status(ShardHost* own, const std::string& job) const;

  // Every call of a client goes through this.
  absl::StatusOr<Admitted> Authorize(const Call& call, const v1::Caller& caller, Role role) const;
  // These also wait until the shard serves.
  absl::StatusOr<Admitted> Admit(const Call& call, const v1::Caller& caller, Role role) const;
  absl::StatusOr<Admitted> AdmitToLeader(const Call& call, const v1::Caller& caller,
                                         Role role) const;
  // Logs who has done something, unless it has surely not been done.
  static absl::Status Audit(const Call& call, const v1::Caller& caller, const Admitted& who,
                            std::string_view deed, absl::Status status);
  // Waits for the standby, if the shard has one. A pull waits too, so that no reader sees a version
  // which a failover could give to another push.
  absl::Status Confirm(const Call& call, const Admitted& who, v1::Values& response) const;
  void LogOverwrite(const Call& call, const v1::PushRequest& request, const Admitted& who);
  v1::Overview OwnOverview(bool lists);
  void HideOtherJobs(const Call& call, v1::ShardStatus& status);

  // Whether a peer is of this cluster, and speaks this protocol.
  absl::Status CheckPeer(const v1::PeerRequest& request);
  // The peers' calls that any process answers, and then all the others.
  absl::Status Answer(const v1::PeerRequest::Oversee& request, v1::OverseeReply& reply);
  absl::Status Answer(const v1::PeerRequest::CheckDisk& request, v1::CheckDiskReply& reply);
  absl::Status Answer(const v1::PeerRequest::ReadPart& request, v1::ReadPartReply& reply);
  absl::Status AnswerAsShard(const v1::PeerRequest& request, absl::Time deadline,
                             google::protobuf::MessageLite& reply);

  const NodeOptions options_;
  Runtime& runtime_;

  Mutex health_mu_;
  std::function<void(bool)> on_health_ ABSL_GUARDED_BY(health_mu_);
  // It serves, or its pool could do without any other process.
  bool ready_ ABSL_GUARDED_BY(health_mu_) = false;
  Notification stopping_;

  std::unique_ptr<Access> access_;
  // Exactly one of these is set: pool_agent_ under --etcd, shard_host_ under --peers.
  std::unique_ptr<PoolAgent> pool_agent_;
  std::shared_ptr<ShardHost> shard_host_;
  std::unique_ptr<PeerClients> peers_;

  Mutex mu_;
  std::map<std::string, uint64_t> refusals_ ABSL_GUARDED_BY(mu_);
  // Hashes of the callers that have assigned weights.
  absl::flat_hash_set<size_t> overwriters_ ABSL_GUARDED_BY(mu_);
  std::string last_peer_error_ ABSL_GUARDED_BY(mu_);

  Task checkups_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_NODE_H_
