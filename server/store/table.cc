#include "server/store/table.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/limits.h"
#include "proto/parallel.h"
#include "proto/status_macros.h"
#include "proto/stream/snapshot_files.h"

namespace paramd {
namespace {

constexpr size_t kStripes = 64;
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

Table::Table(Spec spec, SlotRange slots, MemoryBudget& budget, Start start)
    : Tensor(std::move(spec), slots, budget),
      stored_bytes_(spec_.StoredRowBytes()),
      lost_(start == Start::kLost) {
  arena_.set_may_overdraw(start == Start::kLoaded);
  for (size_t i = 0; i < kStripes; ++i) {
    Pages& pages = units_.emplace_back(Stripe::PageBytes(stored_bytes_), 0);
    stripes_.emplace_back(pages, arena_, stored_bytes_, (3 * kStripes) + i);
  }
}

uint64_t Table::BytesNeeded(const Spec& spec, uint64_t rows) {
  rows = std::min(rows, kStripes * RowIndex::kMaxRows);
  return (rows * spec.StoredRowBytes()) + (RowIndex::CellsFor(rows) * sizeof(uint32_t)) +
         (std::min(rows, kStripes) * Stripe::PageBytes(spec.StoredRowBytes()));
}

absl::StatusOr<size_t> Table::Measure(Selection selection) const {
  if (selection.block != 0 || selection.with_state) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(spec_.name()), " is a table, and takes ids rather than a block or its state"));
  }
  if (!slots_.IsAll()) {
    for (const uint64_t id : selection.ids) {
      if (!slots_.Contains(RowSlot(id))) return WrongShard(absl::StrCat("id ", id), RowSlot(id));
    }
  }
  return selection.ids.size() * spec_.layout.row_bytes();
}

uint64_t Table::Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                      std::byte* copy) {
  const size_t row_bytes = spec_.layout.row_bytes();
  std::vector<const std::byte*> operands;
  operands.reserve(selection.ids.size());
  for (const Bytes segment : segments) {
    for (size_t offset = 0; offset < segment.size(); offset += row_bytes) {
      operands.push_back(segment.data() + offset);
    }
  }
  std::atomic<uint64_t> skipped = 0;
  ForEachGroup(selection.ids, row_bytes, [&](size_t stripe, absl::Span<const Key> keys) {
    if (const uint64_t more = ApplyToStripe(change, stripes_[stripe], keys, operands.data(), copy))
      skipped += more;
  });
  return skipped;
}

uint64_t Table::ApplyToStripe(const Change& change, Stripe& stripe, absl::Span<const Key> keys,
                              const std::byte* const* operands, std::byte* copy) {
  const size_t dim = spec_.layout.dim;
  const size_t row_bytes = spec_.layout.row_bytes();
  const bool may_add = !lost_ || change.replaces();
  std::array<uint32_t, kGroup> rows;  // NOLINT(*-member-init)
  std::array<Run, kGroup> runs;
  size_t count = 0;
  size_t added_rows = 0;

  const absl::MutexLock lock(stripe.pages.mu);
  stripe.Find(keys, stored_bytes_, rows.data());
  for (size_t i = 0; i < keys.size(); ++i) {
    const Key& key = keys[i];
    std::byte* row_copy = copy == nullptr ? nullptr : copy + (key.position * row_bytes);
    bool added = false;
    if (rows[i] == RowIndex::kNone && may_add) rows[i] = stripe.FindOrAdd(key, added);
    if (rows[i] == RowIndex::kNone) {
      if (row_copy != nullptr) spec_.initializer.FillRow(key.id, {row_copy, row_bytes});
      continue;
    }
    std::byte* weights = stripe.Writable(rows[i]) + Stripe::kIdBytes;
    if (added && !change.replaces()) spec_.initializer.FillRow(key.id, {weights, row_bytes});
    if (added || change.resets_state()) spec_.optimizer.ResetState(weights + row_bytes, dim);
    added_rows += added ? 1 : 0;
    runs[count++] = {operands[key.position], weights, weights + row_bytes, row_copy};
  }
  change.Apply({absl::MakeConstSpan(runs.data(), count), dim, spec_.optimizer.ArrayBytes(dim)});
  if (added_rows > 0) rows_ += added_rows;
  return may_add ? keys.size() - count : 0;
}

absl::Status Table::Read(Selection selection, std::byte* out) const {
  const size_t row_bytes = spec_.layout.row_bytes();
  std::atomic<bool> whole = true;
  ForEachGroup(selection.ids, row_bytes, [&](size_t index, absl::Span<const Key> keys) {
    const Stripe& stripe = stripes_[index];
    std::array<uint32_t, kGroup> rows;  // NOLINT(*-member-init)
    const absl::ReaderMutexLock lock(stripe.pages.mu);
    stripe.Find(keys, Stripe::kIdBytes + row_bytes, rows.data());
    for (size_t i = 0; i < keys.size(); ++i) {
      std::byte* to = out + (keys[i].position * row_bytes);
      if (rows[i] != RowIndex::kNone) {
        std::memcpy(to, stripe.Readable(rows[i]) + Stripe::kIdBytes, row_bytes);
      } else if (lost_) {
        whole = false;
      } else {
        spec_.initializer.FillRow(keys[i].id, {to, row_bytes});
      }
    }
  });
  return whole ? absl::OkStatus() : spec_.LostError();
}

absl::Status Table::Load(const RecordReader& reader, const RecordReader::Record& page,
                         MutableBytes scratch) {
  RETURN_IF_ERROR(reader.Read(page, scratch));
  if (scratch.size() % stored_bytes_ != 0) {
    return reader.Damaged(
        absl::StrCat("a page does not hold whole rows of ", Quoted(spec_.name())));
  }
  // kStripes stands for another shard.
  const auto stripe_at = [&](size_t offset) {
    const uint64_t hash = Mix(ReadUnaligned<uint64_t>(&scratch[offset]));
    return slots_.Contains(SlotOfHash(hash)) ? hash % kStripes : kStripes;
  };
  for (size_t first = 0, end = 0; first < scratch.size(); first = end) {
    const size_t index = stripe_at(first);
    while (end < scratch.size() && stripe_at(end) == index) end += stored_bytes_;
    if (index == kStripes) continue;
    Stripe& stripe = stripes_[index];
    const absl::MutexLock lock(stripe.pages.mu);
    if (!stripe.Append(scratch.subspan(first, end - first))) return NoRoom();
    rows_ += (end - first) / stored_bytes_;
  }
  return absl::OkStatus();
}

// Stripe by stripe, each index stays in the cache while it is built.
absl::Status Table::FinishLoad(int threads) {
  std::atomic<size_t> next = 0;
  absl::Status status = InParallel(rows_ < 100'000 ? 1 : threads, [&] {
    for (size_t index = next++; index < kStripes; index = next++) {
      Stripe& stripe = stripes_[index];
      const absl::MutexLock lock(stripe.pages.mu);
      if (!stripe.Reserve(0)) return NoRoom();
    }
    return absl::OkStatus();
  });
  arena_.set_may_overdraw(false);
  return status;
}

absl::Status Table::NoRoom() const {
  return budget_.Refusal("a further page of " + Quoted(spec_.name()),
                         Stripe::PageBytes(stored_bytes_));
}

}  // namespace paramd
