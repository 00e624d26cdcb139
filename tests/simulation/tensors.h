#ifndef PARAMD_TESTS_SIMULATION_TENSORS_H_
#define PARAMD_TESTS_SIMULATION_TENSORS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/client.h"
#include "client/tensors.h"
#include "tests/simulation/model.h"
#include "tests/simulation/workload.h"

namespace paramd::sim {

// Some float64 tensors, as cells: what a History has of them, and how a client's arrays hold that.
class Tensors {
 public:
  struct Shape {
    std::string name;
    bool is_table = false;
    size_t cells = 0;
    // Cell i is element `i * stride + column`. For a table, `stride` is the dim.
    size_t stride = 1;
    size_t column = 0;
  };

  // Cells as a push takes them. The result of `input` is valid for as long as this is.
  struct Argument {
    Input input() const { return is_table ? Input(name, ids, values) : Input(name, values); }

    std::string name;
    bool is_table = false;
    std::vector<uint64_t> ids;
    std::vector<double> values;
  };

  explicit Tensors(std::vector<Shape> shapes) : shapes_(std::move(shapes)) {}

  // The two that every trainer pushes to, with the column of one.
  static Tensors SharedTable(size_t column) {
    return Tensors({{"shared.table", true, 8, kColumns, column}});
  }
  static Tensors SharedDense(size_t column) {
    return Tensors({{"shared.dense", false, 2, kColumns, column}});
  }

  const std::vector<Shape>& shapes() const { return shapes_; }

  // All weights are 0, as Create makes them.
  History::State Fresh() const;
  absl::Status Create(Client& client, const v1::Mode& mode = {}) const;
  // Passes over those that are gone.
  absl::Status Remove(Client& client) const;

  Argument ArgumentOf(size_t tensor, const Cells& cells) const;
  // With one pull. If there are `gradients`, it is a PushPull.
  absl::StatusOr<Cells> Read(Client& client, absl::Span<const Input> gradients = {},
                             const PushOptions& options = {}) const;

 private:
  std::vector<Shape> shapes_;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_TENSORS_H_
