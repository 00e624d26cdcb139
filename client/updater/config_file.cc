// Reads a config's text, and finds the line that an error is about.

#include <algorithm>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/updater/config.h"
#include "google/protobuf/json/json.h"
#include "nlohmann/json.hpp"
#include "optimizer/config.h"
#include "proto/base/text.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

// The line of each field's path, such as "groups[1].optimizer".
class Lines {
 public:
  void Add(std::string_view path, int64_t line) { lines_[Fold(path)] = line; }

  // Puts the line of the field that an error starts with in front of it, or that of its nearest
  // parent.
  absl::Status Locate(const absl::Status& error) const {
    std::string path = Fold(error.message().substr(0, error.message().find_first_of(" :")));
    while (!lines_.contains(path)) {
      const size_t parent_end = path.find_last_of(".[");
      if (parent_end == std::string::npos) return error;
      path.resize(parent_end);
    }
    return Within(absl::StrCat("line ", lines_.at(path)), error);
  }

 private:
  // JSON may spell lr_schedule as lrSchedule.
  static std::string Fold(std::string_view path) {
    return absl::StrReplaceAll(absl::AsciiStrToLower(path), {{"_", ""}});
  }

  std::map<std::string, int64_t> lines_;
};

void AddTextLines(const Message& message, const TextFormat::ParseInfoTree& tree,
                  const std::string& prefix, Lines& lines) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool repeated = field->is_repeated();
    for (int i = repeated ? 0 : -1; i < (repeated ? reflection.FieldSize(message, field) : 0);
         ++i) {
      const std::string path =
          absl::StrCat(prefix, field->name(), repeated ? absl::StrCat("[", i, "]") : "");
      if (const int line = tree.GetLocation(field, i).line; line >= 0) lines.Add(path, line + 1);
      if (const TextFormat::ParseInfoTree* nested = tree.GetTreeForNested(field, i)) {
        AddTextLines(repeated ? reflection.GetRepeatedMessage(message, field, i)
                              : reflection.GetMessage(message, field),
                     *nested, path + ".", lines);
      }
    }
  }
}

// Protobuf's JSON parser keeps no positions, so the text is read once more.
void AddJsonLines(std::string_view text, Lines& lines) {
  using Event = nlohmann::json::parse_event_t;
  struct Level {
    std::string path;
    int next_index = 0;
  };
  std::istringstream stream{std::string(text)};
  std::vector<Level> levels;
  std::string path;
  int64_t line = 1;
  size_t counted = 0;
  const auto note = [&](int /*depth*/, Event event, const nlohmann::json& parsed) {
    const size_t position = stream.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    line += std::ranges::count(text.substr(counted, position - counted), '\n');
    counted = position;
    if (event == Event::object_end || event == Event::array_end) levels.pop_back();
    if (event == Event::key) {
      path =
          absl::StrCat(levels.back().path, levels.size() > 1 ? "." : "", parsed.get<std::string>());
    } else if (event == Event::object_start && !levels.empty() && levels.back().next_index >= 0) {
      path = absl::StrCat(levels.back().path, "[", levels.back().next_index++, "]");
    } else if (event != Event::object_start && event != Event::array_start) {
      return true;
    }
    if (event != Event::key) levels.push_back({path, event == Event::array_start ? 0 : -1});
    if (event == Event::key || path.ends_with(']')) lines.Add(path, line);
    return true;
  };
  std::ignore = nlohmann::json::parse(stream, note, /*allow_exceptions=*/false);
}

}  // namespace

absl::StatusOr<v1::UpdaterConfig> ParseUpdaterConfig(std::string_view text, bool json) {
  ASSIGN_OR_RETURN(const std::string clean, NormalizeText(text));
  v1::UpdaterConfig config;
  TextFormat::ParseInfoTree tree;
  RETURN_IF_ERROR(json ? google::protobuf::json::JsonStringToMessage(clean, &config)
                       : ParseText(clean, config, &tree));
  const absl::Status checked = CheckUpdaterConfig(config);
  if (checked.ok()) return config;
  Lines lines;
  if (json) {
    AddJsonLines(clean, lines);
  } else {
    AddTextLines(config, tree, "", lines);
  }
  return lines.Locate(checked);
}

absl::StatusOr<v1::UpdaterConfig> ReadUpdaterConfig(const std::filesystem::path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  absl::StatusOr<v1::UpdaterConfig> config =
      ParseUpdaterConfig(text, absl::EqualsIgnoreCase(file.extension().string(), ".json"));
  RETURN_IF_ERROR(Within(file.string(), config.status()));
  return config;
}

}  // namespace paramd
