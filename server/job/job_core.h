#ifndef PARAMD_SERVER_JOB_JOB_CORE_H_
#define PARAMD_SERVER_JOB_JOB_CORE_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/environment.h"
#include "proto/base/mutex.h"
#include "server/job/gate.h"
#include "server/job/job_state.h"
#include "server/job/traffic.h"
#include "server/log/change_log.h"
#include "server/runtime/options.h"
#include "server/store/memory.h"
#include "server/store/owned_slots.h"
#include "server/store/trainer_memory.h"

namespace paramd {

// What all jobs of a shard have in common.
struct JobSettings {
  MemoryBudget* budget = nullptr;
  const OwnedSlots* owned_slots = &OwnedSlots::Whole();
  bool leads = true;
  size_t remembered_trainers = 4096;
  CutLimits limits;
  // Is called, under the job's mutex, when the leader may have to change a team or make a cut.
  std::function<void()> on_team_news = [] {};
};

// What the parts of one job share. Take a transaction of the log before the mutex.
struct JobCore {
  JobCore(std::string job, const JobSettings& settings)
      : name(std::move(job)), settings(settings), memory(settings.budget->Of(name).trainers()) {}

  // DATA_LOSS if the job has lost pushes since the caller last heard.
  absl::Status CheckLoss(const v1::Caller& caller) const ABSL_SHARED_LOCKS_REQUIRED(mu) {
    if (!caller.has_loss_seen() || caller.loss_seen() >= loss.number()) return absl::OkStatus();
    return LossError(loss.description());
  }

  // That of the placement by which the caller has divided its request.
  uint64_t EpochOf(const v1::Caller& caller) const {
    return caller.has_epoch() ? caller.epoch() : settings.owned_slots->epoch();
  }
  absl::Status CheckEpoch(uint64_t epoch) const {
    if (epoch == settings.owned_slots->epoch()) return absl::OkStatus();
    return absl::UnavailableError("the cluster has been resized; ask for its map again");
  }

  const std::string name;
  const JobSettings& settings;
  TrainerMemory& memory;
  Traffic traffic;
  ChangeLog log{name};

  Mutex mu;
  Gate gate ABSL_GUARDED_BY(mu){mu};
  JobState state ABSL_GUARDED_BY(mu){log, memory, *settings.owned_slots, traffic,
                                     settings.on_team_news};
  v1::Loss loss ABSL_GUARDED_BY(mu);
};

// How long a call waits for other trainers, or for a version.
class WaitLimit {
 public:
  // `wait_millis` is as in PushRequest.
  WaitLimit(uint32_t wait_millis, absl::Time deadline)
      : answers_(wait_millis > 0),
        until_(answers_ ? std::min(deadline, Now() + absl::Milliseconds(wait_millis)) : deadline) {}

  absl::Time until() const { return until_; }

  // The answer to a caller whose wait is not over.
  absl::Status RunOut(std::string reason, v1::Values& reply) const {
    if (!answers_) return absl::UnavailableError(reason);
    reply.set_waiting(std::move(reason));
    return absl::OkStatus();
  }

 private:
  const bool answers_;
  const absl::Time until_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_JOB_CORE_H_
