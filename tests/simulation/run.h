#ifndef PARAMD_TESTS_SIMULATION_RUN_H_
#define PARAMD_TESTS_SIMULATION_RUN_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace paramd::sim {

struct Totals {
  Totals& operator+=(const Totals& other);

  uint64_t faults = 0;
  // The reads that were checked against the model.
  uint64_t checks = 0;
  uint64_t takeovers = 0;
  uint64_t resizes = 0;
  uint64_t restores = 0;
  uint64_t messages = 0;
  uint64_t bytes = 0;
  double simulated_seconds = 0;
  // Of several runs it is a sum, so their order makes no difference.
  uint64_t trace = 0;
};

// Runs the cluster, the workload and the faults that a seed stands for. An error says which
// promise was broken. `log_level` is as in LogTo. What the run has allocated is not freed.
absl::Status RunSeed(uint64_t seed, const std::string& log_level, Totals& totals);

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_RUN_H_
