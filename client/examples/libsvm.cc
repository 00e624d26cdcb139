#include "client/examples/libsvm.h"

#include <cmath>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "proto/base/machine.h"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::example {
namespace {

absl::StatusOr<Sample> ParseSample(const std::vector<std::string_view>& words) {
  Sample sample;
  const absl::StatusOr<double> label = ParseReal(words[0]);
  if (!label.ok())
    return absl::InvalidArgumentError(
        absl::StrCat("the label ", Quoted(words[0]), " is not a number"));
  sample.label = absl::StrFormat("%.17g", *label + 0.0);
  for (size_t i = 1; i < words.size(); ++i) {
    const std::pair<std::string_view, std::string_view> pair =
        absl::StrSplit(words[i], absl::MaxSplits(':', 1));
    if (absl::EqualsIgnoreCase(pair.first, "qid")) continue;
    const absl::StatusOr<uint64_t> feature = ParseWhole(pair.first);
    const auto value = static_cast<float>(ParseReal(pair.second).value_or(NAN));
    if (!feature.ok() || !std::isfinite(value)) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(words[i]), " is not INDEX:VALUE, such as 7:0.5"));
    }
    sample.features.push_back(*feature);
    sample.values.push_back(value);
  }
  return sample;
}

}  // namespace

absl::StatusOr<std::vector<Sample>> ReadLibsvm(const std::string& path) {
  // The example keeps all samples in memory.
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, UsableMemory() / 4));
  std::vector<Sample> samples;
  int64_t number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string_view> words = absl::StrSplit(
        line.substr(0, line.find('#')), absl::ByAsciiWhitespace(), absl::SkipEmpty());
    if (words.empty()) continue;
    absl::StatusOr<Sample> sample = ParseSample(words);
    RETURN_IF_ERROR(Within(absl::StrCat(path, ", line ", number), sample.status()));
    samples.push_back(*std::move(sample));
  }

  if (samples.empty()) return absl::InvalidArgumentError(absl::StrCat(path, " has no samples"));
  return samples;
}

}  // namespace paramd::example
