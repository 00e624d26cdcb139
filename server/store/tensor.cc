#include "server/store/tensor.h"

#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "server/store/dense.h"
#include "server/store/table.h"

namespace paramd {

absl::StatusOr<std::shared_ptr<Tensor>> Tensor::Create(Spec spec, const OwnedSlots& slots,
                                                       MemoryBudget& budget, Start start) {
  const uint64_t bytes = BookkeepingBytes(spec);
  // A tensor that is stored, or that other shards have, must not keep the shard from serving.
  if (!budget.TryTake(
          bytes, start == Start::kFresh ? MemoryBudget::Reach::kLimit : MemoryBudget::Reach::kAny))
    return budget.Refusal(Quoted(spec.name()), bytes);
  absl::StatusOr<std::shared_ptr<Tensor>> tensor;
  if (spec.layout.is_table()) {
    tensor = std::make_shared<Table>(std::move(spec), slots, budget, start);
  } else {
    tensor = Dense::Create(std::move(spec), slots, budget, start);
  }
  if (tensor.ok()) {
    (*tensor)->bookkeeping_bytes_ = bytes;
  } else {
    budget.Return(bytes);
  }
  return tensor;
}

void Tensor::Redefine(Spec next) {
  const uint64_t bytes = sizeof next + next.definition.SpaceUsedLong();
  if (!specs_.empty() && budget_.TryTake(bytes, MemoryBudget::Reach::kAny))
    bookkeeping_bytes_ += bytes;
  spec_ = specs_.emplace_back(std::make_unique<const Spec>(std::move(next))).get();
}

uint64_t Tensor::BookkeepingBytes(const Spec& spec) {
  // Measured, on the leader of a catalog of 50,000.
  constexpr uint64_t kFixedBytes = uint64_t{16} << 10;
  constexpr uint64_t kDefinitionCopies = 16;
  constexpr uint64_t kUnitBytes = 256;
  const uint64_t units = spec.layout.is_table() ? Table::Units(spec) : spec.layout.blocks();
  return kFixedBytes + (kDefinitionCopies * spec.definition.ByteSizeLong()) + (units * kUnitBytes);
}

uint64_t Tensor::BytesNeeded(const Spec& spec, const SlotSet& slots, uint64_t rows) {
  return spec.layout.is_table() ? Table::BytesNeeded(spec, rows) : Dense::BytesNeeded(spec, slots);
}

absl::Status Tensor::WrongShard(std::string_view what, uint32_t slot) const {
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s of %s is in slot %d, which this shard does not hold", what, Quoted(spec().name()), slot));
}

}  // namespace paramd
