#include "server/api/rpc/throttle.h"

#include <algorithm>

namespace paramd {

Throttle::Lease Throttle::Take(const TokenDigest& token, uint64_t amount, absl::Time deadline) {
  const uint64_t share = token == TokenDigest() ? limit_ : limit_ / 2;
  amount = std::min(amount, share);
  const auto fits = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const auto own = used_by_.find(token);
    return used_ + amount <= limit_ && (own == used_by_.end() || own->second + amount <= share);
  };
  {
    const MutexLock lock(mu_);
    if (!mu_.AwaitUntil(fits, deadline)) return nullptr;
    used_ += amount;
    used_by_[token] += amount;
  }
  return {this, [token, amount](Throttle* self) {
            const MutexLock lock(self->mu_);
            self->used_ -= amount;
            self->used_by_[token] -= amount;
            if (self->used_by_[token] == 0) self->used_by_.erase(token);
          }};
}

bool Throttle::IsCrowded() const {
  const MutexLock lock(mu_);
  return used_ > limit_ / 4;
}

}  // namespace paramd
