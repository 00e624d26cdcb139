#ifndef PARAMD_OPTIMIZER_SPEC_H_
#define PARAMD_OPTIMIZER_SPEC_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "optimizer/initializer.h"
#include "optimizer/optimizer.h"
#include "proto/layout.h"
#include "proto/paramd.pb.h"

namespace paramd {

// Checks what the ranges of single fields cannot say. An error starts with the field.
absl::Status CheckMode(const v1::Mode& mode);

// Whether elements of the type can hold a Piece.missing.
absl::Status CheckMissing(v1::ElementType type, double missing);

// A checked definition, and everything that follows from it.
struct Spec {
  // InvalidArgument names the tensor, and the field or limit at fault.
  static absl::StatusOr<Spec> Create(v1::Definition definition);

  const std::string& name() const { return definition.name(); }
  // A second name holds nothing: its layout is that of an empty parameter.
  bool is_alias() const { return !definition.shares().empty(); }
  // Whether the creator has to send the first values.
  bool needs_values() const { return !definition.has_init() && layout.elements > 0; }
  // The weights and the optimizer state of so many elements.
  size_t StoredBytes(size_t elements) const {
    return (elements * layout.element_bytes) + optimizer.StateBytes(elements);
  }
  // A row of a table, in memory and in a state stream: its id, its weights and its optimizer state.
  // In block kCounts, an id that is not yet admitted, and a uint32 count. If rows expire, each ends
  // with the step that last wrote it.
  static constexpr uint32_t kCounts = 1;
  size_t StoredRowBytes(uint32_t block = 0) const {
    return sizeof(uint64_t) + (block == kCounts ? sizeof(uint32_t) : StoredBytes(layout.dim)) +
           (expires() ? sizeof(uint64_t) : 0);
  }
  bool expires() const { return definition.expire_after() > 0; }
  bool counts() const { return definition.admit_after() > 1; }
  // Whether a stored row is as if it had never been written, once the table has taken `steps`.
  bool HasExpired(Bytes row, uint64_t steps) const {
    if (!expires()) return false;
    return steps - std::min(steps, ReadUnaligned<uint64_t>(row.end() - sizeof(uint64_t))) >=
           definition.expire_after();
  }
  // A block's weights, and perhaps its optimizer state.
  size_t BlockBytes(uint64_t block, bool with_state) const {
    return with_state ? StoredBytes(layout.BlockElements(block)) : layout.BlockBytes(block);
  }

  // The same of a table's row.
  size_t RowBytes(bool with_state) const {
    return with_state ? StoredBytes(layout.dim) : layout.row_bytes();
  }

  const v1::Mode& mode() const { return definition.mode(); }
  // Whether its trainers wait for each other.
  bool has_team() const { return mode().kind() != v1::Mode::ASYNC; }

  // The spec that an alteration makes of this one.
  absl::StatusOr<Spec> Altered(const v1::Alteration& alteration) const;
  // Whether alterations can make `other` of this one. If not, the error says what differs.
  absl::Status CheckAlterableTo(const Spec& other) const;
  // Whether the pages of the two have the same arrays in the same places.
  bool StoresLike(const Spec& other) const;

  absl::Status CheckTrainable() const;
  // For a second name: whether it can be one for `target`.
  absl::Status CheckShares(const v1::Definition& target) const;
  // The DATA_LOSS for when a shard has lost its share.
  absl::Status LostError() const;

  // With defaults filled in, so that two which mean the same are equal.
  v1::Definition definition;
  Layout layout;
  Optimizer optimizer;
  Initializer initializer;
};

// Whether both definitions are valid, and alterations can make the second of the first.
bool IsAlterable(const v1::Definition& from, const v1::Definition& to);

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_SPEC_H_
