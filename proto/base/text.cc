#include "proto/base/text.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

absl::Status Refusal(std::string_view text, std::string_view wanted) {
  std::string_view hint;
  if (absl::StrContains(text, ',')) {
    hint = ": it has a comma. Write a decimal point, and no mark between thousands";
  } else if (!std::ranges::all_of(text, absl::ascii_isascii)) {
    hint = ": it has a character that is not ASCII, such as a no-break space or a long dash";
  }
  return absl::InvalidArgumentError(absl::StrCat(Quoted(text), " is not ", wanted, hint));
}

template <typename Number>
std::optional<Number> ParseAll(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (!text.starts_with("+-")) absl::ConsumePrefix(&text, "+");
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

// Whether `word` is one of the space-separated `words`.
bool IsOneOf(std::string_view word, std::string_view words) {
  const std::vector<std::string_view> candidates = absl::StrSplit(words, ' ');
  return std::ranges::count(candidates, absl::AsciiStrToLower(word)) > 0;
}

struct Unit {
  std::string_view spellings;
  double value;
};

// Takes a number and its unit, which may be empty, off the front of `text`. Returns their product.
std::optional<double> ConsumeQuantity(std::string_view& text, absl::Span<const Unit> units) {
  const auto consume_while = [&](auto matches) {
    const std::string_view taken(text.begin(), std::ranges::find_if_not(text, matches));
    text = absl::StripLeadingAsciiWhitespace(text.substr(taken.size()));
    return taken;
  };
  const std::optional<double> number =
      ParseAll<double>(consume_while([](char c) { return absl::ascii_isdigit(c) || c == '.'; }));
  const std::string_view spelling = consume_while(absl::ascii_isalpha);
  for (const Unit& unit : units) {
    if (number && IsOneOf(spelling, unit.spellings)) return *number * unit.value;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<uint64_t> ParseWhole(std::string_view text, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> number = ParseAll<uint64_t>(text);
  if (number && *number >= least && *number <= most) return *number;
  return Refusal(text, most == UINT64_MAX
                           ? absl::StrCat("a whole number of ", least, " or more")
                           : absl::StrCat("a whole number from ", least, " to ", most));
}

absl::StatusOr<double> ParseReal(std::string_view text) {
  const std::optional<double> number = ParseAll<double>(text);
  if (number && std::isfinite(*number)) return *number;
  return Refusal(text, "a number such as 0.001 or 3e-4");
}

template <typename T>
absl::StatusOr<T> ParseElement(std::string_view text) {
  const std::optional<T> number = ParseAll<T>(text);
  if (number && std::isfinite(static_cast<double>(*number))) return *number;
  return Refusal(text, "a number of the tensor's type");
}

template absl::StatusOr<float> ParseElement(std::string_view);
template absl::StatusOr<double> ParseElement(std::string_view);
template absl::StatusOr<int32_t> ParseElement(std::string_view);
template absl::StatusOr<uint32_t> ParseElement(std::string_view);
template absl::StatusOr<int64_t> ParseElement(std::string_view);
template absl::StatusOr<uint64_t> ParseElement(std::string_view);

absl::StatusOr<uint64_t> ParseSize(std::string_view text) {
  // The space in front of "b" lists the empty spelling.
  static constexpr auto kUnits = std::to_array<Unit>({{" b", 1},
                                                      {"k kb", 1e3},
                                                      {"m mb", 1e6},
                                                      {"g gb", 1e9},
                                                      {"t tb", 1e12},
                                                      {"p pb", 1e15},
                                                      {"e eb", 1e18},
                                                      {"ki kib", 0x1p10},
                                                      {"mi mib", 0x1p20},
                                                      {"gi gib", 0x1p30},
                                                      {"ti tib", 0x1p40},
                                                      {"pi pib", 0x1p50},
                                                      {"ei eib", 0x1p60}});
  std::string_view rest = absl::StripAsciiWhitespace(text);
  const std::optional<double> bytes = ConsumeQuantity(rest, kUnits);
  if (bytes && rest.empty() && *bytes < 0x1p63) return static_cast<uint64_t>(*bytes);
  return Refusal(text, "a size such as 512MiB or 1.5GiB");
}

absl::StatusOr<absl::Duration> ParseTime(std::string_view text) {
  static constexpr auto kUnits = std::to_array<Unit>({{"ns", 1e-9},
                                                      {"us", 1e-6},
                                                      {"ms", 1e-3},
                                                      {"s sec secs second seconds", 1},
                                                      {"m min mins minute minutes", 60},
                                                      {"h hr hrs hour hours", 3600},
                                                      {"d day days", 86'400}});
  std::string_view rest = absl::StripAsciiWhitespace(text);
  if (rest == "0") return absl::ZeroDuration();
  if (absl::EqualsIgnoreCase(rest, "inf")) return absl::InfiniteDuration();
  absl::Duration time;
  do {
    const std::optional<double> seconds = ConsumeQuantity(rest, kUnits);
    if (!seconds) return Refusal(text, "a time such as 30s, 5m or 1h30m");
    time += absl::Seconds(*seconds);
  } while (!rest.empty());
  return time;
}

absl::StatusOr<bool> ParseSwitch(std::string_view text) {
  const std::string_view word = absl::StripAsciiWhitespace(text);
  if (IsOneOf(word, "true yes on 1")) return true;
  if (IsOneOf(word, "false no off 0")) return false;
  return absl::InvalidArgumentError(absl::StrCat(Quoted(text), " is neither true nor false"));
}

absl::StatusOr<std::string> NormalizeText(std::string_view bytes) {
  // UTF-16 and UTF-32 have a zero byte in each ASCII character.
  if (absl::StrContains(bytes, '\0'))
    return absl::InvalidArgumentError("it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
  return absl::StrReplaceAll(absl::StripPrefix(bytes, "\xEF\xBB\xBF"),
                             {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path, uint64_t most_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 14> chunk;
  while (file.read(chunk.data(), chunk.size()).gcount() > 0) {
    bytes.append(chunk.data(), file.gcount());
    if (bytes.size() > most_bytes) {
      return absl::InvalidArgumentError(
          absl::StrCat(path.string(), " is past the limit of ", HumanBytes(most_bytes)));
    }
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  absl::StatusOr<std::string> text = NormalizeText(bytes);
  RETURN_IF_ERROR(Within(path.string(), text.status()));
  return text;
}

}  // namespace paramd
