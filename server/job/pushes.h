#ifndef PARAMD_SERVER_JOB_PUSHES_H_
#define PARAMD_SERVER_JOB_PUSHES_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/job/job_core.h"
#include "server/job/liveness.h"
#include "server/job/push_message.h"
#include "server/job/reply.h"
#include "server/job/rounds.h"
#include "server/job/trainer.h"

namespace paramd {

// Takes a job's pushes, and applies each message of a numbered one exactly once. Thread-safe.
class Pushes {
 public:
  Pushes(JobCore& core, Rounds& rounds, Liveness& liveness)
      : core_(core), rounds_(rounds), liveness_(liveness) {}

  // A push that has to wait, for a cut or for other trainers, gives UNAVAILABLE at the deadline.
  absl::Status Push(const v1::PushRequest& request, const Route& route, absl::Time deadline,
                    v1::Values& reply);

  absl::Status Reserve(const v1::ReserveRequest& request);
  // Gives back the room of trainers that are in no round, and have not pushed for a while.
  void ReleaseIdleRoom();

 private:
  // One message on its way through the steps below.
  struct Passage;

  absl::Status Take(Passage& passage);
  absl::Status Enter(Passage& passage);
  absl::Status CheckRemembered(const v1::PushRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mu);
  absl::Status Begin(Passage& passage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mu);
  OpenPush Open(const PushMessage& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mu);
  void Finish(Passage& passage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.mu);

  JobCore& core_;
  Rounds& rounds_;
  Liveness& liveness_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_PUSHES_H_
