// Who may do what.

#ifndef PARAMD_SERVER_API_ACCESS_H_
#define PARAMD_SERVER_API_ACCESS_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"
#include "proto/net/credentials.h"

namespace paramd {

// Each of the first three may do all that the one before it may. A shard may only talk to its
// peers.
enum class Role : uint8_t { kReader, kTrainer, kOperator, kShard };

// The SHA-256 of a token, which is all that the daemon keeps of one. All zeros for none.
using TokenDigest = std::array<uint8_t, 32>;
TokenDigest DigestOf(std::string_view token);

// Thread-safe.
class Access {
 public:
  struct Grant {
    std::string name;
    Role role = Role::kReader;
    // Or "*" for all.
    std::string job;
  };
  using Grants = std::multimap<TokenDigest, Grant>;

  // Reads lines of NAME ROLE JOB TOKEN. An error gives the line's number, and none of its text.
  static absl::StatusOr<Grants> Parse(std::string_view text);

  // Without a file of tokens, everybody may do everything.
  static absl::StatusOr<std::unique_ptr<Access>> Open(const Credentials& credentials);

  // Returns the name of the token's holder, which is empty if there are no tokens. UNAUTHENTICATED
  // for a token that it does not know, and else PERMISSION_DENIED. A change of the file counts
  // within a second.
  absl::StatusOr<std::string> Check(const TokenDigest& token, Role role, std::string_view job);

 private:
  explicit Access(Credentials credentials) : credentials_(std::move(credentials)) {}

  absl::Status Reload() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Credentials credentials_;
  Mutex mu_;
  Grants grants_ ABSL_GUARDED_BY(mu_);
  absl::Time loaded_ ABSL_GUARDED_BY(mu_);
  TokenDigest file_digest_ ABSL_GUARDED_BY(mu_) = {};
  absl::Status last_error_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_ACCESS_H_
