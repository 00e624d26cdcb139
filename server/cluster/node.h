// A whole daemon but for its sockets: one method for each call of the protocol.

#ifndef PARAMD_SERVER_CLUSTER_NODE_H_
#define PARAMD_SERVER_CLUSTER_NODE_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/paramd.pb.h"
#include "proto/peer.pb.h"
#include "server/access/access.h"
#include "server/cluster/coordinator.h"
#include "server/cluster/network.h"
#include "server/cluster/options.h"
#include "server/cluster/referee.h"
#include "server/cluster/registrar.h"
#include "server/cluster/shard.h"
#include "server/cluster/snapshots.h"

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
  // Fails if the data directory cannot be this shard's.
  static absl::StatusOr<std::unique_ptr<Node>> Open(NodeOptions options, FileSystem& fs,
                                                    Network& network);

  // Without Stop, the state is dropped as in a crash.
  ~Node();

  // Joins the cluster in the background, and calls `on_serving` once it has.
  void Start(std::function<void()> on_serving);

  // Refuses further calls, and writes the state that the next start resumes from.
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
  absl::Status Heartbeat(const Call& call, const v1::HeartbeatRequest& request,
                         v1::HeartbeatResponse& response);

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
  // For the metrics. There are only a few causes.
  void CountRefusal(std::string_view cause);

 private:
  // A caller that may do what it asks.
  struct Admitted {
    std::string job;
    // The name that its token has.
    std::string holder;
  };

  Node(NodeOptions options, Network& network) : options_(std::move(options)), network_(network) {}

  // Every call of a client goes through this.
  absl::StatusOr<Admitted> Authorize(const Call& call, const v1::Caller& caller, Role role) const;
  // These also wait until the shard serves.
  absl::StatusOr<Admitted> Admit(const Call& call, const v1::Caller& caller, Role role) const;
  absl::StatusOr<Admitted> AdmitToLeader(const Call& call, const v1::Caller& caller,
                                         Role role) const;
  // Logs who has done something, unless it has surely not been done.
  static absl::Status Audit(const Call& call, const v1::Caller& caller, const Admitted& who,
                            std::string_view deed, absl::Status status);
  void LogOverwrite(const Call& call, const v1::PushRequest& request, const Admitted& who);
  v1::Overview OwnOverview(bool lists);
  void HideOtherJobs(const Call& call, v1::ShardStatus& status);

  absl::Status Settle(absl::Time deadline);
  absl::Status AskToSettle();
  void StayJoined(const std::function<void()>& on_serving);
  void SavePeriodically();
  void Halt();

  const NodeOptions options_;
  Network& network_;
  std::unique_ptr<Access> access_;
  std::unique_ptr<Shard> shard_;
  // Used only on the leader.
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Registrar> registrar_;
  std::unique_ptr<Snapshots> snapshots_;
  std::unique_ptr<Referee> referee_;

  absl::Mutex mu_;
  std::string snapshot_error_ ABSL_GUARDED_BY(mu_);
  uint64_t snapshot_failures_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::string, uint64_t> refusals_ ABSL_GUARDED_BY(mu_);
  // Hashes of the callers that have assigned weights.
  absl::flat_hash_set<size_t> overwriters_ ABSL_GUARDED_BY(mu_);
  std::string last_peer_error_ ABSL_GUARDED_BY(mu_);

  absl::Notification halted_;
  std::thread joiner_;
  std::thread saver_;
  std::thread watcher_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_NODE_H_
