#ifndef PARAMD_SERVER_API_RPC_THROTTLE_H_
#define PARAMD_SERVER_API_RPC_THROTTLE_H_

#include <cstdint>
#include <map>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"
#include "server/api/access.h"

namespace paramd {

// Bounds an amount that callers take and give back. No token gets more than half of it, so that one
// job cannot crowd out the others. Thread-safe.
class Throttle {
 public:
  // Gives its amount back when the last copy goes. Null if there was no room in time.
  using Lease = std::shared_ptr<void>;

  explicit Throttle(uint64_t limit) : limit_(limit) {}

  // To ask for more than a share is to ask for all of it.
  Lease Take(const TokenDigest& token, uint64_t amount, absl::Time deadline);

  bool IsCrowded() const;

 private:
  const uint64_t limit_;
  mutable Mutex mu_;
  uint64_t used_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<TokenDigest, uint64_t> used_by_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_THROTTLE_H_
