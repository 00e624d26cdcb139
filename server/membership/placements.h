#ifndef PARAMD_SERVER_MEMBERSHIP_PLACEMENTS_H_
#define PARAMD_SERVER_MEMBERSHIP_PLACEMENTS_H_

#include "proto/placement.h"
#include "proto/pool.pb.h"

namespace paramd {

// That of a new cluster: an equal run of slots for each shard.
v1::Placement FirstPlacement(uint32_t shards);

// The next one, on so many shards, which then differ by one slot at most. No such placement moves
// fewer slots. The shards that go are the last ones, and the leader keeps slot 0.
v1::Placement Rebalance(const v1::Placement& placement, uint32_t shards);

// Whether what has come from elsewhere can be indexed as it says.
bool IsUsable(const v1::Placement& placement);
bool IsUsable(const v1::ClusterMap& map);

SlotSet SlotsOf(const v1::Placement& placement, uint32_t shard);

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMBERSHIP_PLACEMENTS_H_
