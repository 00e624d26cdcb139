#include "server/config_file.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  absl::StatusOr<std::vector<ConfigEntry>> Run() {
    for (SkipBlankLines(); !rest_.empty(); SkipBlankLines()) {
      absl::Status status = Consume('[') ? ReadHeading() : ReadEntry();
      if (status.ok() && !AtLineEnd()) status = Unexpected("the end of the line");
      RETURN_IF_ERROR(Within(absl::StrCat("line ", line_), status));
    }
    return std::move(entries_);
  }

 private:
  std::string_view RestOfLine() const { return rest_.substr(0, rest_.find('\n')); }

  // Skips spaces and a comment on the way.
  bool AtLineEnd() {
    const std::string_view line = RestOfLine();
    const std::string_view text = absl::StripLeadingAsciiWhitespace(line);
    const bool ends = text.empty() || text[0] == '#' || text[0] == ';';
    rest_.remove_prefix(line.size() - (ends ? 0 : text.size()));
    return ends;
  }

  void SkipBlankLines() {
    while (AtLineEnd() && absl::ConsumePrefix(&rest_, "\n")) ++line_;
  }

  bool Consume(char mark) { return !AtLineEnd() && absl::ConsumePrefix(&rest_, {&mark, 1}); }

  absl::Status Unexpected(std::string_view wanted) const {
    const std::string_view line = RestOfLine();
    return absl::InvalidArgumentError(
        absl::StrCat("expected ", wanted, line.empty() ? "" : ", and found " + Quoted(line),
                     line.empty() || absl::ascii_isascii(line[0])
                         ? ""
                         : ", which starts with a character that is not ASCII, such as a no-break "
                           "space or a curly quote"));
  }

  std::string ReadName() {
    AtLineEnd();
    const std::string_view name(rest_.begin(), std::ranges::find_if_not(rest_, [](char c) {
                                  return absl::ascii_isalnum(c) || absl::StrContains("_-.", c);
                                }));
    rest_.remove_prefix(name.size());
    return absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"_", "-"}});
  }

  absl::Status ReadHeading() {
    const std::string name = ReadName();
    if ((name == "paramd" || name == "default") && Consume(']')) return absl::OkStatus();
    return absl::InvalidArgumentError("the only heading is [paramd]");
  }

  // As in TOML, a backslash escapes within double quotes, and not within single ones.
  absl::StatusOr<std::string> ReadQuoted() {
    const std::string_view line = RestOfLine();
    const bool escapes = line[0] == '"';
    size_t end = 1;
    while (end < line.size() && line[end] != line[0]) end += escapes && line[end] == '\\' ? 2 : 1;
    if (end >= line.size()) return absl::InvalidArgumentError("a quote is not closed");
    rest_.remove_prefix(end + 1);
    std::string value(line.substr(1, end - 1));
    if (escapes && !absl::CUnescape(line.substr(1, end - 1), &value))
      return absl::InvalidArgumentError(R"(write a backslash as \\, or use single quotes)");
    return value;
  }

  // Without quotes, a value ends at the end of the line, at a comment or at one of `ends`.
  absl::StatusOr<std::string> ReadValue(std::string_view ends) {
    if (AtLineEnd()) return Unexpected("a value");
    if (rest_[0] == '"' || rest_[0] == '\'') return ReadQuoted();
    // These would become part of a directory's name.
    for (const std::string_view lookalike : {"\u00A0", "\u2018", "\u201C", "\u201E"}) {
      if (rest_.starts_with(lookalike)) return Unexpected("a value");
    }
    const std::string_view line = RestOfLine();
    const size_t end = std::min(
        {line.find_first_of(ends), line.find('#'), line.find(" ;"), line.find("\t;"), line.size()});
    if (end == 0) return Unexpected("a value");
    // TOML and INI disagree on whether this starts a comment.
    if (line.substr(end).starts_with('#') && !absl::ascii_isspace(line[end - 1]))
      return absl::InvalidArgumentError("put a space before a comment, or quotes around a '#'");
    rest_.remove_prefix(end);
    return std::string(absl::StripTrailingAsciiWhitespace(line.substr(0, end)));
  }

  // An IPv6 address, as in [::1]:7400, starts with a bracket too.
  bool AtList() {
    if (AtLineEnd() || rest_[0] != '[') return false;
    const std::string_view line = RestOfLine();
    return !line.substr(std::min(line.find_first_of("]\"'"), line.size())).starts_with("]:");
  }

  absl::Status ReadList(std::vector<std::string>& values) {
    for (SkipBlankLines(); !Consume(']'); SkipBlankLines()) {
      ASSIGN_OR_RETURN(values.emplace_back(), ReadValue(",]"));
      SkipBlankLines();
      if (!Consume(',') && !rest_.starts_with(']')) return Unexpected("a comma or a ']'");
    }
    return absl::OkStatus();
  }

  absl::Status ReadEntry() {
    const std::string name = ReadName();
    if (name.empty()) return Unexpected("NAME = VALUE");
    ConfigEntry& entry =
        entries_.emplace_back(line_, std::string(absl::StripPrefix(name, "paramd.")));
    if (AtLineEnd()) return absl::OkStatus();
    if (!Consume('=')) return Unexpected("'=' after " + Quoted(name));
    if (AtList() && Consume('[')) return ReadList(entry.values);
    ASSIGN_OR_RETURN(entry.values.emplace_back(), AtLineEnd() ? std::string() : ReadValue(""));
    return absl::OkStatus();
  }

  std::string_view rest_;
  int line_ = 1;
  std::vector<ConfigEntry> entries_;
};

}  // namespace

absl::StatusOr<std::vector<ConfigEntry>> ParseConfigFile(std::string_view text) {
  return Parser(text).Run();
}

}  // namespace paramd
