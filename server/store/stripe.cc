#include "server/store/stripe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "proto/placement.h"

namespace paramd {

int Stripe::PageShift(size_t stored_bytes) {
  // Small, because every stripe has one page part empty, and a first write during a save copies
  // one.
  constexpr size_t kMaxPageBytes = size_t{32} << 10;
  return std::bit_width(std::max<size_t>(kMaxPageBytes / stored_bytes, 1)) - 1;
}

uint32_t Stripe::FindOne(const Key& key) const {
  return index_.Find(
      key.hash, [&](uint32_t row) ABSL_NO_THREAD_SAFETY_ANALYSIS { return IdOf(row) == key.id; });
}

void Stripe::Find(absl::Span<const Key> keys, size_t bytes, uint32_t* rows) const {
  // The hardware follows a long row by itself.
  const size_t fetched = std::min(bytes, 8 * kCacheLine);
  for (const Key& key : keys) index_.Prefetch(key.hash);
  for (size_t i = 0; i < keys.size(); ++i) {
    rows[i] = index_.Find(keys[i].hash, [](uint32_t /*row*/) { return true; });
    if (rows[i] == RowIndex::kNone) continue;
    const std::byte* row = Readable(rows[i]);
    for (size_t offset = 0; offset < fetched; offset += kCacheLine)
      __builtin_prefetch(row + offset, 0, 2);
    __builtin_prefetch(row + fetched - 1, 0, 2);
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    if (rows[i] != RowIndex::kNone && IdOf(rows[i]) != keys[i].id) rows[i] = FindOne(keys[i]);
  }
}

uint32_t Stripe::FindOrAdd(const Key& key, bool& added) {
  const uint32_t found = FindOne(key);
  added = false;
  if (found != RowIndex::kNone) return found;
  if (!HasRoom()) return RowIndex::kNone;
  WriteUnaligned(key.id, Writable(rows_));
  pages.Extend(stored_bytes_);
  index_.Insert(key.hash, rows_);
  added = true;
  return rows_++;
}

void Stripe::VisitRange(uint32_t first, uint32_t last, absl::FunctionRef<void(Bytes)> visit) const {
  index_.VisitRange(first, last, [&](uint32_t row) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const uint32_t order = RowIndex::Order(Mix(IdOf(row)));
    if (order >= first && order <= last) visit(Row(row));
  });
}

void Stripe::Remove(uint32_t row) {
  const auto hash_of = [&](uint32_t any) ABSL_NO_THREAD_SAFETY_ANALYSIS { return Mix(IdOf(any)); };
  index_.Erase(hash_of(row), row, hash_of);
  if (const uint32_t last = --rows_; last != row) {
    index_.Renumber(hash_of(last), last, row);
    std::ranges::copy(Row(last), Writable(row));
  }
  pages.Shrink(stored_bytes_);
}

size_t Stripe::Sweep(size_t count, absl::FunctionRef<bool(Bytes)> dead) {
  const uint32_t before = rows_;
  for (count = std::min<size_t>(count, rows_); count > 0; --count) {
    if (swept_ >= rows_) swept_ = 0;
    dead(Row(swept_)) ? Remove(swept_) : void(++swept_);
  }
  return before - rows_;
}

void Stripe::Trim() {
  while (pages.count() > (rows_ + (size_t{1} << page_shift_) - 1) >> page_shift_)
    arena_.Release(pages.Pop(), PageBytes(stored_bytes_));
}

bool Stripe::HasPageForNext() {
  if (rows_ >> page_shift_ < pages.count()) return true;
  std::byte* page = arena_.Allocate(PageBytes(stored_bytes_));
  if (page != nullptr) pages.Append(page);
  return page != nullptr;
}

bool Stripe::Append(Bytes rows) {
  while (!rows.empty()) {
    if (rows_ > RowIndex::kMaxRows || !HasPageForNext()) return false;
    const Bytes fitting = rows.subspan(0, PageBytes(stored_bytes_) - OffsetInPage(rows_));
    std::ranges::copy(fitting, Writable(rows_));
    pages.Extend(fitting.size());
    rows_ += fitting.size() / stored_bytes_;
    rows.remove_prefix(fitting.size());
  }
  return true;
}

bool Stripe::Reserve(size_t more) {
  const size_t rows = rows_ + more;
  if (rows > RowIndex::kMaxRows) return false;
  if (index_.HasRoomFor(rows)) return true;
  const size_t cells = RowIndex::CellsFor(std::max(rows, head_start_));
  if (!arena_.TryCharge((cells - index_.cells()) * sizeof(uint32_t))) return false;
  RowIndex grown(cells);
  if (grown.cells() == 0) return false;
  index_ = std::move(grown);
  std::array<uint64_t, 64> hashes{};
  for (uint32_t first = 0; first < rows_; first += hashes.size()) {
    const uint32_t count = std::min<uint32_t>(hashes.size(), rows_ - first);
    for (uint32_t i = 0; i < count; ++i) {
      hashes[i] = Mix(IdOf(first + i));
      index_.Prefetch(hashes[i]);
    }
    for (uint32_t i = 0; i < count; ++i) index_.Insert(hashes[i], first + i);
  }
  return true;
}

}  // namespace paramd
