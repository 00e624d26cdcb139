#include "server/api/access.h"

#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

constexpr std::array<std::string_view, 4> kRoles = {"reader", "trainer", "operator", "shard"};

absl::Status ParseLine(const std::vector<std::string_view>& words, Access::Grants& grants) {
  if (words.size() != 4) return absl::InvalidArgumentError("write NAME ROLE JOB TOKEN");
  // A word in the wrong place may be the token, so none is quoted.
  const auto* role = std::ranges::find(kRoles, absl::AsciiStrToLower(words[1]));
  if (role == kRoles.end())
    return absl::InvalidArgumentError("the role must be reader, trainer, operator or shard");
  if (!CheckTensorName(words[0]).ok())
    return absl::InvalidArgumentError("the name is not plain text");
  if (words[2] != "*" && !CheckPlainName("job", words[2]).ok())
    return absl::InvalidArgumentError("the job must be a job's name, or *");
  RETURN_IF_ERROR(CheckToken(words[3]));
  grants.insert(
      {DigestOf(words[3]),
       {std::string(words[0]), static_cast<Role>(role - kRoles.begin()), std::string(words[2])}});
  return absl::OkStatus();
}

bool Allows(const Access::Grant& grant, Role role, std::string_view job) {
  if (role == Role::kShard || grant.role == Role::kShard) return role == grant.role;
  return grant.role >= role && (grant.job == "*" || grant.job == job);
}

}  // namespace

TokenDigest DigestOf(std::string_view token) {
  TokenDigest digest{};
  if (!token.empty())
    SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::StatusOr<Access::Grants> Access::Parse(std::string_view text) {
  Grants grants;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAsciiWhitespace(), absl::SkipEmpty());
    ++number;
    // A token can start with '#', but a line cannot.
    if (words.size() > 4 && words[4].starts_with('#')) words.resize(4);
    if (!words.empty() && !words[0].starts_with('#'))
      RETURN_IF_ERROR(Within(absl::StrCat("line ", number), ParseLine(words, grants)));
  }
  return grants;
}

absl::StatusOr<std::unique_ptr<Access>> Access::Open(const Credentials& credentials) {
  std::unique_ptr<Access> access(new Access(credentials));
  const MutexLock lock(access->mu_);
  if (credentials.has_tokens()) RETURN_IF_ERROR(access->Reload());
  return access;
}

absl::Status Access::Reload() {
  loaded_ = Now();
  ASSIGN_OR_RETURN(const std::string text, credentials_.Read(Credentials::kTokens));
  const TokenDigest digest = DigestOf(text);
  if (digest == file_digest_) return absl::OkStatus();
  absl::StatusOr<Grants> grants = Parse(text);
  RETURN_IF_ERROR(Within(credentials_.path(Credentials::kTokens).string(), grants.status()));
  grants_ = *std::move(grants);
  file_digest_ = digest;
  spdlog::info("read {} tokens", grants_.size());
  return absl::OkStatus();
}

absl::StatusOr<std::string> Access::Check(const TokenDigest& token, Role role,
                                          std::string_view job) {
  if (!credentials_.has_tokens()) return "";
  const MutexLock lock(mu_);
  if (Now() - loaded_ > absl::Milliseconds(500)) {
    const absl::Status status = Reload();
    if (std::exchange(last_error_, status) != status && !status.ok())
      spdlog::error("the tokens stay as they were: {}", status.message());
  }
  const auto [first, end] = grants_.equal_range(token);
  if (first == end)
    return absl::UnauthenticatedError(token == TokenDigest()
                                          ? "the shard wants a token; see PARAMD_CREDENTIALS"
                                          : "the shard does not know this token");
  const auto grant =
      std::find_if(first, end, [&](const auto& entry) { return Allows(entry.second, role, job); });
  if (grant != end) return grant->second.name;
  return absl::PermissionDeniedError(absl::StrFormat(
      "this takes the role %s%s, which %s does not have", kRoles[static_cast<int>(role)],
      role == Role::kShard ? "" : " in job " + Quoted(job), Quoted(first->second.name)));
}

}  // namespace paramd
