#include "tests/simulation/tensors.h"

#include "client/optimizers.h"
#include "proto/status_macros.h"

namespace paramd::sim {

History::State Tensors::Fresh() const {
  History::State state;
  for (const Shape& shape : shapes_) state.emplace_back().cells.resize(shape.cells);
  return state;
}

absl::Status Tensors::Create(Client& client, const v1::Mode& mode) const {
  std::vector<NewTensor> tensors;
  // The creator of a dense parameter sends its values, which takes a claim and several calls.
  std::deque<std::vector<double>> zeros;
  for (const Shape& shape : shapes_) {
    const size_t elements = shape.cells * shape.stride;
    tensors.push_back(
        shape.is_table
            ? EmbeddingTable(shape.name, shape.stride, SGD({.lr = 1}), Constant(0), v1::FLOAT64)
                  .In(mode)
            : Parameter(shape.name, {elements}, zeros.emplace_back(elements), SGD({.lr = 1}))
                  .In(mode));
  }
  return client.Create(tensors);
}

absl::Status Tensors::Remove(Client& client) const {
  for (const Shape& shape : shapes_) {
    if (absl::Status status = client.Remove(shape.name); !status.ok() && !absl::IsNotFound(status))
      return status;
  }
  return absl::OkStatus();
}

Tensors::Argument Tensors::ArgumentOf(size_t tensor, const Cells& cells) const {
  const Shape& shape = shapes_[tensor];
  Argument argument{shape.name, shape.is_table};
  for (size_t cell = 0; cell < shape.cells; ++cell) {
    if (shape.is_table && cells[cell] == 0) continue;
    argument.ids.push_back(cell);
    const size_t start = argument.values.size();
    argument.values.resize(start + shape.stride);
    argument.values[start + shape.column] = cells[cell];
  }
  return argument;
}

absl::StatusOr<Cells> Tensors::Read(Client& client, absl::Span<const Input> gradients,
                                    const PushOptions& options) const {
  std::deque<Argument> arrays;
  std::vector<Output> outputs;
  for (size_t tensor = 0; tensor < shapes_.size(); ++tensor) {
    Argument& array = arrays.emplace_back(ArgumentOf(tensor, Cells(shapes_[tensor].cells, 1)));
    outputs.push_back(array.is_table ? Output(array.name, array.ids, array.values)
                                     : Output(array.name, array.values));
  }
  RETURN_IF_ERROR(client.PushPull(gradients, outputs, options));
  Cells weights;
  for (size_t tensor = 0; const Shape& shape : shapes_) {
    for (size_t cell = 0; cell < shape.cells; ++cell)
      weights.push_back(arrays[tensor].values[(cell * shape.stride) + shape.column]);
    ++tensor;
  }
  return weights;
}

}  // namespace paramd::sim
