// Adagrad with one accumulator for each row, which takes the mean of the row's squares.

#include <cmath>

#include "optimizer/rule.h"
#include "proto/base/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimizer/rules/rowwise_adagrad.cc"
#include "hwy/foreach_target.h"
#include "optimizer/kernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace paramd::HWY_NAMESPACE {
namespace {

// Every target sums the squares in 128 bits, and so in the same order.
template <typename T>
void RowwiseAdagrad(const Step& step, const Batch& batch) {
  using Narrow = hn::Full128<T>;
  using Wide = hn::ScalableTag<T>;
  const Scalars<Narrow> narrow(step);
  const Scalars<Wide> wide(step);
  const size_t dim = step.row_length;
  const auto share = static_cast<T>(1 / static_cast<double>(dim));
  for (const Run run : batch.runs) {
    for (size_t row = 0; row * dim < batch.length; ++row) {
      const size_t start = row * dim * sizeof(T);
      const auto shaped = [&](const auto& scalars, auto access, size_t offset) HWY_ATTR {
        return scalars.Shape(access.Load(run.gradient + start + offset),
                             access.Load(run.weights + start + offset));
      };
      auto squares = hn::Zero(Narrow());
      ForEachVector(Narrow(), dim, [&](auto access, size_t offset) HWY_ATTR {
        const auto g = shaped(narrow, access, offset);
        squares = Fma(g * hn::Set(Narrow(), share), g, squares);
      });
      T sum = ReadUnaligned<T>(run.state + (row * sizeof(T)));
      T mean = 0;
      for (size_t lane = 0; lane < hn::Lanes(Narrow()); ++lane)
        mean += hn::ExtractLane(squares, lane);
      sum += mean;
      WriteUnaligned(sum, run.state + (row * sizeof(T)));
      const auto rate = hn::Set(Wide(), static_cast<T>(step.k[0]));
      const auto inverse = hn::Set(Wide(), 1 / (std::sqrt(sum) + static_cast<T>(step.k[1])));
      ForEachVector(Wide(), dim, [&](auto access, size_t offset) HWY_ATTR {
        const auto w = Fma(rate, shaped(wide, access, offset) * inverse,
                           access.Load(run.weights + start + offset));
        wide.StoreWeights(access, w, run, start + offset);
      });
    }
  }
}

Kernel RowwiseAdagradKernel(bool wide) {
  return wide ? RowwiseAdagrad<double> : RowwiseAdagrad<float>;
}

}  // namespace
}  // namespace paramd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paramd {

HWY_EXPORT(RowwiseAdagradKernel);

absl::StatusOr<Rule> MakeRowwiseAdagrad(const v1::OptimizerConfig& config) {
  const v1::Adagrad& adagrad = config.rowwise_adagrad();
  return Rule{.lr = adagrad.lr(),
              .weight_decay = adagrad.weight_decay(),
              .states = {{"sum", adagrad.initial_accumulator_value()}},
              .state_by_row = true,
              .prepare = [=](const Moment& now, Step& step) {
                step.kernel = HWY_DYNAMIC_DISPATCH(RowwiseAdagradKernel)(now.wide);
                step.k = {-now.rate, now.Positive(adagrad.eps())};
              }};
}

}  // namespace paramd
#endif
