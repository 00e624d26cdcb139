#include "tests/simulation/model.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "proto/status_macros.h"

namespace paramd::sim {
namespace {

Cells WeightsOf(const History::State& state) {
  Cells weights;
  for (const TensorModel& tensor : state) {
    for (const TensorModel::Cell& cell : tensor.cells) weights.push_back(cell.weight);
  }
  return weights;
}

absl::Status Mismatch(size_t cell, double found, absl::Span<const History::State> possible) {
  std::set<double> expected;
  for (const History::State& state : possible) expected.insert(WeightsOf(state)[cell]);
  const auto exactly = [](std::string* text, double value) {
    absl::StrAppendFormat(text, "%.17g", value);
  };
  return absl::InternalError(absl::StrFormat("cell %d is %.17g, and should be %s", cell, found,
                                             absl::StrJoin(expected, " or ", exactly)));
}

}  // namespace

void TensorModel::Write(const Cells& values, absl::FunctionRef<void(Cell&, double)> change) {
  for (size_t i = 0; i < cells.size(); ++i) {
    if (values[i] == 0) continue;
    change(cells[i], values[i]);
    cells[i].written = steps;
  }
  Expire();
}

void TensorModel::Expire() {
  for (Cell& cell : cells) {
    if (expire_after > 0 && steps >= cell.written + expire_after) cell = {};
  }
}

void TensorModel::Step(const Cells& gradients) {
  ++steps;
  Write(gradients, [&](Cell& cell, double gradient) {
    const double velocity = (momentum * cell.velocity) + gradient;
    cell.weight -= velocity;
    cell.velocity = momentum == 0 ? 0 : velocity;
  });
}

void TensorModel::Add(const Cells& values) {
  Write(values, [](Cell& cell, double value) { cell.weight += value; });
}

void TensorModel::Assign(const Cells& weights) {
  Write(weights, [](Cell& cell, double weight) { cell.weight = weight; });
}

void TensorModel::Delete(const Cells& chosen) {
  Write(chosen, [](Cell& cell, double /*value*/) { cell = {}; });
}

void TensorModel::Load(const Cells& weights, uint64_t new_steps) {
  steps = new_steps;
  Write(weights, [&](Cell& cell, double weight) { cell = {weight, momentum == 0 ? 0 : -weight}; });
}

void TensorModel::Alter(double new_momentum, uint64_t new_expire_after) {
  for (Cell& cell : cells) {
    if (new_momentum == 0) cell.velocity = 0;
    if (expire_after == 0) cell.written = steps;
  }
  momentum = new_momentum;
  expire_after = new_expire_after;
  Expire();
}

void History::Allow(State state) {
  for (size_t cell = 0; const double weight : WeightsOf(state)) ever_.emplace(cell++, weight);
  if (saving_ && snapshots_.contains(*saving_)) snapshots_[*saving_].push_back(state);
  if (std::ranges::count(possible_, state) == 0) possible_.push_back(std::move(state));
}

void History::Reset(State state) {
  // A cut may have fallen into the time that was blurred.
  if (saving_ && blurred_) snapshots_.erase(*saving_);
  possible_.clear();
  blurred_ = false;
  Allow(std::move(state));
}

void History::Attempt(const Operation& operation) {
  after_ = before_ = possible_;
  for (State& state : after_) {
    operation(state);
    Allow(state);
  }
}

void History::Resolve(bool applied) { possible_ = applied ? after_ : before_; }

void History::BeginSave(int snapshot) {
  saving_ = snapshot;
  snapshots_[snapshot] = possible_;
}

void History::EndSave(bool whole) {
  if (saving_ && (!whole || blurred_)) snapshots_.erase(*saving_);
  saving_.reset();
}

void History::Restore(int snapshot, bool certain) {
  const auto saved = snapshots_.find(snapshot);
  if (saved == snapshots_.end()) return Blur();
  if (certain) possible_.clear();
  for (const State& state : std::vector(saved->second)) Allow(state);
}

absl::Status History::ObserveEachCell(const Cells& weights) const {
  for (size_t cell = 0; cell < weights.size(); ++cell) {
    const auto has_it = [&](const State& state) { return WeightsOf(state)[cell] == weights[cell]; };
    // A push that was cut short counts as a step, so a row that it did not reach can expire.
    const bool expired = weights[cell] == 0 && cell < possible_[0][0].cells.size() &&
                         possible_[0][0].expire_after > 0;
    if (!expired && !(blurred_ ? ever_.contains({cell, weights[cell]})
                               : std::ranges::any_of(possible_, has_it)))
      return Mismatch(cell, weights[cell], possible_);
  }
  return absl::OkStatus();
}

absl::Status History::Observe(const Cells& weights) {
  if (blurred_) return ObserveEachCell(weights);
  const auto matches = [&](const State& state) { return WeightsOf(state) == weights; };
  if (std::ranges::any_of(possible_, matches)) {
    std::erase_if(possible_, std::not_fn(matches));
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(ObserveEachCell(weights));
  return absl::InternalError("the cells are not of one moment");
}

}  // namespace paramd::sim
