#include "server/store/dense.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

size_t PageBytes(const Spec& spec, uint32_t block) {
  return spec.BlockBytes(block, /*with_state=*/true);
}

}  // namespace

uint64_t Dense::BytesNeeded(const Spec& spec, const SlotSet& slots) {
  uint64_t bytes = 0;
  for (uint32_t block = 0; block < spec.layout.blocks(); ++block) {
    if (slots[BlockSlot(spec.layout.name_hash, block)])
      bytes += RoundUp(PageBytes(spec, block), kCacheLine);
  }
  return bytes;
}

absl::StatusOr<std::shared_ptr<Tensor>> Dense::Create(Spec spec, const OwnedSlots& slots,
                                                      MemoryBudget& budget, Start start) {
  const std::shared_ptr<Dense> dense(new Dense(std::move(spec), slots, budget));
  const Spec& kept = dense->spec();
  for (uint32_t block = 0; block < kept.layout.blocks(); ++block)
    dense->units_.emplace_back(PageBytes(kept, block), block);
  dense->set_may_overdraw(start != Start::kFresh);
  RETURN_IF_ERROR(dense->Widen());
  dense->set_may_overdraw(false);
  dense->Recount();
  if (start != Start::kFresh || kept.needs_values()) return dense;
  for (Pages& unit : dense->units_) {
    const MutexLock lock(unit.mu);
    if (unit.count() == 0) continue;
    const MutableBytes weights(dense->Revive(unit), kept.layout.BlockBytes(unit.block()));
    kept.initializer.FillBlock(unit.block() * kept.layout.block_elements, weights);
    kept.optimizer.ResetState(weights.end(), kept.layout.BlockElements(unit.block()));
  }
  return dense;
}

absl::Status Dense::Widen() {
  const auto size = [&](const Pages* unit) {
    return RoundUp(PageBytes(spec(), unit->block()), kCacheLine);
  };
  std::vector<Pages*> added;
  uint64_t bytes = 0;
  for (Pages& unit : units_) {
    if (!slots_.Holds(SlotOf(unit.block()))) continue;
    const ReaderMutexLock lock(unit.mu);
    if (unit.count() == 0) bytes += size(added.emplace_back(&unit));
  }
  if (bytes == 0) return absl::OkStatus();
  std::byte* memory = arena_.Allocate(bytes);
  if (memory == nullptr) return budget_.Refusal(Quoted(spec().name()), bytes);
  for (Pages* unit : added) {
    const MutexLock lock(unit->mu);
    unit->Append(std::exchange(memory, memory + size(unit)));
  }
  return absl::OkStatus();
}

void Dense::Recount() {
  lost_blocks_ = std::ranges::count_if(units_, [&](const Pages& unit) {
    const ReaderMutexLock lock(unit.mu);
    return slots_.Serves(SlotOf(unit.block())) && unit.used() == 0;
  });
}

bool Dense::Purge(Cursor& cursor) {
  if (cursor.units_done == units_.size()) return false;
  Pages& unit = units_[cursor.units_done++];
  const MutexLock lock(unit.mu);
  if (slots_.Holds(SlotOf(unit.block())) || unit.count() == 0) return true;
  unit.Shrink(unit.used());
  arena_.Release(unit.Pop(), PageBytes(spec(), unit.block()));
  return true;
}

std::optional<uint32_t> Dense::CopyNext(Cursor& cursor, const SlotSet& slots,
                                        std::vector<std::byte>& page) const {
  if (cursor.units_done == units_.size()) return std::nullopt;
  const Pages& unit = units_[cursor.units_done++];
  const uint32_t slot = SlotOf(unit.block());
  const ReaderMutexLock lock(unit.mu);
  cursor.bytes += unit.used();
  if (slots[slot] && slots_.Holds(slot) && unit.used() > 0)
    page.assign(unit.Readable(0), unit.Readable(0) + unit.used());
  return unit.block();
}

bool Dense::Fits(uint32_t block, size_t page_bytes) const {
  return block < units_.size() && page_bytes == PageBytes(spec(), block);
}

absl::Status Dense::Insert(uint32_t block, Bytes page) {
  if (!Fits(block, page.size()))
    return absl::DataLossError(absl::StrCat("a block does not fit ", Quoted(spec().name())));
  Pages& unit = units_[block];
  const MutexLock lock(unit.mu);
  if (slots_.Holds(SlotOf(block)) && unit.count() > 0) std::ranges::copy(page, Revive(unit));
  return absl::OkStatus();
}

std::byte* Dense::Revive(Pages& unit) {
  if (unit.used() == 0) {
    unit.Extend(PageBytes(spec(), unit.block()));
    if (slots_.Serves(SlotOf(unit.block()))) --lost_blocks_;
  }
  return unit.Writable(0);
}

absl::Status Dense::HasNoIds() const {
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(spec().name()), " is a dense parameter, and takes no ids"));
}

absl::StatusOr<size_t> Dense::Measure(Selection selection) const {
  const Layout& layout = spec().layout;
  if (!selection.ids.empty() || selection.missing || selection.presence) return HasNoIds();
  if (selection.block >= layout.blocks()) {
    return absl::InvalidArgumentError(absl::StrFormat("%s has %d blocks, and so no block %d",
                                                      Quoted(spec().name()), layout.blocks(),
                                                      selection.block));
  }
  const uint32_t slot = SlotOf(selection.block);
  if (!Takes(selection, slot)) return WrongShard(absl::StrCat("block ", selection.block), slot);
  return spec().BlockBytes(selection.block, selection.with_state);
}

size_t Dense::segment_unit() const {
  // Whole cache lines keep the kernel's loads and stores of the page aligned.
  const size_t granule = spec().optimizer.granule();
  return granule == 1 ? kCacheLine : granule * spec().layout.element_bytes;
}

uint64_t Dense::Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                      std::byte* copy) {
  const Optimizer& optimizer = spec().optimizer;
  const size_t elements = spec().layout.BlockElements(selection.block);
  const size_t element_bytes = spec().layout.element_bytes;
  Pages& unit = units_[selection.block];
  const MutexLock lock(unit.mu);

  const bool was_lost = unit.used() == 0;
  if (was_lost ? !change.replaces() || unit.count() == 0
               : change.kind == v1::PushRequest::INITIAL) {
    if (copy != nullptr && !was_lost)
      std::memcpy(copy, unit.Readable(0), spec().BlockBytes(selection.block, selection.with_state));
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
  const Pages& unit = units_[selection.block];
  const ReaderMutexLock lock(unit.mu);
  if (unit.used() == 0) return spec().LostError();
  std::memcpy(out, unit.Readable(0), spec().BlockBytes(selection.block, selection.with_state));
  return absl::OkStatus();
}

absl::Status Dense::Load(const RecordReader& reader, const RecordReader::Record& page,
                         MutableBytes scratch) {
  const uint32_t block = page.header.block;
  if (!Fits(block, scratch.size())) {
    return reader.Damaged(absl::StrCat("a block does not fit ", Quoted(spec().name())));
  }
  if (!slots_.Holds(SlotOf(block))) return reader.Read(page, scratch);
  Pages& unit = units_[block];
  const MutexLock lock(unit.mu);
  return reader.Read(page, {Revive(unit), scratch.size()});
}

}  // namespace paramd
