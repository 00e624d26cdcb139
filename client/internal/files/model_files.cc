#include "client/internal/files/model_files.h"

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// By file, the names of its tensors.
using Index = std::map<std::string, std::set<std::string>>;

absl::StatusOr<Index> ParseIndex(const std::string& text) {
  const auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) return absl::InvalidArgumentError("it is not valid JSON");
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || map->empty())
    return absl::InvalidArgumentError(
        "it has no \"weight_map\", so it is no index of safetensors files");
  Index index;
  for (const auto& [name, file] : map->items()) {
    // An index that came with a download must not reach other files of this machine.
    if (!file.is_string() || absl::StrContains(file.get<std::string>(), '/'))
      return absl::InvalidArgumentError(absl::StrCat(
          "the file of ", Quoted(name), " must be a name in the index's own directory"));
    index[file.get<std::string>()].insert(name);
  }
  return index;
}

// Adds a file, which must have just the `listed` tensors unless that is null.
absl::Status AddFile(const Path& path, const std::set<std::string>* listed, ModelFiles& model) {
  ASSIGN_OR_RETURN(model.files.emplace_back(), FileSystem::Local().OpenToRead(path));
  ASSIGN_OR_RETURN(Safetensors file, Safetensors::Parse(*model.files.back()));
  if (listed != nullptr) {
    for (const std::string& name : *listed) {
      if (!file.tensors.contains(name))
        return absl::InvalidArgumentError(
            absl::StrCat(path.string(), " lacks ", Quoted(name), ", which the index puts there"));
    }
    for (const auto& [name, tensor] : file.tensors) {
      if (!listed->contains(name))
        return absl::InvalidArgumentError(absl::StrCat(path.string(), " has ", Quoted(name),
                                                       ", which the index does not put there"));
    }
  }
  model.contents.tensors.merge(file.tensors);
  model.contents.metadata.merge(file.metadata);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelFiles> ModelFiles::Open(const Path& path) {
  Path chosen = path;
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    chosen = path / "model.safetensors";
    if (const Path index = path / "model.safetensors.index.json";
        !std::filesystem::exists(chosen, ignored) && std::filesystem::exists(index, ignored))
      chosen = index;
  }
  ModelFiles model;
  if (!absl::EndsWithIgnoreCase(chosen.string(), ".json")) {
    RETURN_IF_ERROR(AddFile(chosen, nullptr, model));
    return model;
  }
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(chosen));
  const absl::StatusOr<Index> index = ParseIndex(text);
  RETURN_IF_ERROR(Within(chosen.string(), index.status()));
  for (const auto& [file, names] : *index)
    RETURN_IF_ERROR(AddFile(chosen.parent_path() / file, &names, model));
  return model;
}

uint64_t ModelFiles::bytes() const {
  uint64_t sum = 0;
  for (const std::unique_ptr<Source>& file : files) sum += file->size();
  return sum;
}

}  // namespace paramd::internal
