// Command-line options that go through proto/base/text.h. CLI11's own conversions take 0,001 for 1,
// -1 for the highest number, and 010 for eight.

#ifndef PARAMD_CLIENT_CTL_COMMAND_LINE_H_
#define PARAMD_CLIENT_CTL_COMMAND_LINE_H_

#include <string>
#include <string_view>

#include "CLI/CLI.hpp"
#include "proto/base/text.h"

namespace paramd {

// Returns what `parse` makes of an option's text, or fails the command line in the option's name.
template <typename Parser>
auto ParseOption(const std::string& name, std::string_view text, const Parser& parse) {
  const auto parsed = parse(text);
  if (!parsed.ok()) throw CLI::ValidationError(name, std::string(parsed.status().message()));
  return *parsed;
}

template <typename Value, typename Parser>
CLI::Option* AddOption(CLI::App& app, const std::string& name, Value& value, Parser parse,
                       const std::string& help = "") {
  return app.add_option_function<std::string>(
      name,
      [name, &value, parse](const std::string& text) { value = ParseOption(name, text, parse); },
      help);
}

}  // namespace paramd

#endif  // PARAMD_CLIENT_CTL_COMMAND_LINE_H_
