#ifndef PARAMD_TESTS_SIMULATION_SCENARIO_H_
#define PARAMD_TESTS_SIMULATION_SCENARIO_H_

#include <cstdint>
#include <source_location>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/admin.h"
#include "client/client.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/workload.h"

namespace paramd::sim {

// What the body of a test has: a whole cluster with a client, in virtual time.
//
// Its tensor is a table "t" in which each Count takes 1 from rows 0 to 99.
class Scenario {
 public:
  // Runs `body` under each of so many seeds, which decide the timing.
  static void Run(const ClusterPlan& plan, absl::FunctionRef<void(Scenario&)> body, int seeds = 3);

  Scenario(Scheduler& scheduler, const ClusterPlan& plan);

  // These end the run if they fail.
  template <typename Result>
  auto Must(Result&& result, std::source_location at = std::source_location::current()) {
    return Require(scheduler, absl::StrCat("line ", at.line()), std::forward<Result>(result));
  }
  void Await(absl::FunctionRef<bool()> holds,
             std::source_location at = std::source_location::current());
  void AwaitWhole() {
    Await([&] { return cluster.IsWhole(); });
  }

  absl::Status Count();
  // Minus the rows, which must be equal.
  int Counted();
  // The problems of all processes.
  std::vector<v1::Problem::Kind> Problems();

  Scheduler& scheduler;
  Cluster cluster;
  const std::vector<uint64_t> ids;
  Client client;
  Admin admin{client};
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_SCENARIO_H_
