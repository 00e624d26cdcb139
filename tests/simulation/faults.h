#ifndef PARAMD_TESTS_SIMULATION_FAULTS_H_
#define PARAMD_TESTS_SIMULATION_FAULTS_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "server/job/trainer.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/trainer.h"

namespace paramd::sim {

// Breaks things, a few at once, and mends each after a while.
class Faults {
 public:
  // Unless it `may_lose`, it kills no process that has the only copy of a shard. `replace` starts
  // a trainer with the rank of one that has died.
  Faults(Cluster& cluster, std::deque<Trainer>& trainers, bool may_lose,
         std::function<void(uint32_t rank)> replace);

  // Starts one fault, which runs its course in the background.
  void Inject();
  // Waits until all are over, and every daemon has been started again.
  void AwaitEnd();

  uint64_t count() const { return count_; }

 private:
  // Each causes a fault, waits, and mends it. False if there is no target for it just now.
  using Kind = bool (Faults::*)();
  bool KillDaemon();
  bool StopDaemon();
  bool PauseDaemon();
  bool BreakDisk();
  bool Partition();
  bool Storm();
  bool BreakEtcd();
  bool StepClock();
  bool KillTrainer();
  bool PauseTrainer();

  // Says in the log that a fault begins, and counts it.
  void Announce(std::string_view fault);
  absl::Duration RandomDuration();
  // Mostly one that holds a shard. Null if it is down.
  Machine* PickMachine();
  // Cuts the power of a machine whose daemon has ended, or not, and starts it again after a while.
  void Restart(Machine& machine);
  void Pause(Process& process);

  Cluster& cluster_;
  Scheduler& scheduler_;
  std::deque<Trainer>& trainers_;
  const bool may_lose_;
  const std::function<void(uint32_t)> replace_;
  // Each run has only some kinds, so that those meet each other more often.
  std::vector<Kind> kinds_;
  uint64_t count_ = 0;
  int active_ = 0;
  // The machines that a fault will start again.
  std::set<std::string> restarting_;
  // For each machine, when its data directory last had a fault.
  std::map<std::string, absl::Time> disk_troubled_;
  // And when its daemon was last paused.
  std::map<std::string, absl::Time> disk_unwatched_;
  // Those that have yet to be replaced.
  size_t dead_trainers_ = 0;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_FAULTS_H_
