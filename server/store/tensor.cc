#include "server/store/tensor.h"

#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "server/store/dense.h"
#include "server/store/table.h"

namespace paramd {

absl::StatusOr<std::shared_ptr<Tensor>> Tensor::Create(Spec spec, const Territory& slots,
                                                       MemoryBudget& budget, Start start) {
  if (!spec.layout.is_table()) return Dense::Create(std::move(spec), slots, budget, start);
  return std::make_shared<Table>(std::move(spec), slots, budget, start);
}

uint64_t Tensor::BytesNeeded(const Spec& spec, const SlotSet& slots, uint64_t rows) {
  return spec.layout.is_table() ? Table::BytesNeeded(spec, rows) : Dense::BytesNeeded(spec, slots);
}

absl::Status Tensor::WrongShard(std::string_view what, uint32_t slot) const {
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s of %s is in slot %d, which this shard does not hold", what, Quoted(spec_.name()), slot));
}

}  // namespace paramd
