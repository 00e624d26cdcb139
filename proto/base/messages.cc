#include "proto/base/messages.h"

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "utf8_validity.h"

namespace paramd {

std::string Quoted(std::string_view text) {
  // The longest name of a tensor is shown whole.
  constexpr size_t kMostShown = 512;
  const std::string_view shown = text.substr(0, kMostShown);
  const bool utf8 = utf8_range::IsStructurallyValid(shown);
  return absl::StrCat("'", utf8 ? absl::Utf8SafeCHexEscape(shown) : absl::CHexEscape(shown),
                      shown.size() < text.size() ? "...'" : "'");
}

std::string HumanBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits[unit]);
}

}  // namespace paramd
