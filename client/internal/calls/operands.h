// Checks what a caller gives against a tensor's definition, and reduces it to one operand for each
// tensor. The client and the local updater share this, and so refuse and sum alike.

#ifndef PARAMD_CLIENT_INTERNAL_CALLS_OPERANDS_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_OPERANDS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/internal/calls/scratch.h"
#include "client/tensors.h"
#include "optimizer/spec.h"

namespace paramd::internal {

// Whether the type, the size, and having ids or not, are right for the tensor.
absl::Status CheckFit(const Spec& spec, const std::optional<Ids>& ids, v1::ElementType type,
                      size_t bytes, bool with_state = false);

absl::Status CheckFit(const Spec& spec, const Input& input,
                      v1::PushRequest::Kind kind = v1::PushRequest::GRADIENT);
absl::Status CheckFit(const Spec& spec, const Output& output);

// Whether a new tensor comes with just the values that it needs.
absl::Status CheckFirstValues(const Spec& spec, const Array& values);

// All that a push has for one tensor.
struct Operand {
  // The index of its first input.
  size_t input = 0;
  // Null for a dense parameter.
  const DistinctIds* ids = nullptr;
  // The whole parameter, or a row for each of `ids`.
  Bytes values;
  // Of a gradient that is clipped by norm.
  Norms norms;
  v1::Encoding encoding = v1::PLAIN;
};

// How ids are to be grouped: by shard, or not at all.
struct Grouping {
  absl::Span<const uint32_t> group_of_slot;
  size_t groups = 1;
};

// Takes inputs that fit, each with its tensor's spec, and passes over absent ones. Sums repeated
// ids and tensors. It is for the caller to check the values of gradients.
absl::StatusOr<std::vector<Operand>> MakeOperands(v1::PushRequest::Kind kind,
                                                  absl::Span<const Input> inputs,
                                                  absl::Span<const Spec* const> specs,
                                                  Grouping grouping, Scratch& scratch);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_OPERANDS_H_
