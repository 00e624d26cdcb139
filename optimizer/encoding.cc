#include "optimizer/encoding.h"

#include <algorithm>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/encoding.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "hwy/highway.h"
#include "optimizer/kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
using Words = hn::ScalableTag<int32_t>;

// How to load and store as many narrow elements as `access` does floats.
template <typename Narrow, bool kWhole>
HWY_INLINE auto NarrowAccess(Access<Floats, kWhole> access) {
  return Access<hn::Rebind<hwy::MakeUnsigned<Narrow>, Floats>, kWhole>{access.count};
}

template <typename Narrow, class A>
HWY_INLINE auto LoadNarrow(A access, const std::byte* from) {
  return hn::BitCast(hn::Rebind<Narrow, Floats>(), NarrowAccess<Narrow>(access).Load(from));
}

template <typename Narrow, class A, class V>
HWY_INLINE void StoreNarrow(A access, V value, std::byte* to) {
  NarrowAccess<Narrow>(access).Store(
      hn::BitCast(hn::Rebind<hwy::MakeUnsigned<Narrow>, Floats>(), value), to);
}

template <typename Half>
bool EncodeHalves(Bytes plain, float limit, std::byte* out) {
  Largest largest(/*wide=*/false);
  ForEachVector(Floats(), plain.size() / 4, [&](auto access, size_t offset) HWY_ATTR {
    const auto value = access.Load(plain.data() + offset);
    largest.Take(value);
    StoreNarrow<Half>(access, hn::DemoteTo(hn::Rebind<Half, Floats>(), value), out + (offset / 2));
  });
  return largest.Bits() <= std::bit_cast<int32_t>(limit);
}

template <typename Half>
bool DecodeHalves(const std::byte* encoded, MutableBytes plain) {
  Largest largest(/*wide=*/false);
  ForEachVector(Floats(), plain.size() / 4, [&](auto access, size_t offset) HWY_ATTR {
    auto value = hn::PromoteTo(Floats(), LoadNarrow<Half>(access, encoded + (offset / 2)));
    if constexpr (std::is_same_v<Half, hwy::float16_t>) {
      // Without F16C, Highway widens what is not finite to a large number.
      value = hn::IfThenElse(hn::Abs(value) > hn::Set(Floats(), 65504), value * hn::Inf(Floats()),
                             value);
    }
    largest.Take(value);
    access.Store(value, plain.data() + offset);
  });
  return largest.IsSafe();
}

bool EncodeBytes(Bytes plain, std::byte* out, std::byte* residual) {
  constexpr size_t kGroupBytes = kScaleGroup * 4;
  for (size_t first = 0; first < plain.size(); first += kGroupBytes, out += 4 + kScaleGroup) {
    const size_t count = std::min(kGroupBytes, plain.size() - first) / 4;
    const auto sum = [&](auto access, size_t offset) HWY_ATTR {
      return access.Load(plain.data() + first + offset) + access.Load(residual + first + offset);
    };
    Largest largest(/*wide=*/false);
    ForEachVector(Floats(), count,
                  [&](auto access, size_t offset) HWY_ATTR { largest.Take(sum(access, offset)); });
    if (largest.Bits() > std::bit_cast<int32_t>(0x1p63F)) return false;
    const float scale = std::max(std::bit_cast<float>(largest.Bits()) / 127, 0x1p-120F);
    WriteUnaligned(scale, out);
    ForEachVector(Floats(), count, [&](auto access, size_t offset) HWY_ATTR {
      const auto value = sum(access, offset);
      const auto steps = hn::NearestInt(value * hn::Set(Floats(), 1 / scale));
      StoreNarrow<int8_t>(access, hn::DemoteTo(hn::Rebind<int8_t, Floats>(), steps),
                          out + 4 + (offset / 4));
      access.Store(value - (hn::ConvertTo(Floats(), steps) * hn::Set(Floats(), scale)),
                   residual + first + offset);
    });
  }
  return true;
}

bool DecodeBytes(const std::byte* encoded, MutableBytes plain) {
  constexpr size_t kGroupBytes = kScaleGroup * 4;
  Largest largest(/*wide=*/false);
  for (size_t first = 0; first < plain.size(); first += kGroupBytes, encoded += 4 + kScaleGroup) {
    const auto scale = hn::Set(Floats(), ReadUnaligned<float>(encoded));
    ForEachVector(
        Floats(), std::min(kGroupBytes, plain.size() - first) / 4,
        [&](auto access, size_t offset) HWY_ATTR {
          const auto value =
              hn::ConvertTo(
                  Floats(),
                  hn::PromoteTo(Words(), LoadNarrow<int8_t>(access, encoded + 4 + (offset / 4)))) *
              scale;
          largest.Take(value);
          access.Store(value, plain.data() + first + offset);
        });
  }
  return largest.IsSafe();
}

bool Copy(bool wide, const std::byte* from, MutableBytes plain) {
  Largest largest(wide);
  ForEachVector(Words(), plain.size() / 4, [&](auto access, size_t offset) HWY_ATTR {
    const auto value = access.Load(from + offset);
    largest.Take(value);
    access.Store(value, plain.data() + offset);
  });
  return largest.IsSafe();
}

bool EncodeOnTarget(v1::Encoding encoding, Bytes plain, std::byte* out, std::byte* residual) {
  if (encoding == v1::INT8) return EncodeBytes(plain, out, residual);
  return encoding == v1::FLOAT16 ? EncodeHalves<hwy::float16_t>(plain, 65504, out)
                                 : EncodeHalves<hwy::bfloat16_t>(plain, 0x1p63F, out);
}

bool DecodeOnTarget(v1::Encoding encoding, bool wide, const std::byte* encoded,
                    MutableBytes plain) {
  switch (encoding) {
    case v1::BFLOAT16:
      return DecodeHalves<hwy::bfloat16_t>(encoded, plain);
    case v1::FLOAT16:
      return DecodeHalves<hwy::float16_t>(encoded, plain);
    case v1::INT8:
      return DecodeBytes(encoded, plain);
    default:
      return Copy(wide, encoded, plain);
  }
}

}  // namespace
}  // namespace paramd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd {

HWY_EXPORT(EncodeOnTarget);
HWY_EXPORT(DecodeOnTarget);

size_t EncodedBytes(v1::Encoding encoding, size_t bytes) {
  if (encoding == v1::INT8)
    return (bytes / 4) + (4 * (((bytes / 4) + kScaleGroup - 1) / kScaleGroup));
  return encoding == v1::PLAIN ? bytes : bytes / 2;
}

bool Encode(v1::Encoding encoding, Bytes plain, std::byte* out, std::byte* residual) {
  return HWY_DYNAMIC_DISPATCH(EncodeOnTarget)(encoding, plain, out, residual);
}

bool Decode(v1::Encoding encoding, v1::ElementType type, const std::byte* encoded,
            MutableBytes plain) {
  return HWY_DYNAMIC_DISPATCH(DecodeOnTarget)(encoding, type == v1::FLOAT64, encoded, plain);
}

}  // namespace paramd
#endif
