#ifndef PARAMD_CLIENT_INTERNAL_CALLS_RESERVATIONS_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_RESERVATIONS_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"

namespace paramd::internal {

// The memory that the shards have set aside for this trainer's pushes. A push that one shard has
// taken cannot be refused by another, so each is asked beforehand. Not thread-safe.
class Reservations {
 public:
  explicit Reservations(Session& session) : session_(session) {}

  // Sees to it that every shard has room for the push. Most pushes need no call for that. After
  // RESOURCE_EXHAUSTED the push must not be sent.
  absl::Status Cover(const Exchange& push, const Handles& written, absl::Time deadline);

 private:
  absl::Status Ask(uint32_t shard, uint64_t bytes, uint32_t trainers, absl::Time deadline);

  Session& session_;
  // By shard, under the map of this version, and for this trainer id.
  std::vector<uint64_t> bytes_;
  uint64_t map_version_ = 0;
  uint64_t trainer_ = 0;
  // By then the shards may have dropped the trainer, and given its room back.
  absl::Time expiry_ = absl::InfinitePast();
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_RESERVATIONS_H_
