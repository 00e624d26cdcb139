#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/internal/files/safetensors.h"
#include "client/internal/files/weights_file.h"
#include "optimizer/config.h"
#include "optimizer/spec.h"
#include "proto/base/cords.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// How much of the file is in memory at once, unless one dense parameter is larger.
constexpr uint64_t kRoundBytes = uint64_t{64} << 20;

// One parameter or table to import.
struct Item {
  v1::Definition definition;
  const Safetensors::Tensor* values = nullptr;
  // Null for a table whose rows are numbered from 0.
  const Safetensors::Tensor* ids = nullptr;
  bool exists = false;
  bool lost = false;
};

// The definition that a tensor has in the job, or in the file, or else the obvious one.
absl::StatusOr<v1::Definition> Define(const Safetensors& file, const std::string& name,
                                      const ImportOptions& options) {
  v1::Definition definition;
  if (const auto text = file.metadata.find(absl::StrCat(kDefinitionPrefix, name));
      text != file.metadata.end()) {
    RETURN_IF_ERROR(
        Within("the definition of " + Quoted(name), ParseText(text->second, definition)));
    definition.set_name(name);
    if (options.optimizer &&
        definition.optimizer().rule_case() != v1::OptimizerConfig::RULE_NOT_SET) {
      *definition.mutable_optimizer() = *options.optimizer;
    }
    return definition;
  }
  const Safetensors::Tensor& values = file.tensors.at(name);
  v1::OptimizerConfig optimizer;
  if (IsFloat(values.type)) optimizer = options.optimizer.value_or(SGD());
  if (values.shape.size() == 2 && file.tensors.contains(absl::StrCat(name, kIdsSuffix))) {
    const uint32_t dim = std::min<uint64_t>(values.shape[1], UINT32_MAX);
    return EmbeddingTable(name, dim, optimizer, std::nullopt, values.type).definition;
  }
  return Parameter(name, values.shape, Array(values.type, {}), optimizer).definition;
}

absl::Status CheckFit(const Item& item) {
  const v1::Definition& definition = item.definition;
  RETURN_IF_ERROR(Spec::Create(definition).status());
  const std::vector<uint64_t>& shape = item.values->shape;
  const bool fits = definition.has_dim() ? shape.size() == 2 && shape[1] == definition.dim()
                                         : std::ranges::equal(shape, definition.shape());
  if (!fits || item.values->type != definition.type()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %s %s, and the file has %s [%s]", Quoted(definition.name()),
                        TypeName(definition.type()), ShapeText(definition),
                        TypeName(item.values->type), absl::StrJoin(shape, ", ")));
  }
  if (item.ids != nullptr && (item.ids->shape != std::vector{shape[0]} ||
                              (item.ids->type != v1::INT64 && item.ids->type != v1::UINT64))) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the ids of %s must be I64 or U64, one for each of its %d rows",
                        Quoted(definition.name()), shape[0]));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Item>> Plan(const Safetensors& file,
                                       const std::vector<v1::TensorInfo>& present,
                                       const ImportOptions& options) {
  std::map<std::string_view, const v1::TensorInfo*> existing;
  for (const v1::TensorInfo& info : present) existing[info.definition().name()] = &info;
  std::vector<Item> items;
  std::set<const Safetensors::Tensor*> id_lists;
  // A table sorts before its ids.
  for (const auto& [name, values] : file.tensors) {
    if (id_lists.contains(&values)) continue;
    Item& item = items.emplace_back(Item{.values = &values});
    if (const auto found = existing.find(name); found != existing.end()) {
      item = {found->second->definition(), &values, nullptr, true, found->second->lost()};
    } else {
      ASSIGN_OR_RETURN(item.definition, Define(file, name, options));
    }
    const auto ids = file.tensors.find(absl::StrCat(name, kIdsSuffix));
    if (item.exists && !item.definition.has_dim()) {
      ASSIGN_OR_RETURN(const v1::Definition in_file, Define(file, name, options));
      if (in_file.has_dim()) {
        return absl::InvalidArgumentError(
            absl::StrCat(Quoted(name), " is a dense parameter, and the file has a table with ids"));
      }
    }
    if (item.definition.has_dim() && ids != file.tensors.end())
      id_lists.insert(item.ids = &ids->second);
    RETURN_IF_ERROR(CheckFit(item));
    // An export repeats a tensor's values under its second names.
    if (file.metadata.contains(absl::StrCat(kDefinitionPrefix, name))) {
      ASSIGN_OR_RETURN(const v1::Definition in_file, Define(file, name, options));
      if (file.tensors.contains(in_file.shares()) && in_file.shares() == item.definition.shares())
        items.pop_back();
    }
  }
  return items;
}

// Second names have a definition in the file, with or without a tensor.
absl::StatusOr<std::vector<NewTensor>> NewAliases(const Safetensors& file,
                                                  const std::vector<v1::TensorInfo>& present) {
  std::vector<NewTensor> aliases;
  for (const auto& [key, text] : file.metadata) {
    if (!key.starts_with(kDefinitionPrefix)) continue;
    const std::string name = key.substr(kDefinitionPrefix.size());
    ASSIGN_OR_RETURN(v1::Definition definition, Define(file, name, {}));
    const auto same_name = [&](const v1::TensorInfo& info) {
      return info.definition().name() == name;
    };
    if (file.tensors.contains(definition.shares()) && std::ranges::none_of(present, same_name)) {
      aliases.push_back({std::move(definition)});
    }
  }
  return aliases;
}

absl::Status ImportTable(Client& client, const Item& item, const OnBytes& on_bytes) {
  const v1::Definition& definition = item.definition;
  if (!item.exists) RETURN_IF_ERROR(client.Create({definition}));
  const uint64_t row_bytes = definition.dim() * SizeOf(definition.type());
  const uint64_t round = kRoundBytes / (row_bytes + sizeof(uint64_t));
  Buffer buffer;
  for (uint64_t first = 0; first < item.values->shape[0]; first += round) {
    std::vector<uint64_t> ids(std::min(round, item.values->shape[0] - first));
    std::iota(ids.begin(), ids.end(), first);
    if (item.ids != nullptr) RETURN_IF_ERROR(item.ids->Read(first, AsMutableBytes(ids)));
    const MutableBytes rows = buffer.Reserve(ids.size() * row_bytes);
    RETURN_IF_ERROR(item.values->Read(first * definition.dim(), rows));
    RETURN_IF_ERROR(client.Assign(definition.name(), ids, {definition.type(), rows}));
    RETURN_IF_ERROR(on_bytes(rows.size()));
  }
  return item.lost ? client.AcceptLoss(definition.name()) : absl::OkStatus();
}

absl::Status ImportDense(Client& client, absl::Span<const Item* const> items,
                         const OnBytes& on_bytes) {
  std::vector<Buffer> buffers;
  std::vector<NewTensor> created;
  std::vector<Input> assigned;
  std::vector<Input> tied;
  for (const Item* item : items) {
    const v1::Definition& definition = item->definition;
    const Buffer& buffer =
        buffers.emplace_back(item->values->elements() * SizeOf(definition.type()));
    RETURN_IF_ERROR(item->values->Read(0, {buffer.data(), buffer.size()}));
    const Array values(definition.type(), {buffer.data(), buffer.size()});
    const bool comes_with_creation = !item->exists && !definition.has_init();
    if (!item->exists) created.push_back({definition, comes_with_creation ? values : Array()});
    if (!comes_with_creation)
      (definition.shares().empty() ? assigned : tied).emplace_back(definition.name(), values);
    RETURN_IF_ERROR(on_bytes(buffer.size()));
  }
  if (!created.empty()) RETURN_IF_ERROR(client.Create(created));
  // A file may hold tied weights under both of their names, which one push cannot assign.
  for (const Input& input : tied) RETURN_IF_ERROR(client.Assign({input}));
  return client.Assign(assigned);
}

absl::Status Write(Client& client, const std::vector<Item>& items,
                   const std::vector<NewTensor>& aliases, const OnBytes& on_bytes) {
  std::vector<const Item*> round;
  uint64_t bytes = 0;
  for (const Item& item : items) {
    if (item.definition.has_dim()) {
      RETURN_IF_ERROR(ImportTable(client, item, on_bytes));
      continue;
    }
    round.push_back(&item);
    bytes += item.values->elements() * SizeOf(item.definition.type());
    if (bytes < kRoundBytes) continue;
    RETURN_IF_ERROR(ImportDense(client, std::exchange(round, {}), on_bytes));
    bytes = 0;
  }
  RETURN_IF_ERROR(ImportDense(client, round, on_bytes));
  if (!aliases.empty()) RETURN_IF_ERROR(client.Create(aliases));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> ImportWeights(Client& client, const Safetensors& file,
                                  const ImportOptions& options, const OnBytes& on_bytes) {
  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> present, client.List());
  ASSIGN_OR_RETURN(const std::vector<Item> items, Plan(file, present, options));
  ASSIGN_OR_RETURN(const std::vector<NewTensor> aliases, NewAliases(file, present));
  std::vector<std::string> overwritten;
  for (const Item& item : items) {
    if (item.exists) overwritten.push_back(item.definition.name());
  }
  if (!overwritten.empty() && options.confirm) RETURN_IF_ERROR(options.confirm(overwritten));

  RETURN_IF_ERROR(Within("the import stopped part way, and can be run again",
                         Write(client, items, aliases, on_bytes)));
  return static_cast<int>(items.size());
}

}  // namespace paramd::internal
