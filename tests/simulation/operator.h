#ifndef PARAMD_TESTS_SIMULATION_OPERATOR_H_
#define PARAMD_TESTS_SIMULATION_OPERATOR_H_

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/admin.h"
#include "proto/base/notification.h"
#include "server/job/trainer.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/trainer.h"
#include "tests/simulation/workload.h"

namespace paramd::sim {

// A process that saves, restores and resizes while the trainers work, and runs a second job.
class Operator {
 public:
  // Starts the process, which waits for Prompt.
  Operator(Cluster& cluster, Workload& workload, std::deque<Trainer>& trainers);

  // Has it start on something, unless it is busy.
  void Prompt() { wakeup_.Wake(); }
  // Has it finish what it is doing. The process then ends.
  void Finish();
  Process& process() const { return process_; }

  // The snapshots that were acknowledged, and not removed.
  std::vector<std::string> snapshots() const;

 private:
  void Run();
  void Save(Admin& admin);
  void Restore(Admin& admin);
  void Remove(Admin& admin);
  void Resize(Admin& admin);
  // Makes a job, checks a push to it, and removes it again.
  void RunSideJob();
  // Fails the run for an error that no fault explains.
  bool Succeeded(std::string_view what, const absl::Status& status);

  Cluster& cluster_;
  Scheduler& scheduler_;
  Workload& workload_;
  std::deque<Trainer>& trainers_;
  Process& process_;
  Wakeup wakeup_;
  bool finishing_ = false;
  // Each snapshot and each side job gets the next number.
  int count_ = 0;
  std::vector<int> saved_;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_OPERATOR_H_
