#ifndef PARAMD_TESTS_SIMULATION_WORKLOAD_H_
#define PARAMD_TESTS_SIMULATION_WORKLOAD_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "proto/optimizer.pb.h"
#include "tests/simulation/scheduler.h"

namespace paramd::sim {

// Each trainer has a column of its own in the shared tensors, so that is how many a run can have.
inline constexpr size_t kColumns = 8;

// What the trainers and the operator of one run have in common.
struct Workload {
  struct Restore {
    int snapshot = 0;
    // Nothing while it is under way, and then whether it was acknowledged.
    std::optional<bool> succeeded;
  };

  bool is_restoring() const { return !restores.empty() && !restores.back().succeeded; }

  // That of the tensors which all trainers push to.
  v1::Mode mode;
  absl::Duration timeout;
  // The longest pause between two calls of a trainer.
  absl::Duration think_time;
  // One tensor is of several blocks, so that a push takes several messages on a shard.
  bool large = false;

  std::vector<Restore> restores;
  // The calls that were acknowledged and checked.
  uint64_t calls = 0;
};

// Fails the run unless the status is OK.
inline void Require(Scheduler& scheduler, std::string_view what, const absl::Status& status) {
  if (!status.ok()) scheduler.Fail(absl::StrCat(what, ": ", status.ToString()));
}

template <typename T>
T Require(Scheduler& scheduler, std::string_view what, absl::StatusOr<T> result) {
  Require(scheduler, what, result.status());
  return *std::move(result);
}

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_WORKLOAD_H_
