// One shard's share of a dense parameter or a table.

#ifndef PARAMD_SERVER_STORE_TENSOR_H_
#define PARAMD_SERVER_STORE_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "optimizer/change.h"
#include "optimizer/spec.h"
#include "proto/bytes.h"
#include "proto/paramd.pb.h"
#include "proto/placement.h"
#include "proto/stream/records.h"
#include "server/store/memory.h"
#include "server/store/pages.h"

namespace paramd {

// A block of a dense parameter, or some rows of a table.
struct Selection {
  static Selection Of(const v1::Piece& piece, uint64_t steps = 0) {
    return {piece.block(), piece.ids(), piece.with_state(), steps};
  }

  uint32_t block = 0;
  absl::Span<const uint64_t> ids;
  // The whole page of a block, rather than its weights.
  bool with_state = false;
  // The steps that the tensor has taken, before any that this is for. Rows expire by it.
  uint64_t steps = 0;
};

// Thread-safe. Each block or row is read and changed under a lock, so none is ever seen torn.
class Tensor {
 public:
  enum class Start : uint8_t {
    kFresh,   // With its initial values. If the creator sends those, each block is lost until then.
    kLoaded,  // Empty, for Load.
    kLost,    // Nothing can be read but what is assigned from now on.
  };

  // RESOURCE_EXHAUSTED if a dense parameter does not fit.
  static absl::StatusOr<std::shared_ptr<Tensor>> Create(Spec spec, SlotRange slots,
                                                        MemoryBudget& budget, Start start);

  // The most bytes of a share with so many rows, or of all the blocks in `slots`.
  static uint64_t BytesNeeded(const Spec& spec, SlotRange slots, uint64_t rows);

  virtual ~Tensor() = default;

  const Spec& spec() const { return spec_; }
  MemoryBudget& budget() const { return budget_; }
  uint64_t bytes() const { return arena_.charged(); }
  virtual uint64_t rows() const = 0;
  virtual bool lost() const = 0;

  // Checks that the selection exists and is on this shard, and returns its size.
  // The calls below take only checked selections.
  virtual absl::StatusOr<size_t> Measure(Selection selection) const = 0;

  // Apply wants every segment but the last to be a multiple of this long.
  virtual size_t segment_unit() const = 0;

  // Makes the change, with `segments` as its operand. Unless `copy` is null, the new weights also
  // go there. Returns how many new rows were skipped for lack of memory.
  virtual uint64_t Apply(const Change& change, Selection selection,
                         absl::Span<const Bytes> segments, std::byte* copy) = 0;

  // DATA_LOSS if some of it is lost.
  virtual absl::Status Read(Selection selection, std::byte* out) const = 0;

  // Reads a page of a state stream, and keeps what belongs on this shard.
  virtual absl::Status Load(const RecordReader& reader, const RecordReader::Record& page,
                            MutableBytes scratch) = 0;

  // After the last Load, and before any other use.
  virtual absl::Status FinishLoad(int /*threads*/) { return absl::OkStatus(); }

  // Of a table. A dense parameter has lost just the blocks that were not loaded.
  virtual void SetLost(bool /*lost*/) {}

  std::deque<Pages>& units() { return units_; }

 protected:
  Tensor(Spec spec, SlotRange slots, MemoryBudget& budget)
      : spec_(std::move(spec)), slots_(slots), budget_(budget), arena_(budget) {}

  absl::Status WrongShard(std::string_view what, uint32_t slot) const;

  const Spec spec_;
  const SlotRange slots_;
  MemoryBudget& budget_;
  Arena arena_;
  std::deque<Pages> units_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_TENSOR_H_
