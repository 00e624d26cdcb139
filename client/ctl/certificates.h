// Makes keys and X.509 certificates, in PEM.

#ifndef PARAMD_CLIENT_CTL_CERTIFICATES_H_
#define PARAMD_CLIENT_CTL_CERTIFICATES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::ctl {

struct Identity {
  std::string certificate;
  std::string key;
};

absl::StatusOr<Identity> MakeAuthority();

// With `hosts`, it is a server's and a client's. Without, it is only a client's, so that its holder
// cannot pose as a shard.
absl::StatusOr<Identity> Issue(const Identity& authority, const std::string& name,
                               const std::vector<std::string>& hosts, int days);

std::string MakeToken();

}  // namespace paramd::ctl

#endif  // PARAMD_CLIENT_CTL_CERTIFICATES_H_
