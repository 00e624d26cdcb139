#include "client/updater/config.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "optimizer/initializer.h"
#include "optimizer/optimizer.h"
#include "optimizer/spec.h"
#include "proto/limits.h"
#include "proto/net/address.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using Group = v1::UpdaterConfig::Group;

v1::OptimizerConfig OptimizerOf(const v1::UpdaterConfig& config, const Group& group) {
  if (group.frozen()) return {};
  v1::OptimizerConfig merged = config.optimizer();
  // Merging would append one list of intervals to the other.
  if (group.optimizer().lr_schedule().has_piecewise())
    merged.mutable_lr_schedule()->clear_piecewise();
  if (group.optimizer().momentum_schedule().has_piecewise())
    merged.mutable_momentum_schedule()->clear_piecewise();
  merged.MergeFrom(group.optimizer());
  return merged;
}

absl::Status Under(std::string_view path, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(path, ".", status.message()));
}

absl::Status CheckOptimizer(std::string_view path, const v1::OptimizerConfig& optimizer) {
  if (optimizer.rule_case() == v1::OptimizerConfig::RULE_NOT_SET) {
    return absl::InvalidArgumentError(absl::StrCat(path, " needs a rule, such as sgd or adam"));
  }
  return Under(path, Optimizer::Create(optimizer, v1::FLOAT32, 1).status());
}

absl::Status CheckGroup(const v1::UpdaterConfig& config, const Group& group) {
  if (group.pattern().empty()) return absl::InvalidArgumentError("pattern is missing");
  if (group.has_init()) {
    v1::Definition sample;
    sample.set_type(v1::FLOAT64);
    sample.mutable_shape()->Resize(2, 1);
    *sample.mutable_init() = group.init();
    RETURN_IF_ERROR(Within("init", Initializer::Create(sample).status()));
  }
  RETURN_IF_ERROR(Under("mode", CheckMode(group.mode())));
  if (!group.frozen()) return CheckOptimizer("optimizer", OptimizerOf(config, group));
  return group.has_optimizer()
             ? absl::InvalidArgumentError("frozen is set, so the group takes no optimizer")
             : absl::OkStatus();
}

}  // namespace

absl::Status CheckUpdaterConfig(const v1::UpdaterConfig& config) {
  RETURN_IF_ERROR(CheckRanges(config));
  if (!config.endpoint().empty())
    RETURN_IF_ERROR(Within("endpoint", Address::Parse(config.endpoint()).status()));
  if (config.has_job()) RETURN_IF_ERROR(Within("job", CheckPlainName("job", config.job())));
  RETURN_IF_ERROR(CheckOptimizer("optimizer", config.optimizer()));
  RETURN_IF_ERROR(Under("mode", CheckMode(config.mode())));
  RETURN_IF_ERROR(Within("rank", CheckRank(config.rank())));
  for (int i = 0; i < config.groups_size(); ++i) {
    RETURN_IF_ERROR(Under(absl::StrCat("groups[", i, "]"), CheckGroup(config, config.groups(i))));
  }
  return absl::OkStatus();
}

void Configure(const v1::UpdaterConfig& config, v1::Definition& definition) {
  const auto matching = std::ranges::find_if(config.groups(), [&](const Group& group) {
    return fnmatch(group.pattern().c_str(), definition.name().c_str(), 0) == 0;
  });
  const Group& group = matching == config.groups().end() ? Group::default_instance() : *matching;
  *definition.mutable_optimizer() = OptimizerOf(config, group);
  if (group.has_init()) *definition.mutable_init() = group.init();
  if (definition.has_dim()) {
    definition.set_admit_after(group.admit_after());
    definition.set_expire_after(group.expire_after());
  }
  if (!group.frozen()) *definition.mutable_mode() = group.has_mode() ? group.mode() : config.mode();
}

}  // namespace paramd
