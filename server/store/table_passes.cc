// A table's passes over all its rows: to load, copy, purge, list and expire them.

#include <algorithm>
#include <atomic>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/executor.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/store/table.h"

namespace paramd {

absl::Status Table::Load(const RecordReader& reader, const RecordReader::Record& page,
                         MutableBytes scratch) {
  RETURN_IF_ERROR(reader.Read(page, scratch));
  const uint32_t block = page.header.block;
  const size_t stored_bytes = spec().StoredRowBytes(block);
  if (!Fits(block, scratch.size())) {
    return reader.Damaged(
        absl::StrCat("a page does not hold whole rows of ", Quoted(spec().name())));
  }
  // kStripes stands for another shard.
  const auto stripe_at = [&](size_t offset) {
    const uint64_t hash = Mix(ReadUnaligned<uint64_t>(&scratch[offset]));
    return slots_.Holds(SlotOfHash(hash)) ? hash % kStripes : kStripes;
  };
  for (size_t first = 0, end = 0; first < scratch.size(); first = end) {
    const size_t index = stripe_at(first);
    while (end < scratch.size() && stripe_at(end) == index) end += stored_bytes;
    if (index == kStripes) continue;
    Stripe& stripe = stripes_[(block * kStripes) + index];
    const MutexLock lock(stripe.pages.mu);
    if (!stripe.Append(scratch.subspan(first, end - first))) return NoRoom();
    if (block == 0) rows_ += (end - first) / stored_bytes;
  }
  return absl::OkStatus();
}

// Stripe by stripe, each index stays in the cache while it is built.
absl::Status Table::FinishLoad(int threads) {
  std::atomic<size_t> next = 0;
  absl::Status status = InParallel(rows_ < 100'000 ? 1 : threads, [&](size_t /*thread*/) {
    for (size_t index = next++; index < stripes_.size(); index = next++) {
      Stripe& stripe = stripes_[index];
      const MutexLock lock(stripe.pages.mu);
      if (!stripe.Reserve(0)) return NoRoom();
    }
    return absl::OkStatus();
  });
  arena_.set_may_overdraw(false);
  return status;
}

template <typename Self, typename Visitor>
bool Table::Advance(Self& table, Cursor& cursor, const Visitor& visit) {
  if (cursor.units_done == table.stripes_.size()) return false;
  auto& stripe = table.stripes_[table.stripes_.size() - 1 - cursor.units_done];
  const MutexLock lock(stripe.pages.mu);
  cursor.rows_left = std::min(cursor.rows_left, stripe.rows());
  for (size_t bytes = 0; cursor.rows_left > 0 && bytes < kBlockBytes;
       bytes += stripe.stored_bytes() + kCacheLine) {
    visit(stripe, --cursor.rows_left);
    cursor.bytes += stripe.stored_bytes();
  }
  if (cursor.rows_left == 0) cursor = {.units_done = cursor.units_done + 1, .bytes = cursor.bytes};
  return true;
}

std::optional<uint32_t> Table::CopyNext(Cursor& cursor, const SlotSet& slots,
                                        std::vector<std::byte>& page) const {
  uint32_t block = 0;
  const auto copy = [&](const Stripe& stripe, uint32_t row) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Bytes stored = stripe.Row(row);
    const uint32_t slot = RowSlot(ReadUnaligned<uint64_t>(stored.data()));
    block = stripe.pages.block();
    const bool expired = slots_.Serves(slot) && spec().HasExpired(stored, watermark_);
    if (slots[slot] && slots_.Holds(slot) && !expired)
      page.insert(page.end(), stored.begin(), stored.end());
  };
  return Advance(*this, cursor, copy) ? std::optional(block) : std::nullopt;
}

bool Table::Purge(Cursor& cursor) {
  return Advance(*this, cursor, [&](Stripe& stripe, uint32_t row) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    if (slots_.Holds(RowSlot(ReadUnaligned<uint64_t>(stripe.Readable(row))))) return;
    stripe.Remove(row);
    stripe.Trim();
    if (stripe.pages.block() == 0) --rows_;
  });
}

// An id's position is its stripe, followed by the 32 bits of its RowIndex::Order.
absl::Status Table::Scan(const v1::ScanRequest& request, uint64_t steps, size_t most,
                         std::vector<uint64_t>& ids) const {
  static_assert(kScanPositions == kStripes << 32);
  if (lost_) return spec().LostError();
  const auto list = [&](Bytes row) {
    const auto id = ReadUnaligned<uint64_t>(row.data());
    if (ids.size() <= most && slots_.Serves(RowSlot(id)) && !spec().HasExpired(row, steps))
      ids.push_back(id);
  };
  const uint64_t end = std::min(request.end(), kScanPositions);
  for (uint64_t first = request.first(); first < end && ids.size() <= most;) {
    const uint64_t last = std::min(end - 1, first | UINT32_MAX);
    const size_t stripes = request.unadmitted() ? stripes_.size() : kStripes;
    for (size_t index = first >> 32; index < stripes; index += kStripes) {
      const Stripe& stripe = stripes_[index];
      const ReaderMutexLock lock(stripe.pages.mu);
      stripe.VisitRange(static_cast<uint32_t>(first), static_cast<uint32_t>(last), list);
    }
    first = last + 1;
  }
  return absl::OkStatus();
}

void Table::Rewind(uint64_t steps, uint64_t next_steps) {
  watermark_ = std::min<uint64_t>(watermark_, next_steps);
  FreeExpired(slots_.served(), steps);
}

void Table::FreeExpired(const SlotSet& slots, uint64_t steps) {
  if (!spec().expires()) return;
  for (Stripe& stripe : stripes_) {
    const MutexLock lock(stripe.pages.mu);
    for (uint32_t row = stripe.rows(); row-- > 0;) {
      const Bytes stored = stripe.Row(row);
      if (!spec().HasExpired(stored, steps) ||
          !slots[RowSlot(ReadUnaligned<uint64_t>(stored.data()))])
        continue;
      stripe.Remove(row);
      if (stripe.pages.block() == 0) --rows_;
    }
  }
}

}  // namespace paramd
