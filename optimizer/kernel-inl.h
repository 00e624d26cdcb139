// The loop around every rule, compiled once for each SIMD target.
//
// A rule is a struct with `kStates`, the number of its state arrays, and
//
//   template <class V> static V Update(const V* k, V g, V w, V* state);
//
// which updates the state and returns the new weights. `k` holds Step::k.

#if defined(PARAMD_OPTIMIZER_KERNEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PARAMD_OPTIMIZER_KERNEL_INL_H_
#undef PARAMD_OPTIMIZER_KERNEL_INL_H_
#else
#define PARAMD_OPTIMIZER_KERNEL_INL_H_
#endif

#include <cmath>
#include <cstdint>
#include <limits>

#include "hwy/highway.h"
#include "optimizer/kernel.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// a * b + c with one rounding, also on a CPU without the instruction.
template <class V>
HWY_INLINE V Fma(V a, V b, V c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  constexpr hn::DFromV<V> kTag;
  hn::TFromV<V> lanes[3][hn::MaxLanes(kTag)];
  hn::StoreU(a, kTag, lanes[0]);
  hn::StoreU(b, kTag, lanes[1]);
  hn::StoreU(c, kTag, lanes[2]);
  for (size_t i = 0; i < hn::Lanes(kTag); ++i) {
    lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  }
  return hn::LoadU(kTag, lanes[0]);
#endif
}

// Loads and stores one vector at any alignment: a whole one, or else its first `count` lanes.
template <class D, bool kWhole>
struct Access {
  using V = hn::Vec<D>;
  using T = hn::TFromD<D>;
  static constexpr hn::Repartition<uint8_t, D> kBytes{};

  HWY_INLINE V Load(const std::byte* from) const {
    if constexpr (kWhole) {
      return hn::BitCast(D(), hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(from)));
    } else if constexpr (HWY_MEM_OPS_MIGHT_FAULT) {
      return hn::BitCast(
          D(), hn::LoadN(kBytes, reinterpret_cast<const uint8_t*>(from), count * sizeof(T)));
    } else {
      return hn::LoadN(D(), reinterpret_cast<const T*>(from), count);
    }
  }

  HWY_INLINE void Store(V value, std::byte* to) const {
    if constexpr (kWhole) {
      hn::StoreU(hn::BitCast(kBytes, value), kBytes, reinterpret_cast<uint8_t*>(to));
    } else if constexpr (HWY_MEM_OPS_MIGHT_FAULT) {
      hn::StoreN(hn::BitCast(kBytes, value), kBytes, reinterpret_cast<uint8_t*>(to),
                 count * sizeof(T));
    } else {
      hn::StoreN(value, D(), reinterpret_cast<T*>(to), count);
    }
  }

  size_t count = 0;
};

// Calls `visit(access, byte offset)` for each vector of `length` elements. The tail is a vector
// too, so it is computed exactly as the body is.
template <class D, class Visitor>
HWY_INLINE void ForEachVector(D d, size_t length, const Visitor& visit) {
  constexpr size_t kSize = sizeof(hn::TFromD<D>);
  const size_t lanes = hn::Lanes(d);
  size_t i = 0;
  for (; i + lanes <= length; i += lanes) visit(Access<D, true>(), i * kSize);
  if (i < length) visit(Access<D, false>{length - i}, i * kSize);
}

// The largest magnitude among some floats. As integers, magnitudes keep their order, and NaN is
// above them all. Of a float64 it has the top 32 bits.
class Largest {
 public:
  HWY_INLINE explicit Largest(bool wide)
      : wide_(wide),
        mask_(hn::OddEven(hn::Set(D(), INT32_MAX), hn::Set(D(), wide ? 0 : INT32_MAX))),
        highest_(hn::Zero(D())) {}

  template <class V>
  HWY_INLINE void Take(V value) {
    highest_ = hn::Max(highest_, hn::BitCast(D(), value) & mask_);
  }
  HWY_INLINE int32_t Bits() const { return hn::ReduceMax(D(), highest_); }
  // Whether every square is finite.
  HWY_INLINE bool IsSafe() const {
    return Bits() < (wide_ ? (1023 + 512) << 20 : (127 + 64) << 23);
  }

 private:
  using D = hn::ScalableTag<int32_t>;

  bool wide_;
  hn::Vec<D> mask_, highest_;
};

// A Step's scalars as vectors, and what is done before and after every rule.
template <class D>
struct Scalars {
  using V = hn::Vec<D>;
  using T = hn::TFromD<D>;

  HWY_INLINE explicit Scalars(const Step& step)
      : scale(Broadcast(step.gradient_scale)),
        clip(Broadcast(step.clip_value > 0 ? step.clip_value : std::numeric_limits<T>::max())),
        decay(Broadcast(step.weight_decay)),
        shrink(Broadcast(step.shrink)),
        shapes(step.gradient_scale != 1 || step.clip_value > 0 || step.weight_decay != 0),
        shrinks(step.shrink > 0) {
    for (size_t i = 0; i < Step::kScalars; ++i) k[i] = Broadcast(step.k[i]);
  }

  static HWY_INLINE V Broadcast(double value) { return hn::Set(D(), static_cast<T>(value)); }

  HWY_INLINE V Shape(V g, V w) const {
    return shapes ? Fma(decay, w, hn::Clamp(g * scale, hn::Neg(clip), clip)) : g;
  }

  template <class A>
  HWY_INLINE void StoreWeights(A access, V w, const Run& run, size_t offset) const {
    if (shrinks) w = w - hn::Clamp(w, hn::Neg(shrink), shrink);
    access.Store(w, run.weights + offset);
    if (run.copy != nullptr) access.Store(w, run.copy + offset);
  }

  V k[Step::kScalars];
  V scale, clip, decay, shrink;
  bool shapes, shrinks;
};

template <class Rule, typename T>
void Elementwise(const Step& step, const Batch& batch) {
  using D = hn::ScalableTag<T>;
  const Scalars<D> scalars(step);
  const size_t stride = batch.state_stride;
  for (const Run run : batch.runs) {
    ForEachVector(D(), batch.length, [&](auto access, size_t offset) HWY_ATTR {
      hn::Vec<D> state[Rule::kStates + 1];
      for (int i = 0; i < Rule::kStates; ++i)
        state[i] = access.Load(run.state + (i * stride) + offset);
      const auto w = access.Load(run.weights + offset);
      const auto g = scalars.Shape(access.Load(run.gradient + offset), w);
      scalars.StoreWeights(access, Rule::Update(scalars.k, g, w, state), run, offset);
      for (int i = 0; i < Rule::kStates; ++i)
        access.Store(state[i], run.state + (i * stride) + offset);
    });
  }
}

// The kernel of a rule, for float64 if `wide` and else for float32.
template <class Rule>
Kernel KernelOf(bool wide) {
  return wide ? Elementwise<Rule, double> : Elementwise<Rule, float>;
}

}  // namespace paramd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
