#ifndef PARAMD_SERVER_STORE_DENSE_H_
#define PARAMD_SERVER_STORE_DENSE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "server/store/tensor.h"

namespace paramd {

// The blocks of a dense parameter that hash to this shard. A block is one page: its weights, then
// each array of optimizer state. A block whose page is unused is lost. Those of other shards have a
// unit, but no page.
class Dense final : public Tensor {
 public:
  static absl::StatusOr<std::shared_ptr<Tensor>> Create(Spec spec, const OwnedSlots& slots,
                                                        MemoryBudget& budget, Start start);
  static uint64_t BytesNeeded(const Spec& spec, const SlotSet& slots);

  uint64_t rows() const override { return 0; }
  bool lost() const override { return lost_blocks_ > 0; }
  absl::StatusOr<size_t> Measure(Selection selection) const override;
  size_t segment_unit() const override;
  uint64_t Apply(const Change& change, Selection selection, absl::Span<const Bytes> segments,
                 std::byte* copy) override;
  absl::Status Read(Selection selection, std::byte* out) const override;
  absl::Status Load(const RecordReader& reader, const RecordReader::Record& page,
                    MutableBytes scratch) override;
  std::optional<uint32_t> CopyNext(Cursor& cursor, const SlotSet& slots,
                                   std::vector<std::byte>& page) const override;
  absl::Status Scan(const v1::ScanRequest& /*request*/, uint64_t /*steps*/, size_t /*most*/,
                    std::vector<uint64_t>& /*ids*/) const override {
    return HasNoIds();
  }
  absl::Status Insert(uint32_t block, Bytes page) override;
  bool Purge(Cursor& cursor) override;
  absl::Status Widen() override;
  void Recount() override;

 private:
  using Tensor::Tensor;

  absl::Status HasNoIds() const;
  uint32_t SlotOf(size_t block) const { return BlockSlot(spec().layout.name_hash, block); }
  bool Fits(uint32_t block, size_t page_bytes) const;
  // Counts a lost block as present, and returns its page.
  std::byte* Revive(Pages& unit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(unit.mu);

  std::atomic<uint64_t> lost_blocks_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_DENSE_H_
