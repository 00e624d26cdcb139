#include "client/internal/calls/operands.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/change.h"
#include "optimizer/gradient.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

Bytes Join(Bytes first, Bytes second, Scratch& scratch) {
  const MutableBytes joined = scratch.Allocate(first.size() + second.size());
  std::ranges::copy(second, std::ranges::copy(first, joined.begin()).out);
  return joined;
}

absl::Status CheckIds(const Spec& spec, const std::optional<Ids>& ids) {
  if (ids.has_value() != spec.layout.is_table()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec.name()), ids ? " is a dense parameter, and takes no ids"
                                              : " is a table, and needs ids"));
  }
  if (ids && ids->size() > kMaxIds) {
    return absl::InvalidArgumentError(
        absl::StrCat("a call takes ", kMaxIds, " ids of a table at most"));
  }
  return absl::OkStatus();
}

// Folds a second input of the same tensor into the first.
absl::Status Fold(const Spec& spec, bool replaces, const Input& second, Ids& ids, Bytes& values,
                  Scratch& scratch) {
  // The two names may have been looked up either side of a removal.
  RETURN_IF_ERROR(CheckFit(spec, second));
  if (second.ids) {
    const Bytes joined = Join(AsBytes(ids), AsBytes(*second.ids), scratch);
    ids = {reinterpret_cast<const uint64_t*>(joined.data()), joined.size() / sizeof(uint64_t)};
    values = Join(values, second.values.bytes, scratch);
    return CheckFit(spec, ids, spec.layout.type, values.size());
  }
  if (replaces)
    return absl::InvalidArgumentError(absl::StrCat(Quoted(spec.name()), " is assigned twice"));
  const MutableBytes sum = scratch.Allocate(values.size());
  std::ranges::copy(values, sum.begin());
  Add(spec.layout.type, second.values.bytes, sum.data());
  values = sum;
  return absl::OkStatus();
}

void MergeRows(const Spec& spec, const Change& change, Operand& operand, Scratch& scratch) {
  if (operand.ids->unchanged() || change.deletes()) return;
  const Layout& layout = spec.layout;
  const size_t row_bytes = spec.RowBytes(change.loads());
  const MutableBytes rows = scratch.Allocate(operand.ids->ids().size() * row_bytes);
  if (change.replaces()) {
    operand.ids->KeepLast(row_bytes, operand.values.data(), rows.data());
  } else {
    operand.ids->Sum(layout.type, layout.dim, operand.values.data(), rows.data());
  }
  operand.values = rows;
}

}  // namespace

absl::Status CheckFit(const Spec& spec, const std::optional<Ids>& ids, v1::ElementType type,
                      size_t bytes, bool with_state) {
  const Layout& layout = spec.layout;
  RETURN_IF_ERROR(CheckIds(spec, ids));
  if (type != layout.type) {
    return absl::InvalidArgumentError(absl::StrFormat("%s holds %s, not %s", Quoted(spec.name()),
                                                      TypeName(layout.type), TypeName(type)));
  }
  const uint64_t dense =
      with_state ? spec.StoredBytes(layout.elements) / layout.element_bytes : layout.elements;
  const uint64_t elements =
      ids ? ids->size() * spec.RowBytes(with_state) / layout.element_bytes : dense;
  if (bytes == elements * layout.element_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%d elements were given for %s; %s %d", bytes / layout.element_bytes, Quoted(spec.name()),
      ids ? absl::StrFormat("%d rows of dim %d%s need", ids->size(), layout.dim,
                            with_state ? " with their state" : "")
          : absl::StrFormat("its shape %s%s needs", ShapeText(spec.definition),
                            with_state ? " with its state" : ""),
      elements));
}

absl::Status CheckFit(const Spec& spec, const Input& input, v1::PushRequest::Kind kind) {
  if (input.momentum)
    RETURN_IF_ERROR(Within(Quoted(spec.name()), spec.optimizer.CheckMomentum(*input.momentum)));
  if (input.absent)
    return kind == v1::PushRequest::GRADIENT ? spec.CheckTrainable() : absl::OkStatus();
  if (kind == v1::PushRequest::DELETE) return CheckIds(spec, input.ids);
  return CheckFit(spec, input.ids, input.values.type, input.values.bytes.size(), input.with_state);
}

absl::Status CheckFit(const Spec& spec, const Output& output) {
  if (output.missing || output.presence)
    RETURN_IF_ERROR(CheckIds(spec, output.ids.value_or(Ids())));
  if (output.missing) RETURN_IF_ERROR(CheckMissing(spec.layout.type, *output.missing));
  if (!output.presence)
    return CheckFit(spec, output.ids, output.values.type, output.values.bytes.size(),
                    output.with_state);
  if (output.ids && output.values.type == v1::UINT32 &&
      output.values.bytes.size() == output.ids->size() * sizeof(uint32_t))
    return absl::OkStatus();
  return absl::InvalidArgumentError("presence needs ids, and a uint32 for each");
}

absl::Status CheckFirstValues(const Spec& spec, const Array& values) {
  if (spec.needs_values()) return CheckFit(spec, std::nullopt, values.type, values.bytes.size());
  if (values.bytes.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(spec.name()), " takes no first values: it has an initializer, or no elements"));
}

absl::StatusOr<std::vector<Operand>> MakeOperands(v1::PushRequest::Kind kind,
                                                  absl::Span<const Input> inputs,
                                                  absl::Span<const Spec* const> specs,
                                                  Grouping grouping, Scratch& scratch) {
  const Change change{.kind = kind};
  std::vector<Operand> operands;
  std::vector<Ids> batches;
  absl::flat_hash_map<std::string_view, size_t> indexes(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].absent) continue;
    const auto [index, first] = indexes.try_emplace(specs[i]->name(), operands.size());
    if (first) {
      operands.push_back({.input = i, .values = inputs[i].values.bytes});
      batches.push_back(inputs[i].ids.value_or(Ids()));
    } else {
      RETURN_IF_ERROR(Fold(*specs[operands[index->second].input], change.replaces(), inputs[i],
                           batches[index->second], operands[index->second].values, scratch));
    }
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    Operand& operand = operands[i];
    const Spec& spec = *specs[operand.input];
    const Layout& layout = spec.layout;
    if (layout.is_table()) {
      operand.ids = &scratch.Distinct(batches[i], grouping.group_of_slot, grouping.groups);
      MergeRows(spec, change, operand, scratch);
    }
    if (!change.is_step()) continue;
    RETURN_IF_ERROR(spec.CheckTrainable());
    if (!spec.optimizer.clips_by_norm()) continue;
    operand.norms = layout.is_table()
                        ? operand.ids->NormsOfSums(layout.type, layout.dim, operand.values.data())
                        : NormsOf(layout.type, operand.values.data(), layout.elements);
  }
  return operands;
}

}  // namespace paramd::internal
