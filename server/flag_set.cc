#include "server/flag_set.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "proto/base/text.h"
#include "server/config_file.h"

namespace paramd {
namespace {

std::string VariableOf(const std::string& flag) {
  return "PARAMD_" + absl::StrReplaceAll(absl::AsciiStrToUpper(flag), {{"-", "_"}});
}

// An empty variable counts as unset.
std::optional<std::string> ReadVariable(const std::string& variable) {
  const char* text = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr || *text == '\0') return std::nullopt;
  return text;
}

}  // namespace

FlagSet::FlagSet(CLI::App& app) : app_(app) {
  app.add_option_function<std::string>(
         "--config", [this](const std::string& path) { config_file_ = path; },
         "A TOML or INI file with any of these options")
      ->option_text("FILE");
}

void FlagSet::Add(const std::string& name, const std::string& type, const std::string& help,
                  Setter set) {
  flags_.push_back({name, Kind::kSingle, std::move(set),
                    app_.add_option("--" + name)->description(help)->option_text(type)});
}

void FlagSet::AddList(const std::string& name, const std::string& type, const std::string& help,
                      std::string_view separators, std::vector<std::string>& elements) {
  Add(name, type, help, [separators, &elements](std::string_view text) {
    for (const std::string_view element :
         absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipWhitespace()))
      elements.emplace_back(element);
    return absl::OkStatus();
  });
  flags_.back().kind = Kind::kList;
  flags_.back().option->expected(1, -1)->allow_extra_args()->take_all();
}

void FlagSet::AddSwitch(const std::string& name, const std::string& help, bool& value) {
  flags_.push_back({name, Kind::kSwitch, Into(value, ParseSwitch),
                    app_.add_flag("--" + name)->description(help)});
}

bool FlagSet::IsGiven(std::string_view name) const {
  return !std::ranges::find(flags_, name, &Flag::name)->values.empty();
}

absl::Status FlagSet::ReadConfigFile(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("--config is empty");
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<std::vector<ConfigEntry>> entries = ParseConfigFile(text);
  RETURN_IF_ERROR(Within(path, entries.status()));
  for (ConfigEntry& entry : *entries) {
    const std::string origin = absl::StrFormat("%s: line %d: %s", path, entry.line, entry.name);
    const auto flag = std::ranges::find(flags_, entry.name, &Flag::name);
    if (flag == flags_.end())
      return absl::InvalidArgumentError(origin + " is no option; see paramd --help");
    if (flag->kind == Kind::kSwitch && entry.values.empty()) entry.values = {"true"};
    if (flag->kind != Kind::kList && entry.values.size() + flag->values.size() != 1)
      return absl::InvalidArgumentError(origin + " takes one value, once");
    for (std::string& value : entry.values) flag->values.push_back({std::move(value), origin});
  }
  return absl::OkStatus();
}

absl::Status FlagSet::Apply() {
  if (!config_file_) config_file_ = ReadVariable(VariableOf("config"));
  if (config_file_) RETURN_IF_ERROR(ReadConfigFile(*config_file_));
  for (Flag& flag : flags_) {
    if (flag.option->count() > 0) flag.values.clear();
    for (const std::string& text : flag.option->results())
      flag.values.push_back({text, "--" + flag.name});
    if (flag.kind == Kind::kSingle && flag.values.size() > 1)
      return absl::InvalidArgumentError(absl::StrCat("--", flag.name, " is given twice"));
    const std::string variable = VariableOf(flag.name);
    if (const std::optional<std::string> text = ReadVariable(variable); text && flag.values.empty())
      flag.values.push_back({*text, variable});
    for (const auto& [text, origin] : flag.values) RETURN_IF_ERROR(Within(origin, flag.set(text)));
  }
  return absl::OkStatus();
}

}  // namespace paramd
