// The leader's two means: it changes the ledger, and it runs cuts. Both happen in turns.

#ifndef PARAMD_SERVER_LEADER_COORDINATOR_H_
#define PARAMD_SERVER_LEADER_COORDINATOR_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/executor.h"
#include "proto/base/mutex.h"
#include "proto/status_macros.h"
#include "server/checkpoint/ledger_file.h"
#include "server/leader/drained.h"
#include "server/peers/calls.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/runtime/turns.h"

namespace paramd {

// A tensor that is claimed but not yet published.
struct Draft {
  v1::CatalogEntry entry;
  uint64_t creator = 0;
  absl::Time lapses;
};

// The shards from `first` up to, but without, `end`. During a resize they can include new ones.
struct ShardRange {
  uint32_t first = 0;
  uint32_t end = 0;
};

class Coordinator {
 public:
  using Work = absl::FunctionRef<absl::Status()>;
  // Given what the shards report once they have drained, says what they are to do. If the act has a
  // ledger, it becomes the next version, and is made durable before any shard acts.
  using Decide = absl::FunctionRef<absl::StatusOr<v1::PeerRequest::Act>(const Drained& drained)>;

  Coordinator(const NodeOptions& options, LedgerFile& file, PeerClients& peers)
      : options_(options), file_(file), peers_(peers) {}

  // Each of these runs `work` once every shard has answered, and is serving with the present
  // ledger. If one is not, the shards rejoin first. They are thread-safe, and `activity` is as in
  // Turns.

  // The work may cut this job without changing the ledger, while other jobs have turns of their
  // own.
  absl::Status JobTurn(const std::string& job, std::string_view activity, absl::Time deadline,
                       Work work) {
    return Turn(Turns::Scope::Job(job), activity, deadline, work);
  }
  // It may also use the ledger and the drafts. `job` is empty if it makes no cut.
  absl::Status LedgerTurn(const std::string& job, std::string_view activity, absl::Time deadline,
                          Work work) {
    return Turn(Turns::Scope::Ledger(job), activity, deadline, work);
  }
  // It runs alone, and may cut all jobs.
  absl::Status ClusterTurn(std::string_view activity, absl::Time deadline, Work work) {
    return Turn(Turns::Scope::Everything(), activity, deadline, work);
  }
  // A turn without work.
  absl::Status RejoinIfNeeded(absl::Time deadline) {
    return JobTurn("", "having the shards rejoin", deadline, absl::OkStatus);
  }

  // These are thread-safe too, and need no turn.

  // Asks the shards at once, by default all of them. An error names the shard.
  template <typename Request>
  absl::StatusOr<std::vector<ReplyTo<Request>>> Ask(
      const Request& request, absl::Time deadline, const v1::PeerRequest& envelope = {},
      std::optional<ShardRange> range = std::nullopt) {
    return AskEach([&](uint32_t /*shard*/) { return request; }, deadline, envelope,
                   range.value_or(ShardRange{0, shards()}));
  }
  // As of the latest turn.
  uint32_t shards() const { return shards_; }
  // The id of the resize under way, which a rejoin cut ends.
  uint64_t move() const { return move_; }
  // The next turn then has the shards that are still part of it rejoin.
  void EndMove() { move_ = 0; }
  // Above every generation so far, even of a cluster whose data was wiped.
  uint64_t NewGeneration();

  // This needs the job's turn. It returns the cut's serial.
  absl::StatusOr<uint64_t> Cut(const std::string& job, Decide decide) {
    return RunCut(job, /*rejoin=*/false, decide);
  }

  // These need a turn for the ledger.

  const v1::Ledger& ledger() const { return ledger_; }
  size_t ledger_bytes() const { return ledger_bytes_; }
  // The shards' brief reports at the start of the turn.
  const std::vector<v1::ReportReply>& reports() const { return reports_; }
  // Their full ones now.
  absl::StatusOr<std::vector<v1::ReportReply>> AskForReports();
  // FAILED_PRECONDITION if a shard's disk was known not to work at the start of the turn. In a pool
  // it is UNAVAILABLE, because another process may soon have that shard.
  absl::Status CheckDisks() const;
  // How often the shards have rejoined. Each time ends every save and restore under way.
  uint64_t rejoins() const { return rejoins_; }

  // By job and name.
  std::map<std::pair<std::string, std::string>, Draft>& drafts() { return drafts_; }
  // Has the shards hold just `drafts()`.
  absl::StatusOr<std::vector<v1::AdoptReply>> SendDrafts() { return SendAdopt({}); }
  // Makes a change that leaves every tensor's data, generation and rate alone, and so needs no cut.
  // Only a caller that keeps saves and restores out may `sweep`.
  absl::Status Commit(v1::Ledger next, bool addition, bool sweep);
  absl::Status Sweep();

  // These need the cluster's turn.

  // From now on, the new shards among so many hear of changes to the catalog too.
  void BeginMove(uint64_t id, uint32_t shards);
  // Cuts all jobs, and has `commit` change the map's placement. Then the shards rejoin on that.
  absl::Status Switch(absl::FunctionRef<absl::Status(const Drained& drained)> commit);

 private:
  template <typename MakeRequest, typename Request = std::invoke_result_t<MakeRequest, uint32_t>>
  absl::StatusOr<std::vector<ReplyTo<Request>>> AskEach(const MakeRequest& request_for,
                                                        absl::Time deadline,
                                                        const v1::PeerRequest& envelope,
                                                        ShardRange range) {
    std::vector<ReplyTo<Request>> replies(range.end - std::min(range.first, range.end));
    RETURN_IF_ERROR(InParallel(replies.size(), [&](size_t i) {
      const auto shard = static_cast<uint32_t>(range.first + i);
      absl::StatusOr<ReplyTo<Request>> reply =
          peers_.Call(shard, request_for(shard), deadline, envelope);
      if (!reply.ok()) return Within(peers_.Label(shard), reply.status());
      replies[i] = *std::move(reply);
      return absl::OkStatus();
    }));
    return replies;
  }

  absl::Status Turn(const Turns::Scope& scope, std::string_view activity, absl::Time deadline,
                    Work work);
  // Whether the shards are in step with the leader, as far as a turn of less than everything can
  // tell.
  absl::StatusOr<bool> Survey(bool has_ledger, absl::Time deadline);
  // Takes on the map's placement, and the newest ledger that any shard has.
  absl::Status Gather(absl::Time deadline);
  absl::StatusOr<std::vector<v1::ReportReply>> AskForReports(bool brief, uint64_t known_version,
                                                             absl::Time deadline);
  bool HasPresentDecisions(const v1::ReportReply& report) const;
  absl::Status Rejoin();

  absl::Status WriteLedger(v1::Ledger& next, bool addition);
  absl::StatusOr<std::vector<v1::AdoptReply>> SendAdopt(v1::PeerRequest::Adopt adopt);
  void AddDrafts(v1::PeerRequest::Adopt& adopt) const;
  void TellNewShards(uint64_t serial, const v1::PeerRequest::Adopt& adopt);

  uint64_t NewSerial(bool of_cut);
  absl::StatusOr<uint64_t> RunCut(const std::string& job, bool rejoin, Decide decide);
  // Holds and drains, and writes the decision's ledger. After an error it has called the cut off.
  absl::StatusOr<v1::PeerRequest::Act> Prepare(uint64_t serial, const std::string& job, bool rejoin,
                                               Decide decide);
  void EndCut(uint64_t serial);

  const NodeOptions& options_;
  LedgerFile& file_;
  PeerClients& peers_;
  Turns turns_;

  // These change only in the cluster's turn.
  v1::Placement placement_;
  std::atomic<uint32_t> shards_ = 0;
  uint32_t shards_after_move_ = 0;
  uint64_t rejoins_ = 0;

  // These change only in a turn for the ledger.
  v1::Ledger ledger_;
  size_t ledger_bytes_ = 0;
  std::vector<v1::ReportReply> reports_;
  std::map<std::pair<std::string, std::string>, Draft> drafts_;
  // For a job's turn, which runs beside those. The count rises at the start and at the end of their
  // work, so it is odd while the shards' ledgers may differ for a good reason.
  std::atomic<uint64_t> ledger_version_ = 0;
  std::atomic<uint64_t> ledger_turns_ = 0;

  std::atomic<uint64_t> move_ = 0;
  Mutex mu_;
  uint64_t serial_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t generation_ ABSL_GUARDED_BY(mu_) = 0;
  // The serials of the cuts under way.
  std::set<uint64_t> cuts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_COORDINATOR_H_
