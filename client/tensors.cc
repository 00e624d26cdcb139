#include "client/tensors.h"

namespace paramd {
namespace {

NewTensor Define(std::string name, v1::ElementType type, v1::OptimizerConfig optimizer) {
  NewTensor tensor;
  tensor.definition.set_name(std::move(name));
  tensor.definition.set_type(type);
  *tensor.definition.mutable_optimizer() = std::move(optimizer);
  return tensor;
}

}  // namespace

NewTensor Parameter(std::string name, const std::vector<uint64_t>& shape, Array values,
                    v1::OptimizerConfig optimizer) {
  NewTensor tensor = Define(std::move(name), values.type, std::move(optimizer));
  tensor.definition.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.values = values;
  return tensor;
}

NewTensor Parameter(std::string name, const std::vector<uint64_t>& shape, v1::Initializer init,
                    v1::OptimizerConfig optimizer, v1::ElementType type) {
  NewTensor tensor = Parameter(std::move(name), shape, Array(type, {}), std::move(optimizer));
  *tensor.definition.mutable_init() = std::move(init);
  return tensor;
}

NewTensor SharedName(std::string name, const v1::Definition& target) {
  NewTensor tensor{target};
  tensor.definition.set_name(std::move(name));
  tensor.definition.set_shares(target.name());
  tensor.definition.clear_optimizer();
  tensor.definition.clear_init();
  tensor.definition.clear_mode();
  tensor.definition.clear_admit_after();
  tensor.definition.clear_expire_after();
  return tensor;
}

NewTensor EmbeddingTable(std::string name, uint32_t dim, v1::OptimizerConfig optimizer,
                         std::optional<v1::Initializer> init, v1::ElementType type) {
  NewTensor tensor = Define(std::move(name), type, std::move(optimizer));
  tensor.definition.set_dim(dim);
  if (init) *tensor.definition.mutable_init() = *std::move(init);
  return tensor;
}

}  // namespace paramd
