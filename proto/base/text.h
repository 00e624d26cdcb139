// Numbers, sizes, times and files as people type and save them. Every flag, variable and text file
// goes through these, so that a value is read whole or refused.

#ifndef PARAMD_PROTO_BASE_TEXT_H_
#define PARAMD_PROTO_BASE_TEXT_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace paramd {

// Each parser allows spaces around the value, and units in any letter case. Its INVALID_ARGUMENT
// quotes the text, and leaves it to the caller to say where the text came from.

// Decimal digits, also after a leading zero.
absl::StatusOr<uint64_t> ParseWhole(std::string_view text, uint64_t least = 0,
                                    uint64_t most = UINT64_MAX);
// The same, as a parser of the text alone.
inline auto WholeNumber(uint64_t least, uint64_t most) {
  return [least, most](std::string_view text) { return ParseWhole(text, least, most); };
}
// A finite number, such as 0.001 or 3e-4.
absl::StatusOr<double> ParseReal(std::string_view text);
// The same as an element of a tensor: one that T holds, rounded once if T is a float.
template <typename T>
absl::StatusOr<T> ParseElement(std::string_view text);
// Bytes, as in 4096, 512MiB or "1.5 GB".
absl::StatusOr<uint64_t> ParseSize(std::string_view text);
// As in 30s, "5 min", 1h30m, 0 or inf.
absl::StatusOr<absl::Duration> ParseTime(std::string_view text);
// True or false, yes or no, on or off, 1 or 0.
absl::StatusOr<bool> ParseSwitch(std::string_view text);

// Returns UTF-8 text without its byte-order mark, and with LF for each CRLF or CR.
absl::StatusOr<std::string> NormalizeText(std::string_view bytes);

inline constexpr uint64_t kMaxTextFileBytes = uint64_t{16} << 20;

// Reads a file or a pipe, and normalizes it. Errors name the path, and never quote the text.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path,
                                         uint64_t most_bytes = kMaxTextFileBytes);

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_TEXT_H_
