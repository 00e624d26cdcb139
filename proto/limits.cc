#include "proto/limits.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "utf8_validity.h"

namespace paramd {

absl::Status CheckTensorName(std::string_view name) {
  if (!name.empty() && name.size() <= kMaxNameBytes && utf8_range::IsStructurallyValid(name) &&
      std::ranges::none_of(name, absl::ascii_iscntrl)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is no tensor name: a name is 1 to %d bytes of UTF-8 without control characters",
      Quoted(name), kMaxNameBytes));
}

absl::Status CheckPlainName(std::string_view what, std::string_view name) {
  constexpr size_t kMaxBytes = 128;
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!name.empty() && name.size() <= kMaxBytes && absl::ascii_isalnum(name.front()) &&
      std::ranges::all_of(name, plain)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is no %s name: use 1 to %d letters, digits, '.', '_' and '-', starting "
                      "with a letter or a digit",
                      Quoted(name), what, kMaxBytes));
}

absl::Status CheckProtocol(uint32_t theirs) {
  if (theirs == 0 || theirs == kProtocolVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("protocol version %d was offered, but paramd %s speaks protocol version %d; "
                      "upgrade the older end",
                      theirs, kVersion, kProtocolVersion));
}

absl::Status CheckRank(uint32_t rank) {
  if (rank < kMaxRanks) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the rank is ", rank, "; it must be below ", kMaxRanks));
}

absl::Status CheckRecord(std::string_view record) {
  if (record.size() <= kMaxRecordBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the record has ", record.size(), " bytes; the limit is ", kMaxRecordBytes));
}

absl::Status LossError(std::string_view description) {
  return absl::DataLossError(
      description.empty() ? "a shard crashed, and the job has since been restored" : description);
}

}  // namespace paramd
