#ifndef PARAMD_SERVER_JOB_ROUNDS_H_
#define PARAMD_SERVER_JOB_ROUNDS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/job/job_core.h"
#include "server/job/team.h"
#include "server/job/trainer.h"

namespace paramd {

// Steps a job's synchronous rounds, and has trainers wait for their teams. Team has the rules.
class Rounds {
 public:
  explicit Rounds(JobCore& core) : core_(core) {}

  // Applies the sealed rounds of these tensors that are whole. The caller has a transaction and the
  // mutex. It lets go of the mutex during the arithmetic, but stays inside the gate, so no cut can
  // remove a trainer or a tensor meanwhile.
  void StepReady(std::vector<uint64_t> generations);
  // The same for all tensors. It takes its own locks.
  void StepAll();

  // The rest need the mutex.

  // Whether a round has yet to let go of the trainer's last whole push.
  bool Holds(uint64_t trainer);
  // Waits until no team holds the trainer back. `before_wait` is called if it has to wait.
  absl::Status AwaitTeams(uint64_t trainer, const WaitLimit& limit,
                          absl::FunctionRef<void()> before_wait, v1::Values& reply);

 private:
  JobCore& core_;
};

// Whom a team is waiting for, in words that follow "waits for".
std::string DescribeWait(const Team& team, const Trainers& trainers);

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_ROUNDS_H_
