// Passes over gradients and other raw arrays. Results are the same on every SIMD target.

#ifndef PARAMD_OPTIMIZER_GRADIENT_H_
#define PARAMD_OPTIMIZER_GRADIENT_H_

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "proto/base/bytes.h"
#include "proto/layout.h"
#include "proto/paramd.pb.h"

namespace paramd {

struct Norms {
  double l2 = 0;
  double l1 = 0;
};

// Whether no element is NaN or infinite, or has a square that overflows.
bool IsSafeGradient(v1::ElementType type, Bytes gradient);

// The same as a status, which names the tensor and the first bad value.
absl::Status CheckGradient(std::string_view name, v1::ElementType type, Bytes gradient);

// The norms of a safe gradient that is made of runs, each `length` elements long.
Norms NormsOf(v1::ElementType type, absl::Span<const std::byte* const> runs, size_t length);

inline Norms NormsOf(v1::ElementType type, const std::byte* gradient, size_t length) {
  return NormsOf(type, absl::MakeConstSpan(&gradient, 1), length);
}

// Adds `values` to `sum`. Integers wrap around.
void Add(v1::ElementType type, Bytes values, std::byte* sum);

void Fill(v1::ElementType type, double value, MutableBytes out);

// Marks the first of the rows that go to one place.
inline constexpr uint32_t kFirstRow = 1U << 31;

// Sums each row i of `rows`, in order, into row `places[i] & ~kFirstRow` of `sums`.
void SumRows(v1::ElementType type, size_t dim, const std::byte* rows,
             absl::Span<const uint32_t> places, std::byte* sums);

// Adds `scale` times each row i of `rows`, in order, to row `places[i] & ~kFirstRow` of `sums`,
// with one rounding. Only for floats.
void AddScaledRows(v1::ElementType type, size_t dim, double scale, const std::byte* rows,
                   absl::Span<const uint32_t> places, std::byte* sums);

// sum += scale * values
inline void AddScaled(v1::ElementType type, double scale, Bytes values, std::byte* sum) {
  AddScaledRows(type, values.size() / SizeOf(type), scale, values.data(), {0}, sum);
}

// Copies row `places[i] & ~kFirstRow` of `rows` to row i of `out`.
void GatherRows(size_t row_bytes, const std::byte* rows, absl::Span<const uint32_t> places,
                std::byte* out);

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_GRADIENT_H_
