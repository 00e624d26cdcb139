#ifndef PARAMD_SERVER_JOB_TRAINER_H_
#define PARAMD_SERVER_JOB_TRAINER_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "optimizer/optimizer.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/paramd.pb.h"
#include "proto/state.pb.h"

namespace paramd {

// What one push means to one of its tensors.
struct TensorStep {
  StepParams params;
  // It takes no step: its gradient is absent, or was dropped.
  bool skipped = false;
};

// What a shard decides when it begins a push, and keeps for the push's later parts.
struct OpenPush {
  void ToProto(v1::TrainerProgress::Push& out) const;

  v1::PushRequest::Kind kind = v1::PushRequest::GRADIENT;
  uint64_t samples = 1;
  std::optional<uint32_t> rank;
  uint32_t trainers = 0;
  std::string record;
  uint64_t record_holder = 0;
  bool probe = false;
  bool veto = false;
  // By generation.
  absl::flat_hash_map<uint64_t, TensorStep> steps;
  // The most versions that any of its gradients is behind.
  uint64_t staleness = 0;
  std::vector<v1::Outcome> outcomes;
};

// A trainer's latest ClaimEditsRequest, on the leader.
struct EditClaim {
  uint64_t occasion = 0;
  uint32_t rank = 0;
  // The trainer's last push before it.
  uint64_t after = 0;
  // Both by generation, and sorted.
  std::vector<uint64_t> wanted;
  std::vector<uint64_t> granted;
};

// How far a shard is with one trainer's pushes: what makes a retry safe. The fields are those of
// v1::TrainerProgress. Not thread-safe.
struct Trainer {
  enum class Position : uint8_t {
    kRepeat,  // It has been applied.
    kBegun,   // It belongs to the push that is open.
    kNew,     // It belongs to a later push.
  };

  static Trainer FromProto(const v1::TrainerProgress& progress);
  void ToProto(v1::TrainerProgress& progress) const;

  Position Locate(const v1::PushRequest& request) const;
  // FAILED_PRECONDITION if taking the request would leave a gap.
  absl::Status CheckOrder(const v1::PushRequest& request) const;

  void Begin(uint64_t sequence, OpenPush opened);
  void FinishPart(bool last, uint64_t more_rows_skipped);
  // Notes that a gradient of the latest push was discarded.
  void Discard(uint64_t generation);
  bool WasDiscarded(uint64_t generation) const;
  // Fills in what is known of the latest push.
  void Report(v1::Values& reply) const;
  // Such as: trainer 'host:1' (rank 2).
  std::string Label(uint64_t id) const;
  // What the shard counts for remembering its latest push.
  uint64_t ProgressBytes() const {
    return kStepOverheadBytes * std::max(push ? push->steps.size() : 0, teams.size());
  }

  bool is_open() const { return whole < begun; }

  std::string name;
  uint64_t begun = 0;
  uint64_t whole = 0;
  uint32_t parts_done = 0;
  uint64_t rows_skipped = 0;
  std::optional<OpenPush> push;
  bool overdue = false;
  bool outdated = false;
  std::optional<uint32_t> rank;
  std::vector<uint64_t> teams;
  std::vector<v1::Outcome> outcomes;

  bool settled = false;
  bool cut_short = false;
  bool missed = false;
  v1::RoundReport round;

  // These are local to the process: no event carries them, and no file has them.
  absl::Time heard = Now();
  // When its latest push began, and what the parts of that have buffered for rounds.
  absl::Time began = absl::InfinitePast();
  uint64_t buffered_bytes = 0;
  v1::HeartbeatRequest::Wish wish = v1::HeartbeatRequest::STAY;
  uint64_t staleness = 0;
  // As in HeartbeatRequest.
  uint64_t finished = 0;
  EditClaim edits;
};

// By id, and sorted, because messages and files list them.
using Trainers = std::map<uint64_t, Trainer>;

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_TRAINER_H_
