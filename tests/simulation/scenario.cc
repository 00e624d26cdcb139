#include "tests/simulation/scenario.h"

#include <cstdlib>
#include <numeric>

#include "client/optimizers.h"
#include "gtest/gtest.h"
#include "tests/simulation/log.h"

namespace paramd::sim {
namespace {

std::vector<uint64_t> FirstIds() {
  std::vector<uint64_t> ids(100);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

void Scenario::Run(const ClusterPlan& plan, absl::FunctionRef<void(Scenario&)> body, int seeds) {
  const char* level = std::getenv("PARAMD_SIMULATION_LOG");  // NOLINT(concurrency-mt-unsafe)
  for (int seed = 1; seed <= seeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Scheduler scheduler(seed, /*preemption=*/0.1);
    LogTo(scheduler, level == nullptr ? "off" : level);
    // Threads still use the scenario when the body returns, so it stays.
    ASSERT_EQ(scheduler.Run([&] { body(*new Scenario(scheduler, plan)); }), absl::OkStatus());
  }
}

Scenario::Scenario(Scheduler& scheduler, const ClusterPlan& plan)
    : scheduler(scheduler),
      cluster(scheduler, plan),
      ids(FirstIds()),
      client(Must(cluster.Connect())) {
  Must(client.Create(EmbeddingTable("t", 1, SGD({.lr = 1}), Constant(0))));
  AwaitWhole();
}

void Scenario::Await(absl::FunctionRef<bool()> holds, std::source_location at) {
  for (const absl::Time limit = Now() + absl::Minutes(5); !holds(); Sleep(absl::Milliseconds(20))) {
    if (Now() > limit) scheduler.Fail(absl::StrCat("line ", at.line(), " has waited in vain"));
  }
}

absl::Status Scenario::Count() { return client.Push("t", ids, std::vector<float>(ids.size(), 1)); }

int Scenario::Counted() {
  std::vector<float> rows(ids.size());
  Must(client.Pull("t", ids, rows));
  const auto [least, most] = std::ranges::minmax(rows);
  if (least != most) scheduler.Fail(absl::StrCat("the rows are from ", least, " to ", most));
  return static_cast<int>(-least);
}

std::vector<v1::Problem::Kind> Scenario::Problems() {
  std::vector<v1::Problem::Kind> kinds;
  for (const v1::ShardStatus& shard : Must(cluster.GetStatus())) {
    for (const v1::Problem& problem : shard.problems()) kinds.push_back(problem.kind());
  }
  return kinds;
}

}  // namespace paramd::sim
