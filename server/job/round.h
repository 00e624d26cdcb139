// The gradients of a synchronous step, and how they become one.

#ifndef PARAMD_SERVER_JOB_ROUND_H_
#define PARAMD_SERVER_JOB_ROUND_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "proto/base/cords.h"
#include "proto/limits.h"
#include "proto/state.pb.h"
#include "server/log/change_log.h"
#include "server/store/tensor.h"
#include "server/store/trainer_memory.h"

namespace paramd {

// Names a push.
struct PushId {
  uint64_t trainer = 0;
  uint64_t sequence = 0;
  bool operator==(const PushId&) const = default;
};

// A copy of one block of a gradient, or of some of its rows, which counts toward the memory limit.
// It never changes, so a save can share it.
class BufferedGradient {
 public:
  using Ptr = std::shared_ptr<const BufferedGradient>;

  // Copies a checked piece into `gradients`. RESOURCE_EXHAUSTED if some of it does not fit.
  static absl::Status Pack(const Tensor& tensor, PushId push, Selection selection,
                           absl::Span<const Bytes> segments, MemoryBudget::Reach reach,
                           std::vector<Ptr>& gradients);
  // Keeps what of a stored page belongs in `slots`. DATA_LOSS if it cannot be of this tensor.
  static absl::Status Unpack(const Tensor& tensor, const SlotSet& slots, uint32_t block, Bytes page,
                             std::vector<Ptr>& gradients);

  // What a buffered gradient with a page of this size takes.
  static size_t Charge(size_t page_bytes) {
    return page_bytes - sizeof(PushId) + kPieceOverheadBytes;
  }

  // Its Charge has been taken from `memory`.
  BufferedGradient(TrainerMemory& memory, uint32_t block, size_t rows, size_t bytes)
      : memory_(memory), block_(block), rows_(rows), page_(bytes) {}
  BufferedGradient(const BufferedGradient&) = delete;
  BufferedGradient& operator=(const BufferedGradient&) = delete;
  ~BufferedGradient() { memory_.Return(Charge(page_.size())); }

  uint32_t block() const { return block_; }
  // As it is stored: the PushId, the ids, then the values.
  Bytes page() const { return {page_.data(), page_.size()}; }
  PushId push() const { return ReadUnaligned<PushId>(page_.data()); }
  absl::Span<const uint64_t> ids() const {
    return {reinterpret_cast<const uint64_t*>(page_.data() + sizeof(PushId)), rows_};
  }
  Bytes values() const { return page().subspan(sizeof(PushId) + (rows_ * sizeof(uint64_t))); }

 private:
  TrainerMemory& memory_;
  const uint32_t block_;
  const size_t rows_;
  const Buffer page_;
};

// One trainer's gradient for a round.
struct Contribution {
  PushId push() const { return {terms.trainer(), terms.sequence()}; }

  v1::TeamState::Contribution terms;
  std::vector<BufferedGradient::Ptr> gradients;
};

// A round that has all its contributions.
struct Round {
  struct Result {
    // New rows that did not fit in memory.
    uint64_t rows_skipped = 0;
    // Of this shard's share of the combined gradient, if the contributions are probes.
    double squared_norm = 0;
  };

  // Takes the step, or only measures it, once every contribution is whole.
  Result Apply(uint64_t generation, Tensor& tensor, ChangeLog& log) const;
  // Sets the momentum in `params`. As with the rate, that of the lowest rank counts.
  void TakeMomentum();
  bool is_probe() const { return !contributions.empty() && contributions[0].terms.probe(); }

  StepParams params;
  // In the order in which they are summed.
  std::vector<Contribution> contributions;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_ROUND_H_
