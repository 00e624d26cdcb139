// A directory of credentials, as a shard or a client has one. Its files are read when they are
// needed, so they can be replaced at any time.
//
//   ca.crt            The authorities to trust. With it, connections use TLS.
//   tls.crt, tls.key  Its own certificate. A client needs one only under mutual TLS.
//   token             What it shows with each call.
//   tokens            Of a shard: the tokens that it accepts.

#ifndef PARAMD_PROTO_NET_CREDENTIALS_H_
#define PARAMD_PROTO_NET_CREDENTIALS_H_

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "proto/storage/file_system.h"

namespace paramd {

class Credentials {
 public:
  static constexpr std::string_view kAuthority = "ca.crt";
  static constexpr std::string_view kCertificate = "tls.crt";
  static constexpr std::string_view kKey = "tls.key";
  static constexpr std::string_view kToken = "token";
  static constexpr std::string_view kTokens = "tokens";

  // None.
  Credentials() = default;

  // An empty path gives none. A file that is there now is needed from now on.
  static absl::StatusOr<Credentials> Open(const Path& directory);

  // For a server that is no shard, and must not see a shard's token.
  Credentials WithoutToken() const {
    Credentials copy = *this;
    copy.token_ = false;
    return copy;
  }

  // Has every later read go through `reader`, in place of ReadTextFile.
  using Reader = std::function<absl::StatusOr<std::string>(const Path&)>;
  void set_reader(Reader reader) { reader_ = std::move(reader); }

  bool has_tls() const { return tls_; }
  bool has_certificate() const { return certificate_; }
  bool has_tokens() const { return tokens_; }
  Path path(std::string_view file) const { return directory_ / file; }

  // As ReadTextFile.
  absl::StatusOr<std::string> Read(std::string_view file) const;
  // Empty if there is none. An error never quotes the file.
  absl::StatusOr<std::string> Token() const;

 private:
  Path directory_;
  Reader reader_;
  bool tls_ = false;
  bool certificate_ = false;
  bool token_ = false;
  bool tokens_ = false;
};

// Accepts what is long enough not to be guessed, and can stand in a header.
absl::Status CheckToken(std::string_view token);

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_CREDENTIALS_H_
