#include "proto/net/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/base/text.h"
#include "proto/status_macros.h"

namespace paramd {

absl::StatusOr<Credentials> Credentials::Open(const Path& directory) {
  Credentials credentials;
  if (directory.empty()) return credentials;
  credentials.directory_ = std::filesystem::absolute(directory);
  const auto has = [&](std::string_view file) {
    // A file that cannot be looked for fails below, when it is read.
    return FileSystem::Local().Exists(directory / file).value_or(true);
  };
  credentials.tls_ = has(kAuthority);
  credentials.certificate_ = has(kCertificate) || has(kKey);
  credentials.token_ = has(kToken);
  credentials.tokens_ = has(kTokens);
  if (!credentials.tls_ && !credentials.token_ && !credentials.tokens_ &&
      !credentials.certificate_) {
    return absl::InvalidArgumentError(
        absl::StrCat(directory.string(), " is no directory of credentials: it has no file named ",
                     kAuthority, " or ", kToken));
  }
  for (const std::string_view file : {kAuthority, kCertificate, kKey}) {
    if (!credentials.certificate_ && (file != kAuthority || !credentials.tls_)) continue;
    const absl::StatusOr<std::string> text = credentials.Read(file);
    if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
    if (!absl::StrContains(*text, "-----BEGIN "))
      return absl::InvalidArgumentError(
          absl::StrCat(credentials.path(file).string(), " is not in PEM format"));
  }
  RETURN_IF_ERROR(credentials.Token().status());
  return credentials;
}

absl::StatusOr<std::string> Credentials::Read(std::string_view file) const {
  return reader_ ? reader_(path(file)) : ReadTextFile(path(file));
}

absl::StatusOr<std::string> Credentials::Token() const {
  if (!token_) return "";
  ASSIGN_OR_RETURN(std::string token, Read(kToken));
  absl::StripAsciiWhitespace(&token);
  RETURN_IF_ERROR(Within(path(kToken).string(), CheckToken(token)));
  return token;
}

absl::Status CheckToken(std::string_view token) {
  if (token.size() >= 16 && token.size() <= 1024 && std::ranges::all_of(token, absl::ascii_isgraph))
    return absl::OkStatus();
  return absl::InvalidArgumentError("a token is 16 to 1,024 ASCII characters, without spaces");
}

}  // namespace paramd
