#include "optimizer/gradient.h"

#include <cmath>
#include <limits>
#include <type_traits>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/layout.h"
#include "proto/limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/gradient.cc"
#include "hwy/foreach_target.h"
#include "optimizer/kernel-inl.h"
#include "proto/base/messages.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::HWY_NAMESPACE {
namespace {

// Element i of a run always goes to accumulator i % kLanes, whatever the vector width.
template <typename T>
Norms ScaledNorms(absl::Span<const std::byte* const> runs, size_t length, double scale) {
  constexpr size_t kLanes = 16;
  double squares[kLanes] = {};
  double magnitudes[kLanes] = {};
  const auto take = [&](const std::byte* from, size_t count) HWY_ATTR {
    for (size_t lane = 0; lane < count; ++lane) {
      const double value = ReadUnaligned<T>(from + (lane * sizeof(T))) * scale;
      squares[lane] += value * value;
      magnitudes[lane] += std::abs(value);
    }
  };
  for (const std::byte* run : runs) {
    size_t i = 0;
    for (; i + kLanes <= length; i += kLanes) take(run + (i * sizeof(T)), kLanes);
    take(run + (i * sizeof(T)), length - i);
  }
  Norms norms;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    norms.l2 += squares[lane];
    norms.l1 += magnitudes[lane];
  }
  return {std::sqrt(norms.l2) / scale, norms.l1 / scale};
}

template <typename T>
HWY_INLINE void AddArrays(const std::byte* a, const std::byte* b, size_t length, std::byte* sum) {
  ForEachVector(hn::ScalableTag<T>(), length, [&](auto access, size_t offset) HWY_ATTR {
    access.Store(access.Load(a + offset) + access.Load(b + offset), sum + offset);
  });
}

template <typename T>
void SumRowsOf(size_t dim, const std::byte* rows, absl::Span<const uint32_t> places,
               std::byte* sums) {
  // Adding -0 changes no bit, so a first row needs no branch of its own.
  const std::vector<T> nothing(dim, static_cast<T>(-0.0));
  for (const uint32_t place : places) {
    std::byte* sum = sums + ((place & ~kFirstRow) * dim * sizeof(T));
    const std::byte* const bases[2] = {sum, AsBytes(nothing).data()};
    AddArrays<T>(bases[place / kFirstRow], rows, dim, sum);
    rows += dim * sizeof(T);
  }
}

template <typename T>
void AddScaledRowsOf(size_t dim, double scale, const std::byte* rows,
                     absl::Span<const uint32_t> places, std::byte* sums) {
  const hn::ScalableTag<T> d;
  const auto factor = hn::Set(d, static_cast<T>(scale));
  for (const uint32_t place : places) {
    std::byte* sum = sums + ((place & ~kFirstRow) * dim * sizeof(T));
    ForEachVector(d, dim, [&](auto access, size_t offset) HWY_ATTR {
      access.Store(Fma(factor, access.Load(rows + offset), access.Load(sum + offset)),
                   sum + offset);
    });
    rows += dim * sizeof(T);
  }
}

void AddScaledRowsOnTarget(bool wide, size_t dim, double scale, const std::byte* rows,
                           absl::Span<const uint32_t> places, std::byte* sums) {
  (wide ? AddScaledRowsOf<double> : AddScaledRowsOf<float>)(dim, scale, rows, places, sums);
}

bool IsSafeOnTarget(bool wide, Bytes gradient) {
  Largest largest(wide);
  ForEachVector(hn::ScalableTag<int32_t>(), gradient.size() / 4,
                [&](auto access, size_t offset)
                    HWY_ATTR { largest.Take(access.Load(gradient.data() + offset)); });
  return largest.IsSafe();
}

Norms NormsOnTarget(bool wide, absl::Span<const std::byte* const> runs, size_t length) {
  if (!wide) return ScaledNorms<float>(runs, length, 1);
  const Norms norms = ScaledNorms<double>(runs, length, 1);
  // No square overflows, but their sum can.
  return std::isfinite(norms.l2) ? norms : ScaledNorms<double>(runs, length, 0x1p-64);
}

void AddOnTarget(v1::ElementType type, Bytes values, std::byte* sum) {
  VisitType(type, [&]<typename T>(T) HWY_ATTR {
    AddArrays<T>(sum, values.data(), values.size() / sizeof(T), sum);
  });
}

void SumRowsOnTarget(v1::ElementType type, size_t dim, const std::byte* rows,
                     absl::Span<const uint32_t> places, std::byte* sums) {
  VisitType(type, [&]<typename T>(T) HWY_ATTR { SumRowsOf<T>(dim, rows, places, sums); });
}

void GatherRowsOnTarget(size_t row_bytes, const std::byte* rows, absl::Span<const uint32_t> places,
                        std::byte* out) {
  for (const uint32_t place : places) {
    const std::byte* row = rows + ((place & ~kFirstRow) * row_bytes);
    ForEachVector(hn::ScalableTag<uint32_t>(), row_bytes / 4,
                  [&](auto access, size_t offset)
                      HWY_ATTR { access.Store(access.Load(row + offset), out + offset); });
    out += row_bytes;
  }
}

}  // namespace
}  // namespace paramd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd {

HWY_EXPORT(IsSafeOnTarget);
HWY_EXPORT(NormsOnTarget);
HWY_EXPORT(AddOnTarget);
HWY_EXPORT(SumRowsOnTarget);
HWY_EXPORT(AddScaledRowsOnTarget);
HWY_EXPORT(GatherRowsOnTarget);

bool IsSafeGradient(v1::ElementType type, Bytes gradient) {
  return HWY_DYNAMIC_DISPATCH(IsSafeOnTarget)(type == v1::FLOAT64, gradient);
}

absl::Status CheckGradient(std::string_view name, v1::ElementType type, Bytes gradient) {
  if (IsSafeGradient(type, gradient)) return absl::OkStatus();
  while (gradient.size() > SizeOf(type) && IsSafeGradient(type, gradient.first(SizeOf(type)))) {
    gradient.remove_prefix(SizeOf(type));
  }
  const double value = type == v1::FLOAT64 ? ReadUnaligned<double>(gradient.data())
                                           : ReadUnaligned<float>(gradient.data());
  return absl::InvalidArgumentError(absl::StrFormat(
      "the gradient of %s holds %g; every element must be finite, and so must its square",
      Quoted(name), value));
}

Norms NormsOf(v1::ElementType type, absl::Span<const std::byte* const> runs, size_t length) {
  return HWY_DYNAMIC_DISPATCH(NormsOnTarget)(type == v1::FLOAT64, runs, length);
}

void Add(v1::ElementType type, Bytes values, std::byte* sum) {
  HWY_DYNAMIC_DISPATCH(AddOnTarget)(type, values, sum);
}

void Fill(v1::ElementType type, double value, MutableBytes out) {
  VisitType(type, [&]<typename T>(T) {
    for (size_t i = 0; i < out.size(); i += sizeof(T))
      WriteUnaligned(static_cast<T>(value), out.data() + i);
  });
}

void SumRows(v1::ElementType type, size_t dim, const std::byte* rows,
             absl::Span<const uint32_t> places, std::byte* sums) {
  HWY_DYNAMIC_DISPATCH(SumRowsOnTarget)(type, dim, rows, places, sums);
}

void AddScaledRows(v1::ElementType type, size_t dim, double scale, const std::byte* rows,
                   absl::Span<const uint32_t> places, std::byte* sums) {
  HWY_DYNAMIC_DISPATCH(AddScaledRowsOnTarget)(type == v1::FLOAT64, dim, scale, rows, places, sums);
}

void GatherRows(size_t row_bytes, const std::byte* rows, absl::Span<const uint32_t> places,
                std::byte* out) {
  HWY_DYNAMIC_DISPATCH(GatherRowsOnTarget)(row_bytes, rows, places, out);
}

}  // namespace paramd
#endif
