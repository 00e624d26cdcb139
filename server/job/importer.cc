#include "server/job/importer.h"

#include "proto/status_macros.h"

namespace paramd {

absl::StatusOr<Entry> MakeEmptyEntry(const v1::Definition& definition, const OwnedSlots& slots,
                                     MemoryBudget& budget) {
  ASSIGN_OR_RETURN(Spec spec, Spec::Create(definition));
  ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                   Tensor::Create(std::move(spec), slots, budget, Tensor::Start::kLoaded));
  return Entry(std::move(tensor));
}

void ImportCounters(const v1::TensorState& state, Entry& entry) {
  const v1::TensorInfo& info = state.info();
  entry.step = std::max(entry.step, info.step());
  entry.samples = std::max(entry.samples, info.samples());
  // A tensor that has been restored or altered since must not repeat a version. Its generation is a
  // time in microseconds, and so above them all.
  entry.version = info.generation() == entry.generation ? info.version() : entry.generation;
  entry.unsettled = state.unsettled();
  if (state.blurred()) entry.blurred = entry.version;
  entry.records.insert(state.records().begin(), state.records().end());
  if (info.lost()) entry.tensor->SetLost(true);
  if (entry.team != nullptr) entry.team->Merge(state.team());
}

absl::Status ImportGradients(const Entry& entry, uint32_t block, Bytes page, bool unless_whole,
                             Mutex& mu) {
  if (entry.team == nullptr) return absl::DataLossError("a buffered gradient is of no round");
  std::vector<BufferedGradient::Ptr> gradients;
  RETURN_IF_ERROR(BufferedGradient::Unpack(*entry.tensor, entry.tensor->owned_slots().held(), block,
                                           page, gradients));
  const MutexLock lock(mu);
  for (BufferedGradient::Ptr& gradient : gradients) {
    if (!unless_whole || entry.team->Unfinished(gradient->push()) != nullptr)
      entry.team->Attach(std::move(gradient));
  }
  return absl::OkStatus();
}

}  // namespace paramd
