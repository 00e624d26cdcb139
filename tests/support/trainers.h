// Several trainers at once, each on a thread of its own.

#ifndef PARAMD_TESTS_SUPPORT_TRAINERS_H_
#define PARAMD_TESTS_SUPPORT_TRAINERS_H_

#include <future>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tests/support/cluster.h"

namespace paramd::testing {

// Runs `train` for each rank, with a client that closes when it returns.
inline void RunTrainers(const Cluster& cluster, uint32_t count,
                        absl::FunctionRef<void(Client& client, uint32_t rank)> train) {
  std::vector<std::future<void>> running;
  running.reserve(count);
  for (uint32_t rank = 0; rank < count; ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      Client client = cluster.Connect({.rank = rank, .trainers = count});
      train(client, rank);
    }));
  }
  for (std::future<void>& trainer : running) trainer.get();
}

// The counting workload in a process of its own.
inline Process StartTrainer(const Cluster& cluster, const std::string& name) {
  return Process({"tests/support/counting_trainer", cluster.address(), name});
}

inline size_t CountMembers(const Cluster& cluster) {
  const v1::ShardStatus leader = cluster.Status()[0];
  return std::ranges::count(leader.trainers(), v1::TrainerStatus::MEMBER,
                            &v1::TrainerStatus::state);
}

// Waits until the leader has a wait that mentions `text`.
inline void AwaitWaitFor(const Cluster& cluster, std::string_view text) {
  Await([&] {
    const v1::ShardStatus leader = cluster.Status()[0];
    return std::ranges::any_of(leader.waits(), [&](const v1::Wait& wait) {
      return absl::StrContains(wait.waiting_for(), text);
    });
  });
}

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_TRAINERS_H_
