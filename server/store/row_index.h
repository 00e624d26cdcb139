#ifndef PARAMD_SERVER_STORE_ROW_INDEX_H_
#define PARAMD_SERVER_STORE_ROW_INDEX_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "optimizer/memory_block.h"

namespace paramd {

// Finds a row's number from the hash of its id. The id itself is kept with the row, so a cell is
// four bytes: the number, and eight bits of the hash. absl::flat_hash_map would take 19 to 39 bytes
// a row, which is more than small rows can spare.
class RowIndex {
 public:
  static constexpr uint32_t kNone = (1U << 24) - 1;
  static constexpr uint32_t kMaxRows = kNone;

  // The cells for an index that is to hold `rows`, with room to grow by a third.
  static size_t CellsFor(size_t rows) { return (rows * 5 / 3) + 8; }

  RowIndex() : RowIndex(1) {}
  // It has no cells, and must not be used, if there is no memory for them.
  explicit RowIndex(size_t cells)
      : memory_(cells * sizeof(uint32_t)),
        cells_(reinterpret_cast<uint32_t*>(memory_.bytes().data()),
               memory_.bytes().empty() ? 0 : cells) {
    std::ranges::fill(cells_, kEmpty);
  }

  size_t cells() const { return cells_.size(); }
  bool HasRoomFor(size_t rows) const { return rows * 5 <= cells_.size() * 4; }

  void Prefetch(uint64_t hash) const { __builtin_prefetch(&cells_[Home(hash)]); }

  // The first row under `hash` for which `is_match(row)`, or kNone.
  template <typename Predicate>
  uint32_t Find(uint64_t hash, const Predicate& is_match) const {
    for (size_t i = Home(hash); cells_[i] != kEmpty; i = After(i)) {
      const uint32_t row = cells_[i] ^ Tag(hash);
      if (row < kNone && is_match(row)) return row;
    }
    return kNone;
  }

  // Cells are in the order of these bits of a hash, whatever their number, but for collisions.
  static uint32_t Order(uint64_t hash) { return static_cast<uint32_t>(hash >> 14); }

  // Calls `visit` once for each row whose Order is from `first` to `last`, and for a few others.
  template <typename Visitor>
  void VisitRange(uint32_t first, uint32_t last, const Visitor& visit) const {
    const size_t homes = HomeOf(last) - HomeOf(first);
    size_t i = HomeOf(first);
    for (size_t seen = 0; seen < cells_.size() && (seen <= homes || cells_[i] != kEmpty);
         ++seen, i = After(i)) {
      if (cells_[i] != kEmpty) visit(cells_[i] & kNone);
    }
  }

  void Insert(uint64_t hash, uint32_t row) {
    size_t i = Home(hash);
    while (cells_[i] != kEmpty) i = After(i);
    cells_[i] = Tag(hash) | row;
  }

  // The row, which is under `hash`, gets another number.
  void Renumber(uint64_t hash, uint32_t row, uint32_t number) {
    cells_[CellOf(hash, row)] = Tag(hash) | number;
  }

  // Closes the gap with later cells of the run, so that no tombstone is left.
  template <typename HashOfRow>
  void Erase(uint64_t hash, uint32_t row, const HashOfRow& hash_of) {
    const auto distance = [&](size_t from, size_t to) {
      return (to + cells_.size() - from) % cells_.size();
    };
    size_t gap = CellOf(hash, row);
    for (size_t i = After(gap); cells_[i] != kEmpty; i = After(i)) {
      if (distance(Home(hash_of(cells_[i] & kNone)), i) >= distance(gap, i)) {
        cells_[gap] = cells_[i];
        gap = i;
      }
    }
    cells_[gap] = kEmpty;
  }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;

  // A hash's top 12 bits are its slot and its low 6 its stripe, so these use the bits between.
  static uint32_t Tag(uint64_t hash) { return static_cast<uint32_t>(hash >> 6) << 24; }
  size_t HomeOf(uint32_t order) const { return (order * cells_.size()) >> 32; }
  size_t Home(uint64_t hash) const { return HomeOf(Order(hash)); }
  size_t CellOf(uint64_t hash, uint32_t row) const {
    size_t i = Home(hash);
    while (cells_[i] != (Tag(hash) | row)) i = After(i);
    return i;
  }
  size_t After(size_t i) const { return i + 1 == cells_.size() ? 0 : i + 1; }

  // Not a vector: the holes that growing ones leave in the heap would cost more than the cells.
  MemoryBlock memory_;
  absl::Span<uint32_t> cells_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_ROW_INDEX_H_
