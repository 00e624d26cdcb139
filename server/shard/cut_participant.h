#ifndef PARAMD_SERVER_SHARD_CUT_PARTICIPANT_H_
#define PARAMD_SERVER_SHARD_CUT_PARTICIPANT_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"
#include "server/job/job.h"
#include "server/runtime/turns.h"
#include "server/shard/shard_core.h"

namespace paramd {

// A shard's side of the leader's cuts, and of the changes to the ledger that need none. It takes
// each step once and in order, however late or often the network delivers it.
//
// Cuts of different jobs can overlap. Each step needs the turn that ScopeOf names.
class CutParticipant {
 public:
  using Request = v1::PeerRequest;

  explicit CutParticipant(ShardCore& shard) : shard_(shard) {}

  // Of an Adopt, a Hold, a Drain or an Act.
  Turns::Scope ScopeOf(const Request& envelope) const;

  absl::Status Adopt(uint64_t serial, const Request::Adopt& adopt, v1::AdoptReply& reply);
  absl::Status Hold(uint64_t serial, const Request::Hold& hold, v1::HoldReply& reply);
  absl::Status Drain(uint64_t serial, const Request::Drain& drain, v1::DrainReply& reply);
  absl::Status Act(uint64_t serial, const Request::Act& act);

  // Fills in the fields that are about cuts. It needs no turn.
  void Report(v1::ReportReply& reply) const;

 private:
  enum class Step : uint8_t { kHold, kDrain, kAct };
  struct Cut {
    uint64_t serial = 0;
    Step last_step = Step::kHold;
    std::vector<JobPtr> jobs;
    absl::Time began;
    // From its Drain on, its gates stay closed until the leader has decided.
    absl::Time prepared = absl::InfiniteFuture();
  };
  // By job. The one without a name is of all jobs.
  using Cuts = std::map<std::string, Cut>;

  // Notes that a cut takes its next step, and returns it. An error if that is out of order.
  absl::StatusOr<Cuts::value_type> Advance(uint64_t serial, Step step);
  absl::Status CheckNewestAdopt(uint64_t serial);
  void TellLife() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status StartServing();

  ShardCore& shard_;
  mutable Mutex mu_;
  Cuts cuts_ ABSL_GUARDED_BY(mu_);
  // The highest serials so far: of anything, of a change to the ledger or the drafts, and of each
  // job's cuts.
  uint64_t serial_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t adopted_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::string, uint64_t> cut_serials_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_CUT_PARTICIPANT_H_
