#include "optimizer/local_tensor.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "proto/base/messages.h"

namespace paramd {

absl::StatusOr<LocalTensor> LocalTensor::Create(Spec spec, std::byte* weights) {
  LocalTensor tensor(std::move(spec));
  const Spec& kept = tensor.spec_;
  const size_t state_bytes = kept.optimizer.StateBytes(kept.layout.elements);
  tensor.weights_ = weights;
  tensor.state_ = MemoryBlock(state_bytes);
  if (tensor.state_.bytes().size() < state_bytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat("there is no memory for ", HumanBytes(state_bytes), " of optimizer state"));
  }
  kept.optimizer.ResetState(tensor.state().data(), kept.layout.elements);
  if (kept.definition.has_init()) kept.initializer.FillBlock(0, tensor.weights());
  return tensor;
}

size_t LocalTensor::FindOrAdd(uint64_t id) {
  const auto [entry, added] = offsets_.try_emplace(id, rows_.size());
  if (added) {
    rows_.resize(rows_.size() + spec_.StoredBytes(spec_.layout.dim));
    const MutableBytes weights(&rows_[entry->second], spec_.layout.row_bytes());
    spec_.initializer.FillRow(id, weights);
    spec_.optimizer.ResetState(weights.end(), spec_.layout.dim);
  }
  return entry->second;
}

void LocalTensor::Step(absl::Span<const uint64_t> ids, const std::byte* gradient, Norms norms,
                       uint64_t samples) {
  samples = std::max<uint64_t>(samples, 1);
  const Layout& layout = spec_.layout;
  const paramd::Step step =
      spec_.optimizer.Prepare({.step = ++step_,
                               .samples_before = std::exchange(samples_, samples_ + samples),
                               .samples = samples,
                               .norms = norms});
  if (!layout.is_table()) {
    const Run run{gradient, weights_, state().data()};
    step.Apply({absl::MakeConstSpan(&run, 1), layout.elements,
                spec_.optimizer.ArrayBytes(layout.elements)});
    return;
  }
  // Adding a row can move the others, so addresses are taken afterwards.
  std::vector<size_t> offsets(ids.size());
  std::ranges::transform(ids, offsets.begin(), [&](uint64_t id) { return FindOrAdd(id); });
  std::vector<Run> runs(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    std::byte* row = &rows_[offsets[i]];
    runs[i] = {gradient + (i * layout.row_bytes()), row, row + layout.row_bytes()};
  }
  step.Apply({runs, layout.dim, spec_.optimizer.ArrayBytes(layout.dim)});
}

void LocalTensor::ReadRows(absl::Span<const uint64_t> ids, std::byte* out) const {
  const size_t row_bytes = spec_.layout.row_bytes();
  for (const uint64_t id : ids) {
    if (const auto found = offsets_.find(id); found != offsets_.end()) {
      std::memcpy(out, &rows_[found->second], row_bytes);
    } else {
      spec_.initializer.FillRow(id, {out, row_bytes});
    }
    out += row_bytes;
  }
}

}  // namespace paramd
