#ifndef PARAMD_SERVER_JOB_GATE_H_
#define PARAMD_SERVER_JOB_GATE_H_

#include <cstdint>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"

namespace paramd {

// What every call of a job passes, and what a cut closes so that it sees a state at rest.
//
//   kOpen --Hold--> kHolding --Close--> kClosed --Open--> kOpen        any --Stop--> kStopped
//                      `--Open, or expiry--> kOpen
//
// While it is holding, only the further parts of pushes that have begun come in. While it is
// closed, nothing does, not even a pull. The job's mutex guards it, and its waits let go of that.
class Gate {
 public:
  enum class State : uint8_t { kOpen, kHolding, kClosed, kStopped };

  explicit Gate(Mutex& mu) : mu_(mu) {}

  bool is(State state) const { return state_ == state; }

  // Waits until `admits()`, and opens the gate meanwhile if a hold expires. UNAVAILABLE at the
  // deadline, or once the gate is stopped.
  absl::Status Await(absl::FunctionRef<bool()> admits, absl::Time deadline);
  // While the gate is closed, tensors may be half way through a restore.
  absl::Status AwaitReadable(absl::Time deadline);

  // Work that changes the job without its mutex is inside the gate from Enter to Leave. A trainer
  // has one message inside at most, and 0 stands for no trainer.
  void Enter(uint64_t trainer = 0);
  void Leave(uint64_t trainer = 0);
  bool is_inside(uint64_t trainer) const { return trainers_.contains(trainer); }
  bool is_empty() const { return inside_ == 0; }
  // Around the time in which a message inside may yet begin a push.
  void AddBeginner() { ++beginners_; }
  void RemoveBeginner() { --beginners_; }

  // Returns once no further push can begin. The hold ends at `expiry`, in case the leader has died.
  void Hold(absl::Time expiry);
  // Has the hold last until Open. False if it has expired already.
  bool KeepHolding();
  // These two return once nothing is inside.
  void Close();
  void Stop();
  void Open();

 private:
  Mutex& mu_;
  State state_ = State::kOpen;
  absl::Time expiry_ = absl::InfiniteFuture();
  int inside_ = 0;
  int beginners_ = 0;
  absl::flat_hash_set<uint64_t> trainers_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_GATE_H_
