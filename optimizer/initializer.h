#ifndef PARAMD_OPTIMIZER_INITIALIZER_H_
#define PARAMD_OPTIMIZER_INITIALIZER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "proto/base/bytes.h"
#include "proto/paramd.pb.h"

namespace paramd {

// A tensor's initial values: a pure function of the seed, the name, and the index or id.
//
// Rows that were never written are not stored, so these values are part of the stored format. They
// use only exactly rounded operations, and no library function that could change.
class Initializer {
 public:
  // Without `init`, every value is 0.
  static absl::StatusOr<Initializer> Create(const v1::Definition& definition);

  // The elements of a dense parameter from index `first` on.
  void FillBlock(uint64_t first, MutableBytes out) const;
  void FillRow(uint64_t id, MutableBytes out) const;

  enum class Distribution : uint8_t { kConstant, kUniform, kNormal };

 private:
  Initializer() = default;
  void Generate(uint64_t counter, MutableBytes out) const;

  v1::ElementType type_ = v1::FLOAT32;
  uint64_t key_ = 0;
  // A value is offset + spread * a draw from [0, 1) or N(0, 1).
  Distribution distribution_ = Distribution::kConstant;
  double offset_ = 0;
  double spread_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_INITIALIZER_H_
