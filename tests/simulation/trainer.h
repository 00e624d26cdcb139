#ifndef PARAMD_TESTS_SIMULATION_TRAINER_H_
#define PARAMD_TESTS_SIMULATION_TRAINER_H_

#include <array>
#include <cstdint>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/client.h"
#include "server/job/trainer.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/model.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/tensors.h"
#include "tests/simulation/workload.h"

namespace paramd::sim {

// A process that makes random calls through the real client, and checks each against the model.
// It has tensors of its own, and a column in the shared ones.
class Trainer {
 public:
  // Starts the process. No two trainers of a run have the same column.
  Trainer(Cluster& cluster, Workload& workload, size_t column, uint32_t rank);

  Process& process() const { return process_; }
  uint32_t rank() const { return rank_; }
  // How many calls it has checked exactly.
  uint64_t calls() const { return calls_; }

  // Has it read everything once more, and close its client. It does not wait.
  void Finish() { finishing_ = true; }

  // For the operator, around each save. `manifest` is null if the save has failed.
  void BeginSave(int snapshot);
  void EndSave(const v1::Manifest* manifest);

  // Once its process has ended, and no restore is under way: checks what it has left.
  void CheckRemains(Client& reader);

 private:
  struct Group {
    explicit Group(Tensors checked) : tensors(std::move(checked)), history(tensors.Fresh()) {}

    Tensors tensors;
    History history;
  };

  // What a call has come to.
  enum class Outcome : uint8_t { kApplied, kRefused, kOpen };

  void Run();
  // Each makes one call.
  void Train();
  void Edit();
  void Alter();
  void PushWrongly();
  // False if the pull has failed.
  bool Check(Group& group);
  void Observe(Group& group, const Cells& weights);

  // Makes a call that changes something, and finishes it if it times out.
  Outcome Send(absl::FunctionRef<absl::Status()> call);
  // Takes note of what a failure says, and fails the run if it has no right to.
  Outcome Interpret(const absl::Status& status);
  static void Resolve(Group& group, Outcome outcome);
  // Whether its tensors may have gone back in time since it last knew their state.
  bool IsDisturbed() const;
  void NoteLoss(const absl::Status& status);
  void BlurAll();
  void FollowRestores();
  // Finds out what the tensors hold now. False if it is disturbed again meanwhile.
  bool Recover();
  bool EndOpenRound();
  bool Recreate();
  Cells RandomCells(const Tensors::Shape& shape);

  Cluster& cluster_;
  Scheduler& scheduler_;
  Workload& workload_;
  Process& process_;
  const uint32_t rank_;
  Group own_;
  // Rounds step each tensor by itself, so each has a history.
  std::array<Group, 2> shared_;

  // On the process's stack.
  Client* client_ = nullptr;
  uint64_t id_ = 0;
  bool finishing_ = false;
  uint64_t calls_ = 0;
  // How often a call has failed in a way that needs Recover, and that count when it last succeeded.
  uint64_t setbacks_ = 1;
  uint64_t recovered_ = 0;
  // Client::restores(), and how many of the workload's restores the histories have, at that time.
  uint64_t client_restores_ = 0;
  size_t restores_ = 0;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_TRAINER_H_
