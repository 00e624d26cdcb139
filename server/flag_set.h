// Flags that can come from the command line, a config file or the environment, in that order of
// precedence.

#ifndef PARAMD_SERVER_FLAG_SET_H_
#define PARAMD_SERVER_FLAG_SET_H_

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/status_macros.h"

namespace paramd {

class FlagSet {
 public:
  // Takes one value, or one element of a list.
  using Setter = std::function<absl::Status(std::string_view text)>;

  // Adds --config to `app`, which gathers only the command line's text.
  explicit FlagSet(CLI::App& app);

  // `type` stands for the value in --help.
  void Add(const std::string& name, const std::string& type, const std::string& help, Setter set);
  // The elements can be given one by one, or with any of the `separators` between them.
  void AddList(const std::string& name, const std::string& type, const std::string& help,
               std::string_view separators, std::vector<std::string>& elements);
  void AddSwitch(const std::string& name, const std::string& help, bool& value);

  // Once `app` has parsed: sets each flag. An error says where the mistaken value stands.
  absl::Status Apply();
  bool IsGiven(std::string_view name) const;
  const std::optional<std::string>& config_file() const { return config_file_; }

 private:
  enum class Kind : uint8_t { kSingle, kList, kSwitch };
  struct Value {
    std::string text;
    // Such as "--listen", "PARAMD_LISTEN" or "paramd.toml, line 3: listen".
    std::string origin;
  };
  struct Flag {
    std::string name;
    Kind kind;
    Setter set;
    CLI::Option* option;
    std::vector<Value> values;
  };

  absl::Status ReadConfigFile(const std::string& path);

  CLI::App& app_;
  std::optional<std::string> config_file_;
  std::vector<Flag> flags_;
};

// A Setter that gives `value` what `parse` makes of the text.
template <typename T, typename Parser>
FlagSet::Setter Into(T& value, Parser parse) {
  return [&value, parse = std::move(parse)](std::string_view text) -> absl::Status {
    ASSIGN_OR_RETURN(value, parse(text));
    return absl::OkStatus();
  };
}

inline FlagSet::Setter Into(std::string& value) {
  return Into(value, [](std::string_view text) { return absl::StatusOr<std::string>(text); });
}

}  // namespace paramd

#endif  // PARAMD_SERVER_FLAG_SET_H_
