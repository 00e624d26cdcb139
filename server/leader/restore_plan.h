#ifndef PARAMD_SERVER_LEADER_RESTORE_PLAN_H_
#define PARAMD_SERVER_LEADER_RESTORE_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/state.pb.h"

namespace paramd {

// What a restore takes from a snapshot.
struct RestorePlan {
  // Returns the ledger after the restore. The shards follow it by loading each tensor whose origin
  // has changed from its newest source.
  absl::StatusOr<v1::Ledger> Apply(v1::Ledger ledger,
                                   absl::FunctionRef<uint64_t()> new_generation) const;

  uint64_t id = 0;
  v1::Manifest manifest;
  std::vector<v1::TensorState> saved;
  std::string prefix;
  std::optional<uint32_t> shard;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_RESTORE_PLAN_H_
