#include "server/store/table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "optimizer/gradient.h"
#include "proto/base/messages.h"
#include "proto/base/parallel.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

constexpr size_t kStripes = Table::kStripes;
// Enough keys for their cache misses to overlap, and few enough for their rows to stay in L1.
constexpr size_t kGroup = 64;

// What to fetch a row from memory costs, in bytes that could be streamed meanwhile.
constexpr size_t kBytesPerMiss = 512;

// Calls `visit(stripe, keys)` for groups of up to kGroup ids of one stripe, perhaps on several
// threads. Equal ids keep their order.
template <typename Visitor>
void ForEachGroup(absl::Span<const uint64_t> ids, size_t row_bytes, const Visitor& visit) {
  std::array<size_t, kStripes + 2> starts{};
  for (const uint64_t id : ids) ++starts[(Mix(id) % kStripes) + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const auto keys = std::make_unique_for_overwrite<Key[]>(ids.size());
  for (uint32_t i = 0; i < ids.size(); ++i) {
    const uint64_t hash = Mix(ids[i]);
    keys[starts[(hash % kStripes) + 1]++] = {ids[i], hash, i};
  }
  ParallelFor(kStripes, ids.size() * (kBytesPerMiss + row_bytes), [&](size_t stripe) {
    for (size_t first = starts[stripe]; first < starts[stripe + 1]; first += kGroup) {
      visit(stripe,
            absl::MakeConstSpan(&keys[first], std::min(kGroup, starts[stripe + 1] - first)));
    }
  });
}

}  // namespace

Table::Table(Spec created, const OwnedSlots& slots, MemoryBudget& budget, Start start)
    : Tensor(std::move(created), slots, budget),
      stored_bytes_(spec().StoredRowBytes()),
      lost_(start == Start::kLost) {
  arena_.set_may_overdraw(start == Start::kLoaded);
  for (size_t i = 0; i < Units(spec()); ++i) {
    const uint32_t block = i < kStripes ? 0 : Spec::kCounts;
    Pages& pages = units_.emplace_back(Stripe::PageBytes(spec().StoredRowBytes(block)), block);
    stripes_.emplace_back(pages, arena_, spec().StoredRowBytes(block),
                          (3 * kStripes) + (i % kStripes));
  }
}

size_t Table::Units(const Spec& spec) { return (spec.counts() ? 2 : 1) * kStripes; }

uint64_t Table::BytesNeeded(const Spec& spec, uint64_t rows) {
  rows = std::min(rows, kStripes * RowIndex::kMaxRows);
  return (rows * spec.StoredRowBytes()) + (RowIndex::CellsFor(rows) * sizeof(uint32_t)) +
         (std::min(rows, kStripes) * Stripe::PageBytes(spec.StoredRowBytes()));
}

absl::StatusOr<size_t> Table::Measure(Selection selection) const {
  if (selection.block != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec().name()), " is a table, and takes ids rather than a block"));
  }
  if (selection.missing) RETURN_IF_ERROR(CheckMissing(spec().layout.type, *selection.missing));
  if (!slots_.serves_all()) {
    for (const uint64_t id : selection.ids) {
      if (!Takes(selection, RowSlot(id))) return WrongShard(absl::StrCat("id ", id), RowSlot(id));
    }
  }
  return selection.ids.size() *
         (selection.presence ? sizeof(uint32_t) : spec().RowBytes(selection.with_state));
}

uint64_t Table::Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                      std::byte* copy) {
  const size_t row_bytes = spec().RowBytes(selection.with_state);
  if (change.deletes()) {
    ForEachGroup(selection.ids, row_bytes, [&](size_t stripe, absl::Span<const Key> keys) {
      DeleteFromStripe(stripe, keys);
    });
    return 0;
  }
  std::vector<const std::byte*> operands;
  operands.reserve(selection.ids.size());
  for (const Bytes segment : segments) {
    for (size_t offset = 0; offset < segment.size(); offset += row_bytes) {
      operands.push_back(segment.data() + offset);
    }
  }
  uint64_t highest = watermark_;
  if (!selection.replayed) selection.watermark = std::max(highest, selection.steps);
  // A change to rows that are on their way here goes by the count of the shard that sends them,
  // which says nothing about this shard's own rows.
  const bool own = selection.ids.empty() || slots_.Serves(RowSlot(selection.ids[0]));
  while (own && highest < selection.watermark &&
         !watermark_.compare_exchange_weak(highest, selection.watermark)) {
  }
  std::atomic<uint64_t> skipped = 0;
  ForEachGroup(selection.ids, row_bytes, [&](size_t stripe, absl::Span<const Key> keys) {
    if (const uint64_t more = ApplyToStripe(change, selection, stripe, keys, operands.data(), copy))
      skipped += more;
  });
  return skipped;
}

void Table::Stamp(Stripe& stripe, uint32_t row, uint64_t step) const {
  if (spec().expires())
    WriteUnaligned(step, stripe.Writable(row) + stripe.stored_bytes() - sizeof step);
}

size_t Table::Sweep(Stripe& stripe, size_t keys, uint64_t steps) const {
  // A row that is on its way here may have a change behind it. Such a change can also be from
  // before the step count went back, and then is ahead of this shard's own watermark.
  steps = std::min<uint64_t>(steps, watermark_);
  const auto dead = [&](Bytes row) {
    return spec().HasExpired(row, steps) &&
           slots_.Serves(RowSlot(ReadUnaligned<uint64_t>(row.data())));
  };
  return spec().expires() ? stripe.Sweep(3 * keys, dead) : 0;
}

std::optional<bool> Table::Admit(Stripe& counts, const Key& key, const Selection& selection,
                                 absl::FunctionRef<bool()> row_fits) {
  const MutexLock lock(counts.pages.mu);
  Sweep(counts, 1, selection.watermark);
  bool added = false;
  const uint32_t row = counts.FindOrAdd(key, added);
  if (row == RowIndex::kNone) return std::nullopt;
  std::byte* const count = counts.Writable(row) + Stripe::kIdBytes;
  const uint32_t seen = 1 + (added || spec().HasExpired(counts.Row(row), selection.watermark)
                                 ? 0
                                 : ReadUnaligned<uint32_t>(count));
  if (seen >= spec().definition.admit_after() && !row_fits()) return std::nullopt;
  WriteUnaligned(seen, count);
  Stamp(counts, row, selection.steps + 1);
  if (seen >= spec().definition.admit_after()) counts.Remove(row);
  return seen >= spec().definition.admit_after();
}

void Table::DropCount(size_t index, const Key& key) {
  if (!spec().counts()) return;
  Stripe& counts = stripes_[kStripes + index];
  const MutexLock lock(counts.pages.mu);
  if (const uint32_t row = counts.FindOne(key); row != RowIndex::kNone) counts.Remove(row);
}

void Table::DeleteFromStripe(size_t index, absl::Span<const Key> keys) {
  Stripe& stripe = stripes_[index];
  const MutexLock lock(stripe.pages.mu);
  for (const Key& key : keys) {
    DropCount(index, key);
    const uint32_t row = stripe.FindOne(key);
    if (row == RowIndex::kNone) continue;
    stripe.Remove(row);
    --rows_;
  }
  stripe.Trim();
}

uint64_t Table::ApplyToStripe(const Change& change, const Selection& selection, size_t index,
                              absl::Span<const Key> keys, const std::byte* const* operands,
                              std::byte* copy) {
  const Spec& spec = this->spec();
  Stripe& stripe = stripes_[index];
  const bool counts = spec.counts() && change.is_step();
  size_t skipped = 0;
  const size_t dim = spec.layout.dim;
  const size_t row_bytes = spec.layout.row_bytes();
  const bool may_add = !lost_ || change.replaces();
  std::array<uint32_t, kGroup> rows;  // NOLINT(*-member-init)
  std::array<Run, kGroup> runs;
  size_t count = 0;
  size_t added_rows = 0;

  const MutexLock lock(stripe.pages.mu);
  if (const size_t freed = Sweep(stripe, keys.size(), selection.watermark)) rows_ -= freed;
  stripe.Find(keys, stored_bytes_, rows.data());
  for (size_t i = 0; i < keys.size(); ++i) {
    const Key& key = keys[i];
    std::byte* row_copy = copy == nullptr ? nullptr : copy + (key.position * row_bytes);
    const bool fresh =
        rows[i] == RowIndex::kNone || spec.HasExpired(stripe.Row(rows[i]), selection.watermark);
    const auto row_fits = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return rows[i] != RowIndex::kNone || stripe.HasRoom();
    };
    const std::optional<bool> admitted =
        fresh && counts && may_add ? Admit(stripes_[kStripes + index], key, selection, row_fits)
                                   : !fresh || may_add;
    bool added = false;
    if (rows[i] == RowIndex::kNone && admitted == true) rows[i] = stripe.FindOrAdd(key, added);
    if (rows[i] == RowIndex::kNone || admitted != true) {
      skipped += admitted != false ? 1 : 0;
      if (admitted != false && selection.skipped != nullptr) selection.skipped[key.position] = 1;
      if (row_copy != nullptr) spec.initializer.FillRow(key.id, {row_copy, row_bytes});
      continue;
    }
    std::byte* weights = stripe.Writable(rows[i]) + Stripe::kIdBytes;
    if (fresh && !counts) DropCount(index, key);
    if (fresh && !change.replaces()) spec.initializer.FillRow(key.id, {weights, row_bytes});
    if (fresh || change.resets_state()) spec.optimizer.ResetState(weights + row_bytes, dim);
    Stamp(stripe, rows[i], selection.steps + (change.is_step() ? 1 : 0));
    added_rows += added ? 1 : 0;
    runs[count++] = {operands[key.position], weights, weights + row_bytes, row_copy};
  }
  const size_t length = spec.RowBytes(selection.with_state) / spec.layout.element_bytes;
  change.Apply({absl::MakeConstSpan(runs.data(), count), length, spec.optimizer.ArrayBytes(dim)});
  if (added_rows > 0) rows_ += added_rows;
  return skipped;
}

void Table::FillUnseen(const Selection& selection, uint64_t id, MutableBytes out) const {
  const Layout& layout = spec().layout;
  if (selection.missing) return Fill(layout.type, *selection.missing, out);
  spec().initializer.FillRow(id, out.first(layout.row_bytes()));
  if (selection.with_state)
    spec().optimizer.ResetState(out.data() + layout.row_bytes(), layout.dim);
}

absl::Status Table::Read(Selection selection, std::byte* out) const {
  const Spec& spec = this->spec();
  const size_t row_bytes =
      selection.presence ? sizeof(uint32_t) : spec.RowBytes(selection.with_state);
  std::atomic<bool> whole = true;
  ForEachGroup(selection.ids, row_bytes, [&](size_t index, absl::Span<const Key> keys) {
    const Stripe& stripe = stripes_[index];
    std::array<uint32_t, kGroup> rows;  // NOLINT(*-member-init)
    const ReaderMutexLock lock(stripe.pages.mu);
    stripe.Find(keys, Stripe::kIdBytes + row_bytes, rows.data());
    for (size_t i = 0; i < keys.size(); ++i) {
      std::byte* to = out + (keys[i].position * row_bytes);
      const bool stored =
          rows[i] != RowIndex::kNone && !spec.HasExpired(stripe.Row(rows[i]), selection.steps);
      if (!stored && lost_) {
        whole = false;
      } else if (selection.presence) {
        WriteUnaligned(static_cast<uint32_t>(stored), to);
      } else if (stored) {
        std::memcpy(to, stripe.Readable(rows[i]) + Stripe::kIdBytes, row_bytes);
      } else {
        FillUnseen(selection, keys[i].id, {to, row_bytes});
      }
    }
  });
  return whole ? absl::OkStatus() : spec.LostError();
}

bool Table::Fits(uint32_t block, size_t page_bytes) const {
  return block <= (spec().counts() ? Spec::kCounts : 0) &&
         page_bytes % spec().StoredRowBytes(block) == 0;
}

absl::Status Table::Insert(uint32_t block, Bytes page) {
  if (!Fits(block, page.size())) {
    return absl::DataLossError(
        absl::StrCat("a page does not hold whole rows of ", Quoted(spec().name())));
  }
  const size_t stored_bytes = spec().StoredRowBytes(block);
  std::vector<uint64_t> ids(page.size() / stored_bytes);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = ReadUnaligned<uint64_t>(&page[i * stored_bytes]);
  std::atomic<bool> full = false;
  ForEachGroup(ids, stored_bytes, [&](size_t index, absl::Span<const Key> keys) {
    Stripe& stripe = stripes_[(block * kStripes) + index];
    std::array<uint32_t, kGroup> rows;  // NOLINT(*-member-init)
    size_t added_rows = 0;
    const MutexLock lock(stripe.pages.mu);
    stripe.Find(keys, stored_bytes, rows.data());
    for (size_t i = 0; i < keys.size() && !full; ++i) {
      if (!slots_.Holds(SlotOfHash(keys[i].hash))) continue;
      bool added = false;
      const uint32_t row = rows[i] == RowIndex::kNone ? stripe.FindOrAdd(keys[i], added) : rows[i];
      if (row == RowIndex::kNone) {
        full = true;
        break;
      }
      std::memcpy(stripe.Writable(row), &page[keys[i].position * stored_bytes], stored_bytes);
      if (block == 0) DropCount(index, keys[i]);
      added_rows += added && block == 0 ? 1 : 0;
    }
    rows_ += added_rows;
  });
  return full ? NoRoom() : absl::OkStatus();
}

absl::Status Table::NoRoom() const {
  return budget_.Refusal("a further page of " + Quoted(spec().name()),
                         Stripe::PageBytes(stored_bytes_));
}

}  // namespace paramd
