#include "optimizer/optimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/config.h"
#include "optimizer/schedule.h"
#include "proto/layout.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

absl::Status CheckSchedule(std::string_view field, const v1::Schedule& schedule) {
  if (!schedule.has_piecewise() || !schedule.piecewise().intervals().empty()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(field, ".piecewise needs at least one interval"));
}

// Checks what the ranges of single fields cannot say.
absl::Status CheckCombination(const v1::OptimizerConfig& config, const Rule& rule) {
  if (config.has_paddle() && !rule.has_paddle_form) {
    return absl::InvalidArgumentError("paddle goes only with sgd, adagrad, adadelta and adam");
  }
  if (config.has_cntk() && !rule.has_cntk_form) {
    return absl::InvalidArgumentError("cntk goes only with sgd and adam");
  }
  RETURN_IF_ERROR(CheckSchedule("lr_schedule", config.lr_schedule()));
  if (!config.has_momentum_schedule()) return absl::OkStatus();
  if (!rule.momentum) {
    return absl::InvalidArgumentError(
        "momentum_schedule is set, but the optimizer has no momentum");
  }
  const double highest = HighestValue(config.momentum_schedule(), *rule.momentum);
  if (config.cntk().momentum_time_constant() == 0 && highest >= 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("momentum_schedule reaches %g; it must stay in [0, 1)", highest));
  }
  return CheckSchedule("momentum_schedule", config.momentum_schedule());
}

double ScaleTo(double norm, double limit) { return limit > 0 && norm > limit ? limit / norm : 1; }

}  // namespace

absl::StatusOr<Optimizer> Optimizer::Create(const v1::OptimizerConfig& config, v1::ElementType type,
                                            size_t row_length) {
  RETURN_IF_ERROR(CheckRanges(config));
  Optimizer optimizer;
  ASSIGN_OR_RETURN(optimizer.rule_, MakeRule(config));
  RETURN_IF_ERROR(CheckCombination(config, optimizer.rule_));
  if (optimizer.trainable() && !IsFloat(type)) {
    return absl::InvalidArgumentError(absl::StrCat(
        TypeName(type), " has no gradient step: use float32 or float64, or no optimizer"));
  }
  optimizer.config_ = config;
  optimizer.type_ = type;
  optimizer.element_bytes_ = SizeOf(type);
  if (optimizer.rule_.state_by_row) optimizer.granule_ = std::max<size_t>(row_length, 1);
  return optimizer;
}

bool Optimizer::needs_samples() const {
  return config_.has_cntk() || config_.lr_schedule().clock() == v1::Schedule::SAMPLES ||
         config_.momentum_schedule().clock() == v1::Schedule::SAMPLES;
}

void Optimizer::ResetState(std::byte* state, size_t elements) const {
  for (const Rule::State& array : rule_.states) {
    Fill(type_, array.initial, {state, ArrayBytes(elements)});
    state += ArrayBytes(elements);
  }
}

uint64_t Optimizer::StepClock(const StepParams& params) const {
  return params.step - (config_.has_paddle() ? 0 : 1);
}

double Optimizer::Rate(const StepParams& params) const {
  const uint64_t before = params.step - 1;
  const double rate = params.lr ? *params.lr
                                : ScheduledValue(config_.lr_schedule(), rule_.lr, StepClock(params),
                                                 params.samples_before);
  return rate * params.damping * config_.lr_multiplier() /
         (1 + (config_.lr_decay() * static_cast<double>(before)));
}

absl::Status Optimizer::CheckMomentum(double momentum) const {
  const auto averages = [](const Rule::State& state) {
    return state.name == "momentum_buffer" || state.name == "exp_avg";
  };
  if (config_.has_cntk() || std::ranges::none_of(rule_.states, averages)) {
    return absl::InvalidArgumentError(
        "a push can bring a momentum only for an optimizer that has one, outside CNTK's "
        "convention");
  }
  return CheckRange("momentum", momentum, "[0, 1)");
}

void Optimizer::SetMomentum(const StepParams& params, Moment& now) const {
  const v1::CntkConvention& cntk = config_.cntk();
  const bool timed = cntk.momentum_time_constant() > 0;
  now.momentum = ScheduledValue(config_.momentum_schedule(),
                                timed ? cntk.momentum_time_constant() : rule_.momentum.value_or(0),
                                StepClock(params), params.samples_before);
  if (params.momentum) now.momentum = *params.momentum;
  if (!config_.has_cntk()) return;
  if (timed) {
    now.momentum = now.momentum > 0 ? std::exp(-now.samples / now.momentum) : 0;
  } else if (cntk.momentum_unit() == v1::CntkConvention::PER_SAMPLE) {
    now.momentum = std::pow(now.momentum, now.samples);
  }
  if (cntk.unit_gain()) now.gain = 1 - now.momentum;
}

double Optimizer::ClipScale(Norms norms) const {
  return std::min(ScaleTo(norms.l2, config_.clip_norm()),
                  ScaleTo(norms.l1, config_.clip_l1_norm()));
}

Step Optimizer::Prepare(const StepParams& params) const {
  Moment now{.wide = type_ == v1::FLOAT64,
             .t = static_cast<double>(params.step),
             .samples = static_cast<double>(params.samples),
             .rate = Rate(params)};
  if (config_.cntk().lr_unit() == v1::CntkConvention::PER_MINIBATCH) now.rate /= now.samples;
  SetMomentum(params, now);

  const double scale = ClipScale(params.norms);
  Step step{.gradient_scale = config_.maximize() ? -scale : scale,
            .clip_value = config_.clip_value(),
            .weight_decay = rule_.weight_decay * config_.weight_decay_multiplier(),
            .shrink = now.rate * config_.l1(),
            .row_length = granule_};
  rule_.prepare(now, step);
  return step;
}

absl::Status CheckRate(double lr) { return CheckRange("lr", lr, "[0, inf)"); }

}  // namespace paramd
