#ifndef PARAMD_SERVER_STORE_TRAINER_MEMORY_H_
#define PARAMD_SERVER_STORE_TRAINER_MEMORY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/store/memory.h"

namespace paramd {

// The memory that one job's trainers take on a shard: the gradients of open rounds, and what the
// shard remembers of each trainer's last push.
//
// A push goes to every shard, and one shard cannot refuse it once another has taken it. So room is
// set aside beforehand, and the job's budget is charged the larger of what is set aside and what is
// in use. Thread-safe.
class TrainerMemory {
 public:
  explicit TrainerMemory(MemoryBudget& budget) : budget_(budget) {}

  // Sets `bytes` aside for `trainer`, which shares the room of its `rank`, and as much for each of
  // so many `trainers`. It never lowers what the trainer has, except that 0 gives it all back.
  absl::Status Reserve(uint64_t trainer, std::optional<uint32_t> rank, uint64_t bytes,
                       uint32_t trainers);
  // Gives back the room of those for whom `ends` holds, given when they last asked for it.
  void ReleaseIf(absl::FunctionRef<bool(uint64_t trainer, absl::Time asked)> ends);

  // Takes from what is set aside, and beyond that from the budget.
  [[nodiscard]] bool TryTake(uint64_t bytes, MemoryBudget::Reach reach);
  void Return(uint64_t bytes);

 private:
  struct Room {
    uint64_t trainer = 0;
    uint64_t bytes = 0;
    uint32_t trainers = 0;
    absl::Time asked;
  };

  uint64_t Reserved() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  // Brings the charge in line with these amounts, and keeps them, unless the budget lacks room.
  bool Charge(uint64_t used, uint64_t reserved, MemoryBudget::Reach reach)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  MemoryBudget& budget_;
  Mutex mu_;
  // By rank, or else by trainer. The first of the pair tells which.
  std::map<std::pair<bool, uint64_t>, Room> rooms_ ABSL_GUARDED_BY(mu_);
  uint64_t used_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t reserved_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_TRAINER_MEMORY_H_
