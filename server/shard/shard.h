#ifndef PARAMD_SERVER_SHARD_SHARD_H_
#define PARAMD_SERVER_SHARD_SHARD_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/job/job.h"
#include "server/log/log_shipper.h"
#include "server/membership/pool.h"
#include "server/peers/peer_clients.h"
#include "server/runtime/options.h"
#include "server/runtime/problems.h"
#include "server/runtime/runtime.h"
#include "server/runtime/turns.h"
#include "server/shard/cut_participant.h"
#include "server/shard/ledger_copy.h"
#include "server/shard/replayer.h"
#include "server/shard/resize_participant.h"
#include "server/shard/shard_core.h"
#include "server/shard/shard_life.h"
#include "server/shard/standby_link.h"

namespace paramd {

// One copy of one shard, as a primary or a standby. It owns the shard's state, and the classes that
// each do one thing with it. Thread-safe.
class Shard {
 public:
  // Reads only the ledger, of a data directory that has been inspected. The arguments are as in
  // ShardCore.
  static absl::StatusOr<std::unique_ptr<Shard>> Open(const NodeOptions& options, Runtime& runtime,
                                                     PeerClients& peers, const Pool* pool,
                                                     bool standby);
  ~Shard() { Retire(); }

  ShardCore& core() { return core_; }
  ShardLife& life() { return core_.life; }
  const LedgerCopy& ledger() const { return core_.ledger; }
  const StandbyLink& standby() const { return core_.standby; }
  Problems& problems() { return core_.runtime.problems; }
  // As Jobs::Find.
  JobPtr job(std::string_view name) const { return core_.jobs.Find(name); }
  std::vector<JobPtr> jobs() const { return core_.jobs.All(); }

  CutParticipant& cuts() { return cuts_; }
  ResizeParticipant& resizes() { return resizes_; }

  // The fence, which every call of the leader's passes. It refuses a leader that has been replaced.
  // A call that changes the shard gets the turn that it needs, and others an empty one.
  absl::StatusOr<Turns::Turn> Admit(const v1::PeerRequest& envelope);

  // As a primary.

  // Whether it serves, or is being filled by a resize.
  bool WantsStandby() const;
  // That, or else it has the whole shard without serving it, and could pass it on.
  bool CanSeed() const;
  // Starts the standby's log with all but the stored pages. False if this is not the moment.
  bool TryToAttach(const std::shared_ptr<LogShipper>& standby);
  // After Interrupt: returns whether the standby has everything, and knows that it is to take over.
  bool HandOver();

  // As a standby.

  absl::Status Replay(const v1::Event& event);
  void Promote();

  // Refuses new work, and ends long work early.
  void Interrupt();
  // Also waits for what is left. The data directory is then free for another shard.
  void Retire();
  // Also writes the shard's state, unless its disk has it. It needs no peer.
  absl::Status Shutdown();

 private:
  Shard(const NodeOptions& options, Runtime& runtime, PeerClients& peers, const Pool* pool,
        ShardLife::Phase first)
      : core_(options, runtime, peers, pool, first) {}

  // Nothing for a call that only reads or waits.
  std::optional<Turns::Scope> ScopeOf(const v1::PeerRequest& envelope) const;
  Turns::Turn TakeEverything() { return core_.turns.Take(Turns::Scope::Everything()); }

  ShardCore core_;
  CutParticipant cuts_{core_};
  Replayer replayer_{core_};
  ResizeParticipant resizes_{core_, replayer_};
  // That of the latest leader that has called.
  std::atomic<uint64_t> term_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_H_
