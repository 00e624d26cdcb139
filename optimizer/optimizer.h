// An optimizer config, checked and ready to turn into steps. The daemon, the local updater and
// Paddle's C API all step through this class.

#ifndef PARAMD_OPTIMIZER_OPTIMIZER_H_
#define PARAMD_OPTIMIZER_OPTIMIZER_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "optimizer/gradient.h"
#include "optimizer/kernel.h"
#include "optimizer/rule.h"
#include "proto/paramd.pb.h"

namespace paramd {

// What one push means to one tensor.
struct StepParams {
  uint64_t step = 1;  // Counted from 1.
  uint64_t samples_before = 0;
  uint64_t samples = 1;
  // Replaces the config's rate and schedule.
  std::optional<double> lr;
  // Of the whole gradient. Read only if the optimizer clips by norm.
  Norms norms;
  // Multiplies the rate.
  double damping = 1;
  // Replaces the config's momentum and its schedule.
  std::optional<double> momentum;
};

// Immutable, and so thread-safe.
//
// The state of n weights is `StateBytes(n)` long: one array for each of `states()`, in order.
class Optimizer {
 public:
  // `row_length` is a table's dim, or the last dimension of a dense parameter. InvalidArgument
  // names the field that is wrong and the range that would work.
  static absl::StatusOr<Optimizer> Create(const v1::OptimizerConfig& config, v1::ElementType type,
                                          size_t row_length);

  bool trainable() const { return rule_.prepare != nullptr; }
  bool clips_by_norm() const { return config_.clip_norm() > 0 || config_.clip_l1_norm() > 0; }
  // Whether a step depends on how many samples it, or earlier ones, carried.
  bool needs_samples() const;
  absl::Span<const Rule::State> states() const { return rule_.states; }

  // Runs must start at a multiple of this many elements, and be a multiple of it long.
  size_t granule() const { return granule_; }
  // The length of one state array for so many weights, and so the offset of the next weight's
  // state.
  size_t ArrayBytes(size_t elements) const { return elements / granule_ * element_bytes_; }
  size_t StateBytes(size_t elements) const { return ArrayBytes(elements) * rule_.states.size(); }
  void ResetState(std::byte* state, size_t elements) const;

  // For a momentum that comes with a push.
  absl::Status CheckMomentum(double momentum) const;

  // The rate that the config states, before any schedule.
  double base_rate() const { return rule_.lr; }
  // The rate of a step, before CNTK's division by the sample count.
  double Rate(const StepParams& params) const;

  // The factor that brings a gradient with these norms within the clipping limits.
  double ClipScale(Norms norms) const;

  // Only for a trainable tensor.
  Step Prepare(const StepParams& params) const;

 private:
  Optimizer() = default;
  uint64_t StepClock(const StepParams& params) const;
  void SetMomentum(const StepParams& params, Moment& now) const;

  v1::OptimizerConfig config_;
  Rule rule_;
  v1::ElementType type_ = v1::FLOAT32;
  size_t element_bytes_ = 0;
  size_t granule_ = 1;
};

// For a rate that comes with a push, or from an operator.
absl::Status CheckRate(double lr);

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_OPTIMIZER_H_
