// One shard's share of a dense parameter or a table.

#ifndef PARAMD_SERVER_STORE_TENSOR_H_
#define PARAMD_SERVER_STORE_TENSOR_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "optimizer/change.h"
#include "optimizer/spec.h"
#include "proto/base/bytes.h"
#include "proto/paramd.pb.h"
#include "proto/placement.h"
#include "proto/storage/records.h"
#include "server/store/memory.h"
#include "server/store/owned_slots.h"
#include "server/store/pages.h"

namespace paramd {

// A block of a dense parameter, or some rows of a table.
struct Selection {
  static Selection Of(const v1::Piece& piece, uint64_t steps = 0) {
    return {.block = piece.block(),
            .ids = piece.ids(),
            .with_state = piece.with_state(),
            .steps = steps,
            .missing = piece.has_missing() ? std::optional(piece.missing()) : std::nullopt,
            .presence = piece.presence()};
  }

  uint32_t block = 0;
  absl::Span<const uint64_t> ids;
  // The optimizer state too.
  bool with_state = false;
  // The steps that the tensor has taken, before any that this is for. Rows expire by it.
  uint64_t steps = 0;
  // It comes from another shard, so its slots need only be held here.
  bool replayed = false;
  // Then: that shard's watermark().
  uint64_t watermark = 0;
  // Unless it is null, Apply sets to 1 the element of each id that it skips.
  uint8_t* skipped = nullptr;
  // As in Piece.
  std::optional<double> missing;
  bool presence = false;
};

// Thread-safe. Each block or row is read and changed under a lock, so none is ever seen torn.
class Tensor {
 public:
  enum class Start : uint8_t {
    kFresh,   // With its initial values. If the creator sends those, each block is lost until then.
    kLoaded,  // Empty, for Load.
    kLost,    // Nothing can be read but what is assigned from now on.
  };

  // How far a pass over the tensor has got.
  struct Cursor {
    size_t units_done = 0;
    uint32_t rows_left = UINT32_MAX;
    // That it has passed, for whoever shows progress.
    uint64_t bytes = 0;
  };

  // RESOURCE_EXHAUSTED if a dense parameter does not fit. `slots` must outlive the tensor.
  static absl::StatusOr<std::shared_ptr<Tensor>> Create(Spec spec, const OwnedSlots& slots,
                                                        MemoryBudget& budget, Start start);

  // The most bytes of a share with so many rows, or of all the blocks in `slots`.
  static uint64_t BytesNeeded(const Spec& spec, const SlotSet& slots, uint64_t rows);

  // What a shard spends on a tensor beside its data, with the copies that a cut or a change of the
  // catalog makes for a moment.
  static uint64_t BookkeepingBytes(const Spec& spec);

  virtual ~Tensor() { budget_.Return(bookkeeping_bytes_); }

  // The reference lasts as long as the tensor does.
  const Spec& spec() const { return *spec_.load(std::memory_order_acquire); }
  // Takes on a spec that StoresLike its own. Only reads may be under way.
  void Redefine(Spec next);
  const OwnedSlots& owned_slots() const { return slots_; }
  MemoryBudget& budget() const { return budget_; }
  uint64_t bytes() const { return arena_.charged(); }
  virtual uint64_t rows() const = 0;
  virtual bool lost() const = 0;
  // The most steps that any change has come after. Apply takes rows for expired by it, even for a
  // push that is late, so it makes no difference which of them have been freed.
  virtual uint64_t watermark() const { return 0; }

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

  // Of a table, as ScanRequest describes it. It stops once `ids` has more than `most`.
  virtual absl::Status Scan(const v1::ScanRequest& request, uint64_t steps, size_t most,
                            std::vector<uint64_t>& ids) const = 0;

  // Frees the rows of `slots` that have expired by `steps`, so that neither a later expiry nor a
  // step count that goes back brings one to life again.
  virtual void FreeExpired(const SlotSet& /*slots*/, uint64_t /*steps*/) {}
  // The step count goes back from `steps` to `next_steps`. This concerns the served slots alone:
  // rows that are on their way here expire as the shard that sends them says.
  virtual void Rewind(uint64_t /*steps*/, uint64_t /*next_steps*/) {}

  // Copies the next 1 MiB or so of what is in `slots`, which may be nothing, and returns its block.
  // Nothing at the end. A tensor that Inserts these pages, and takes each change made meanwhile in
  // its turn, ends up the same.
  virtual std::optional<uint32_t> CopyNext(Cursor& cursor, const SlotSet& slots,
                                           std::vector<std::byte>& page) const = 0;
  // Keeps what of a page is held here, in place of what it has.
  virtual absl::Status Insert(uint32_t block, Bytes page) = 0;

  // After a change of the ownership of slots, these make room for what is now held, find what is
  // lost of what is now served, and free the rest. Purge does a little, and returns whether more is
  // left.
  virtual absl::Status Widen() { return absl::OkStatus(); }
  virtual void Recount() {}
  virtual bool Purge(Cursor& cursor) = 0;

  void set_may_overdraw(bool may) { arena_.set_may_overdraw(may); }
  std::deque<Pages>& units() { return units_; }

 protected:
  Tensor(Spec spec, const OwnedSlots& slots, MemoryBudget& budget)
      : slots_(slots), budget_(budget), arena_(budget) {
    Redefine(std::move(spec));
  }

  bool Takes(const Selection& selection, uint32_t slot) const {
    return selection.replayed ? slots_.Holds(slot) : slots_.Serves(slot);
  }
  absl::Status WrongShard(std::string_view what, uint32_t slot) const;

  const OwnedSlots& slots_;
  MemoryBudget& budget_;
  Arena arena_;
  std::deque<Pages> units_;

 private:
  // Every spec that it has had, because a read or a save may still use an earlier one.
  std::vector<std::unique_ptr<const Spec>> specs_;
  std::atomic<const Spec*> spec_ = nullptr;
  uint64_t bookkeeping_bytes_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_TENSOR_H_
