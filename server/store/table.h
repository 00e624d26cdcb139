#ifndef PARAMD_SERVER_STORE_TABLE_H_
#define PARAMD_SERVER_STORE_TABLE_H_

#include <atomic>
#include <cstdint>
#include <deque>

#include "server/store/stripe.h"
#include "server/store/tensor.h"

namespace paramd {

// The rows of a table that hash to this shard. A row is stored once it has been written; until
// then, and once it has expired or been deleted, it reads as its initial value. table.cc has the
// work on given ids, and table_passes.cc the passes over all rows.
class Table final : public Tensor {
 public:
  static constexpr size_t kStripes = 64;

  Table(Spec created, const OwnedSlots& slots, MemoryBudget& budget, Start start);

  static uint64_t BytesNeeded(const Spec& spec, uint64_t rows);
  // How many stripes it has, of rows and of counts.
  static size_t Units(const Spec& spec);

  uint64_t rows() const override { return rows_; }
  bool lost() const override { return lost_; }
  uint64_t watermark() const override { return watermark_; }
  absl::StatusOr<size_t> Measure(Selection selection) const override;
  size_t segment_unit() const override { return spec().layout.row_bytes(); }
  uint64_t Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                 std::byte* copy) override;
  absl::Status Read(Selection selection, std::byte* out) const override;
  absl::Status Load(const RecordReader& reader, const RecordReader::Record& page,
                    MutableBytes scratch) override;
  absl::Status FinishLoad(int threads) override;
  std::optional<uint32_t> CopyNext(Cursor& cursor, const SlotSet& slots,
                                   std::vector<std::byte>& page) const override;
  absl::Status Insert(uint32_t block, Bytes page) override;
  bool Purge(Cursor& cursor) override;
  absl::Status Scan(const v1::ScanRequest& request, uint64_t steps, size_t most,
                    std::vector<uint64_t>& ids) const override;
  void FreeExpired(const SlotSet& slots, uint64_t steps) override;
  void Rewind(uint64_t steps, uint64_t next_steps) override;
  void SetLost(bool lost) override { lost_ = lost; }

 private:
  // Changes the rows of a few keys. Returns how many were skipped.
  uint64_t ApplyToStripe(const Change& change, const Selection& selection, size_t index,
                         absl::Span<const Key> keys, const std::byte* const* operands,
                         std::byte* copy);

  void DeleteFromStripe(size_t index, absl::Span<const Key> keys);
  // What a read gives for an id without a row.
  void FillUnseen(const Selection& selection, uint64_t id, MutableBytes out) const;

  // Counts a gradient for an id without a row. Returns whether it now gets one, or nothing if there
  // is no memory for the count or the row.
  std::optional<bool> Admit(Stripe& counts, const Key& key, const Selection& selection,
                            absl::FunctionRef<bool()> row_fits);
  // An id that has a row has no count.
  void DropCount(size_t index, const Key& key);
  // Of rows or of counts.
  bool Fits(uint32_t block, size_t page_bytes) const;
  // Calls `visit` for the next 1 MiB or so of rows, the last of a stripe first, and the counts
  // before all others. So a row that takes the place of a removed one is not missed. False at the
  // end.
  template <typename Self, typename Visitor>
  static bool Advance(Self& table, Cursor& cursor, const Visitor& visit);
  // Notes the step that has written a row, if rows expire.
  void Stamp(Stripe& stripe, uint32_t row, uint64_t step) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.pages.mu);
  // Frees expired rows faster than so many `keys` can add new ones. Returns how many.
  size_t Sweep(Stripe& stripe, size_t keys, uint64_t steps) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(stripe.pages.mu);
  absl::Status NoRoom() const;

  const size_t stored_bytes_;
  // Those of the rows and then, if ids are counted, those of the counts. Each of the first is
  // locked before its twin.
  std::deque<Stripe> stripes_;
  std::atomic<uint64_t> rows_ = 0;
  std::atomic<uint64_t> watermark_ = 0;
  // An id without a row may have had one, and so has no value.
  std::atomic<bool> lost_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_TABLE_H_
