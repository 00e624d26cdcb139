#include "optimizer/spec.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/config.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

absl::Status CheckShape(const v1::Definition& definition) {
  if (!v1::ElementType_IsValid(definition.type())) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no element type ", static_cast<int>(definition.type())));
  }
  if (definition.dim() != 0 && !definition.shape().empty()) {
    return absl::InvalidArgumentError("a table has a dim and a dense parameter a shape, not both");
  }
  if (definition.has_dim() && (definition.dim() == 0 || definition.dim() > kMaxDim)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("dim is %d; it must be in [1, %d]", definition.dim(), kMaxDim));
  }
  if ((definition.admit_after() > 0 || definition.expire_after() > 0) &&
      (!definition.has_dim() ||
       definition.optimizer().rule_case() == v1::OptimizerConfig::RULE_NOT_SET)) {
    return absl::InvalidArgumentError(
        "admit_after and expire_after are for a table with an optimizer");
  }
  if (definition.shape_size() > kMaxRank) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the shape has %d dimensions; the limit is %d", definition.shape_size(), kMaxRank));
  }
  absl::uint128 bytes = SizeOf(definition.type());
  for (const uint64_t extent : definition.shape()) {
    bytes *= std::max<uint64_t>(extent, 1);
    if (bytes > kMaxTensorBytes) {
      return absl::InvalidArgumentError(absl::StrFormat("the shape %s is past the limit of %s",
                                                        ShapeText(definition),
                                                        HumanBytes(kMaxTensorBytes)));
    }
  }
  return absl::OkStatus();
}

// A mode that changes nothing is left out, so that two which mean the same are equal.
absl::Status SettleMode(v1::Definition& definition) {
  const v1::Mode& mode = definition.mode();
  if (const absl::Status checked = CheckMode(mode); !checked.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("mode.", checked.message()));
  }
  if (mode.kind() == v1::Mode::ASYNC && mode.on_stale() == v1::Mode::APPLY) {
    definition.clear_mode();
  } else if (definition.optimizer().rule_case() == v1::OptimizerConfig::RULE_NOT_SET) {
    return absl::InvalidArgumentError("a mode is for gradients, and so needs an optimizer");
  } else {
    FillDefaults(*definition.mutable_mode());
  }
  return absl::OkStatus();
}

absl::StatusOr<Spec> Build(v1::Definition definition) {
  if (definition.ByteSizeLong() > kMaxDefinitionBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the definition is past the limit of ", HumanBytes(kMaxDefinitionBytes)));
  }
  RETURN_IF_ERROR(CheckShape(definition));
  RETURN_IF_ERROR(CheckRanges(definition));
  const bool alias = !definition.shares().empty();
  if (alias && (definition.has_init() || definition.optimizer().ByteSizeLong() > 0 ||
                definition.shares() == definition.name())) {
    return absl::InvalidArgumentError(
        "a second name shares another tensor, and has no optimizer or initializer of its own");
  }
  if (definition.has_dim() && !definition.has_init() && !alias) {
    v1::Initializer& init = *definition.mutable_init();
    if (IsFloat(definition.type())) {
      init.mutable_gaussian();
    } else {
      init.mutable_constant();
    }
  }
  FillDefaults(*definition.mutable_optimizer());
  if (definition.has_init()) FillDefaults(*definition.mutable_init());
  if (alias) definition.clear_optimizer();
  RETURN_IF_ERROR(SettleMode(definition));

  const size_t row_length =
      definition.shape().empty() ? definition.dim() : *definition.shape().rbegin();
  ASSIGN_OR_RETURN(Optimizer optimizer,
                   Optimizer::Create(definition.optimizer(), definition.type(), row_length));
  const size_t granule = optimizer.granule();
  if (granule > kMaxDim) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the last dimension is %d; an optimizer by rows takes up to %d", granule, kMaxDim));
  }
  const absl::StatusOr<Initializer> initializer = Initializer::Create(definition);
  RETURN_IF_ERROR(Within("init", initializer.status()));
  Layout layout(definition, kBlockBytes / SizeOf(definition.type()) / granule * granule);
  if (alias) layout.elements = layout.dim = 0;
  return Spec{std::move(definition), layout, std::move(optimizer), *initializer};
}

}  // namespace

absl::Status CheckMode(const v1::Mode& mode) {
  const bool async = mode.kind() == v1::Mode::ASYNC;
  const bool sync = mode.kind() == v1::Mode::SYNC;
  const std::initializer_list<std::pair<bool, std::string_view>> mistakes = {
      {!sync && mode.reduction() != v1::Mode::MEAN, "reduction goes only with SYNC"},
      {!sync && mode.quorum() > 0, "quorum goes only with SYNC"},
      {async && mode.trainers() > 0, "trainers goes only with SYNC and BOUNDED"},
      {!async && mode.on_stale() != v1::Mode::APPLY, "on_stale goes only with ASYNC"},
      {mode.staleness() > 0 && mode.kind() != v1::Mode::BOUNDED &&
           mode.on_stale() == v1::Mode::APPLY,
       "staleness needs BOUNDED, or an on_stale of DROP or DAMP"},
      {mode.trainers() > 0 && mode.quorum() > mode.trainers(),
       "quorum must not be above trainers"}};
  for (const auto& [made, message] : mistakes) {
    if (made) return absl::InvalidArgumentError(message);
  }
  return CheckRange("trainers", mode.trainers(), absl::StrCat("[0, ", kMaxRanks, "]"));
}

absl::Status CheckMissing(v1::ElementType type, double missing) {
  bool fits = true;
  VisitType(type, [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    if (Limits::is_integer) {
      fits = missing == std::trunc(missing) && missing >= static_cast<double>(Limits::min()) &&
             missing < std::ldexp(1.0, Limits::digits);
    } else {
      fits = !std::isfinite(missing) || std::abs(missing) <= static_cast<double>(Limits::max());
    }
  });
  return fits ? absl::OkStatus()
              : absl::InvalidArgumentError(absl::StrFormat("missing is %g, which %s cannot hold",
                                                           missing, TypeName(type)));
}

absl::StatusOr<Spec> Spec::Create(v1::Definition definition) {
  RETURN_IF_ERROR(CheckTensorName(definition.name()));
  const std::string quoted = Quoted(definition.name());
  absl::StatusOr<Spec> spec = Build(std::move(definition));
  RETURN_IF_ERROR(Within(quoted, spec.status()));
  return spec;
}

absl::StatusOr<Spec> Spec::Altered(const v1::Alteration& alteration) const {
  if (alteration.has_init() && !layout.is_table()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(name()), " is a dense parameter, which has had its first values"));
  }
  v1::Definition next = definition;
  if (alteration.has_optimizer()) *next.mutable_optimizer() = alteration.optimizer();
  if (alteration.has_mode()) *next.mutable_mode() = alteration.mode();
  if (alteration.has_expire_after()) next.set_expire_after(alteration.expire_after());
  if (alteration.has_init()) *next.mutable_init() = alteration.init();
  ASSIGN_OR_RETURN(Spec altered, Create(std::move(next)));
  RETURN_IF_ERROR(CheckAlterableTo(altered));
  return altered;
}

absl::Status Spec::CheckAlterableTo(const Spec& other) const {
  const auto fixed_part = [](v1::Definition whole) {
    whole.clear_optimizer();
    whole.clear_mode();
    whole.clear_expire_after();
    if (whole.has_dim()) whole.clear_init();
    return whole;
  };
  const std::string differences = Differences(fixed_part(definition), fixed_part(other.definition));
  if (!differences.empty()) return absl::FailedPreconditionError(differences);
  if (layout.blocks() <= 1 && other.layout.blocks() <= 1) return absl::OkStatus();
  if (layout.block_elements == other.layout.block_elements) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      Quoted(name()),
      " would be cut into other blocks, because only one of the two optimizers keeps its state by "
      "row. Export the job, and import it into another with the new optimizer"));
}

bool IsAlterable(const v1::Definition& from, const v1::Definition& to) {
  const absl::StatusOr<Spec> before = Spec::Create(from);
  const absl::StatusOr<Spec> after = Spec::Create(to);
  return before.ok() && after.ok() && before->CheckAlterableTo(*after).ok();
}

bool Spec::StoresLike(const Spec& other) const {
  return expires() == other.expires() && optimizer.granule() == other.optimizer.granule() &&
         std::ranges::equal(optimizer.states(), other.optimizer.states(), {}, &Rule::State::name,
                            &Rule::State::name);
}

absl::Status Spec::CheckTrainable() const {
  if (optimizer.trainable()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(name()), " is not trainable: it has no optimizer, and takes no gradient"));
}

absl::Status Spec::CheckShares(const v1::Definition& target) const {
  if (!target.shares().empty()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s cannot share %s, which is itself a second name for %s", Quoted(name()),
                        Quoted(target.name()), Quoted(target.shares())));
  }
  if (definition.type() == target.type() && ShapeText(definition) == ShapeText(target))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %s %s, and so cannot share %s, which is %s %s", Quoted(name()),
                      TypeName(definition.type()), ShapeText(definition), Quoted(target.name()),
                      TypeName(target.type()), ShapeText(target)));
}

absl::Status Spec::LostError() const {
  return absl::DataLossError(absl::StrFormat(
      "a shard has lost its share of %s, and has no snapshot of it; restore it, %s or remove it",
      Quoted(name()), layout.is_table() ? "import it" : "assign it"));
}

}  // namespace paramd
