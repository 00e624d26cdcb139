#include "server/store/dense.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

std::vector<uint32_t> BlocksIn(const Layout& layout, SlotRange slots) {
  std::vector<uint32_t> blocks;
  for (uint32_t block = 0; block < layout.blocks(); ++block) {
    if (slots.Contains(BlockSlot(layout.name_hash, block))) blocks.push_back(block);
  }
  return blocks;
}

size_t PageBytes(const Spec& spec, uint32_t block) {
  return spec.BlockBytes(block, /*with_state=*/true);
}

}  // namespace

uint64_t Dense::BytesNeeded(const Spec& spec, SlotRange slots) {
  uint64_t bytes = 0;
  for (const uint32_t block : BlocksIn(spec.layout, slots)) {
    bytes += RoundUp(PageBytes(spec, block), kCacheLine);
  }
  return bytes;
}

absl::StatusOr<std::shared_ptr<Tensor>> Dense::Create(Spec spec, SlotRange slots,
                                                      MemoryBudget& budget, Start start) {
  const std::shared_ptr<Dense> dense(new Dense(std::move(spec), slots, budget));
  const Spec& kept = dense->spec_;
  const uint64_t bytes = BytesNeeded(kept, slots);
  if (bytes == 0) return dense;
  dense->arena_.set_may_overdraw(start != Start::kFresh);
  std::byte* memory = dense->arena_.Allocate(bytes);
  if (memory == nullptr) return budget.Refusal(Quoted(kept.name()), bytes);

  dense->blocks_ = BlocksIn(kept.layout, slots);
  dense->lost_blocks_ = dense->blocks_.size();
  for (const uint32_t block : dense->blocks_) {
    Pages& unit = dense->units_.emplace_back(PageBytes(kept, block), block);
    const absl::MutexLock lock(unit.mu);
    unit.Append(memory);
    memory += RoundUp(PageBytes(kept, block), kCacheLine);
    if (start != Start::kFresh || kept.needs_values()) continue;
    const MutableBytes weights(dense->Revive(unit), kept.layout.BlockBytes(block));
    kept.initializer.FillBlock(block * kept.layout.block_elements, weights);
    kept.optimizer.ResetState(weights.end(), kept.layout.BlockElements(block));
  }
  return dense;
}

size_t Dense::UnitOf(uint32_t block) const {
  return std::ranges::lower_bound(blocks_, block) - blocks_.begin();
}

std::byte* Dense::Revive(Pages& unit) {
  if (unit.used() == 0) {
    unit.Extend(PageBytes(spec_, unit.block()));
    --lost_blocks_;
  }
  return unit.Writable(0);
}

absl::StatusOr<size_t> Dense::Measure(Selection selection) const {
  const Layout& layout = spec_.layout;
  if (!selection.ids.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec_.name()), " is a dense parameter, and takes no ids"));
  }
  if (selection.block >= layout.blocks()) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has %d blocks, and so no block %d",
                                                      Quoted(spec_.name()), layout.blocks(),
                                                      selection.block));
  }
  const uint32_t slot = BlockSlot(layout.name_hash, selection.block);
  if (!slots_.Contains(slot)) return WrongShard(absl::StrCat("block ", selection.block), slot);
  return spec_.BlockBytes(selection.block, selection.with_state);
}

size_t Dense::segment_unit() const {
  // Whole cache lines keep the kernel's loads and stores of the page aligned.
  const size_t granule = spec_.optimizer.granule();
  return granule == 1 ? kCacheLine : granule * spec_.layout.element_bytes;
}

uint64_t Dense::Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                      std::byte* copy) {
  const Optimizer& optimizer = spec_.optimizer;
  const size_t elements = spec_.layout.BlockElements(selection.block);
  const size_t element_bytes = spec_.layout.element_bytes;
  Pages& unit = units_[UnitOf(selection.block)];
  const absl::MutexLock lock(unit.mu);

  const bool was_lost = unit.used() == 0;
  if (was_lost ? !change.replaces() : change.kind == v1::PushRequest::INITIAL) {
    if (copy != nullptr && !was_lost)
      std::memcpy(copy, unit.Readable(0), spec_.BlockBytes(selection.block, selection.with_state));
    return 0;
  }
  std::byte* weights = Revive(unit);
  std::byte* state = weights + (elements * element_bytes);
  if (was_lost || change.resets_state()) optimizer.ResetState(state, elements);

  size_t done = 0;
  for (const Bytes segment : segments) {
    const Run run{
        .gradient = segment.data(),
        .weights = weights + done,
        .state = change.is_step() ? state + optimizer.ArrayBytes(done / element_bytes) : nullptr,
        .copy = copy == nullptr ? nullptr : copy + done};
    change.Apply({absl::MakeConstSpan(&run, 1), segment.size() / element_bytes,
                  optimizer.ArrayBytes(elements)});
    done += segment.size();
  }
  return 0;
}

absl::Status Dense::Read(Selection selection, std::byte* out) const {
  const Pages& unit = units_[UnitOf(selection.block)];
  const absl::ReaderMutexLock lock(unit.mu);
  if (unit.used() == 0) return spec_.LostError();
  std::memcpy(out, unit.Readable(0), spec_.BlockBytes(selection.block, selection.with_state));
  return absl::OkStatus();
}

absl::Status Dense::Load(const RecordReader& reader, const RecordReader::Record& page,
                         MutableBytes scratch) {
  const uint32_t block = page.header.block;
  if (block >= spec_.layout.blocks() || scratch.size() != PageBytes(spec_, block)) {
    return reader.Damaged(absl::StrCat("a block does not fit ", Quoted(spec_.name())));
  }
  if (!slots_.Contains(BlockSlot(spec_.layout.name_hash, block))) return reader.Read(page, scratch);
  Pages& unit = units_[UnitOf(block)];
  const absl::MutexLock lock(unit.mu);
  return reader.Read(page, {Revive(unit), scratch.size()});
}

}  // namespace paramd
