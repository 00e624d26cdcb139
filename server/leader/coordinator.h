// The leader's two means: it changes the ledger, and it runs cuts.

#ifndef PARAMD_SERVER_LEADER_COORDINATOR_H_
#define PARAMD_SERVER_LEADER_COORDINATOR_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/peer.pb.h"
#include "server/leader/named_lock.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/shard/shard.h"

namespace paramd {

// One answer from each shard.
using Answers = std::vector<v1::PeerResponse>;

// Each tensor of the answers once, by job and name, with the highest counts that any shard has.
std::vector<v1::TensorState> MergeTensors(const Answers& answers);

// The trainers whose latest push is not whole on some shard.
TrainerIds Unfinished(const Answers& drained);
// Those whose latest push is whole on no shard.
TrainerIds Abandoned(const Answers& drained);

// A tensor that is claimed but not yet published.
struct Draft {
  v1::CatalogEntry entry;
  uint64_t creator = 0;
  absl::Time lapses;
};

class Coordinator {
 public:
  // Given what the shards report once they have drained, says what they are to do. If the act has a
  // ledger, it becomes the next version, and is made durable before any shard acts.
  using Decide = absl::FunctionRef<absl::StatusOr<v1::PeerRequest::Act>(const Answers& drained)>;

  Coordinator(const NodeOptions& options, Shard& shard, PeerClients& peers)
      : options_(options), shard_(shard), peers_(peers) {}

  // Has the leader's own shard answer, with all that its tenure adds. Set it before any other call.
  std::function<absl::Status(const v1::PeerRequest&, v1::PeerResponse&)> ask_self;

  // Runs `work` alone, once every shard has answered and is serving with the present ledger.
  // Thread-safe.
  absl::Status Turn(std::string_view activity, absl::Time deadline,
                    absl::FunctionRef<absl::Status()> work);

  // FAILED_PRECONDITION if a shard's disk was known not to work at the start of this turn. In a
  // pool it is UNAVAILABLE, because another process may soon have that shard.
  absl::Status CheckDisks() const;

  // Asks all shards at once, or only one. An error names the shard. Thread-safe.
  absl::StatusOr<Answers> Ask(const v1::PeerRequest& request, absl::Time deadline,
                              std::optional<uint32_t> only = std::nullopt);

  // The same to the seats from `first` up to `end`, which may be those of new shards.
  absl::Status AskSeats(const v1::PeerRequest& request, absl::Time deadline, uint32_t first,
                        uint32_t end);
  // As of the latest turn. Thread-safe.
  uint32_t shards() const { return shards_; }
  // The id of the resize under way, which a rejoin cut ends. Thread-safe.
  uint64_t move() const { return move_; }
  // The next turn then settles the shards that are still part of it. Thread-safe.
  void EndMove() { move_ = 0; }

  // The rest may be called only within a turn.

  const v1::Ledger& ledger() const { return ledger_; }
  size_t ledger_bytes() const { return ledger_bytes_; }
  // The shards' answers to a brief Report at the start of the turn.
  const Answers& reports() const { return reports_; }
  // Their answers to a full one now.
  absl::StatusOr<Answers> AskForReports();
  // Rises each time the cluster is settled, which ends every save and restore under way.
  uint64_t rejoins() const { return rejoins_; }
  // By job and name.
  std::map<std::pair<std::string, std::string>, Draft>& drafts() { return drafts_; }

  // Above every generation so far, even of a cluster whose data was wiped.
  uint64_t NewGeneration();

  // Has the shards hold just `drafts()`.
  absl::StatusOr<Answers> SendDrafts();

  // Makes a change that leaves every tensor's data, generation and rate alone, and so needs no cut.
  // Only a caller that keeps saves and restores out may `sweep`.
  absl::Status Commit(v1::Ledger next, bool addition, bool sweep);
  absl::Status Sweep();

  // Cuts one job. Returns the cut's serial.
  absl::StatusOr<uint64_t> Cut(const std::string& job, Decide decide) {
    return RunCut(job, false, decide);
  }

  // From now on, the new shards among so many hear of changes to the catalog too.
  void BeginMove(uint64_t id, uint32_t shards);
  // Cuts all jobs, and has `commit` change the map's placement. Then it settles the cluster on
  // that.
  absl::Status Switch(absl::FunctionRef<absl::Status(const Answers& drained)> commit);

 private:
  absl::StatusOr<Answers> AskEach(absl::FunctionRef<v1::PeerRequest(uint32_t shard)> request,
                                  absl::Time deadline, uint32_t first, uint32_t end);
  void TellNewShards(const v1::PeerRequest::Adopt& adopt);
  void CallOff();
  absl::Status Gather(absl::Time deadline);
  absl::Status Rejoin();
  v1::PeerRequest::Act DecideRejoin(const Answers& drained) const;
  absl::Status WriteLedger(v1::Ledger& next, bool addition);
  absl::StatusOr<Answers> SendAdopt(v1::PeerRequest::Adopt adopt);
  void AddDrafts(v1::PeerRequest::Adopt& adopt) const;
  absl::StatusOr<uint64_t> RunCut(const std::string& job, bool rejoin, Decide decide);
  absl::StatusOr<v1::PeerRequest::Act> Prepare(const std::string& job, bool rejoin, Decide decide);

  const NodeOptions& options_;
  Shard& shard_;
  PeerClients& peers_;

  NamedLock lock_;
  v1::Placement placement_;
  std::atomic<uint32_t> shards_ = 0;
  std::atomic<uint64_t> move_ = 0;
  uint32_t shards_after_move_ = 0;
  v1::Ledger ledger_;
  size_t ledger_bytes_ = 0;
  Answers reports_;
  uint64_t serial_ = 0;
  uint64_t generation_ = 0;
  uint64_t rejoins_ = 0;
  std::map<std::pair<std::string, std::string>, Draft> drafts_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_COORDINATOR_H_
