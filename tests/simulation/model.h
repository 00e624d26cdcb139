#ifndef PARAMD_TESTS_SIMULATION_MODEL_H_
#define PARAMD_TESTS_SIMULATION_MODEL_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace paramd::sim {

// A number for each cell of a tensor. An operation leaves out the cells whose number is 0.
using Cells = std::vector<double>;

// A tensor under SGD with a rate of 1, by the formulas of the manual. A cell is a row of a table,
// or an element of a dense parameter.
//
// Gradients are random whole numbers, so the weights show which pushes they have, and how often.
// Momentum makes them show the order too.
struct TensorModel {
  struct Cell {
    bool operator==(const Cell&) const = default;

    double weight = 0;
    double velocity = 0;
    // The step count when it was last written.
    uint64_t written = 0;
  };

  bool operator==(const TensorModel&) const = default;

  void Step(const Cells& gradients);
  void Add(const Cells& values);
  void Assign(const Cells& weights);
  void Delete(const Cells& chosen);
  // As AssignState, with each velocity the negative of its weight.
  void Load(const Cells& weights, uint64_t new_steps);
  void Alter(double new_momentum, uint64_t new_expire_after);

  std::vector<Cell> cells;
  double momentum = 0;
  uint64_t expire_after = 0;
  uint64_t steps = 0;

 private:
  void Write(const Cells& values, absl::FunctionRef<void(Cell&, double)> change);
  void Expire();
};

// What some tensors that only one trainer changes can hold, given all that it was told.
//
// Usually that is one state. A call whose outcome is open makes it two, and a restore brings back
// those of the time of a save. After a loss, or a push that was cut short, the history is blurred:
// each cell then has some value that it has had before, and the cells need not be of one moment.
class History {
 public:
  using State = std::vector<TensorModel>;
  using Operation = std::function<void(State&)>;

  explicit History(State first) { Reset(std::move(first)); }

  // The tensors are known to hold just this.
  void Reset(State state);
  // An operation is sent, and may take effect from now on.
  void Attempt(const Operation& operation);
  // It is known to have taken effect, or never to.
  void Resolve(bool applied);

  // A save takes its cut between these two calls.
  void BeginSave(int snapshot);
  void EndSave(bool whole);
  // Unless the restore is `certain`, the present states stay possible too.
  void Restore(int snapshot, bool certain);

  void Blur() { blurred_ = true; }
  bool blurred() const { return blurred_; }
  const std::vector<State>& possible() const { return possible_; }

  // Keeps the states that have these weights, one tensor after another. An error if none has.
  absl::Status Observe(const Cells& weights);
  // For a trainer that has died during an operation: each cell is of some possible state.
  absl::Status ObserveEachCell(const Cells& weights) const;

 private:
  void Allow(State state);

  std::vector<State> possible_;
  // Before and after the latest operation.
  std::vector<State> before_;
  std::vector<State> after_;
  bool blurred_ = false;
  // Each cell's index, with each weight that it may ever have had.
  std::set<std::pair<size_t, double>> ever_;
  // A snapshot that is not here may hold anything that a blurred history can.
  std::map<int, std::vector<State>> snapshots_;
  std::optional<int> saving_;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_MODEL_H_
