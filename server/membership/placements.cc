#include "server/membership/placements.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "proto/limits.h"

namespace paramd {

v1::Placement FirstPlacement(uint32_t shards) {
  v1::Placement placement;
  placement.set_epoch(1);
  placement.set_shards(shards);
  for (uint32_t shard = 0; shard < shards; ++shard)
    placement.mutable_slots()->Resize(static_cast<int>(RunsOf(EqualRun(shard, shards))[1]), shard);
  return placement;
}

v1::Placement Rebalance(const v1::Placement& placement, uint32_t shards) {
  std::vector<uint32_t> had(std::max(shards, placement.shards()));
  for (const uint32_t shard : placement.slots()) ++had[shard];
  // The odd slots go to the shards that have most.
  std::vector<uint32_t> order(shards);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](uint32_t shard) { return had[shard]; });
  std::vector<uint32_t> room(had.size());
  for (uint32_t i = 0; i < shards; ++i)
    room[order[i]] = (kSlots / shards) + (i < kSlots % shards ? 1 : 0);

  v1::Placement next = placement;
  next.set_epoch(placement.epoch() + 1);
  next.set_shards(shards);
  std::vector<uint32_t*> moving;
  for (uint32_t& shard : *next.mutable_slots()) {
    room[shard] > 0 ? void(--room[shard]) : moving.push_back(&shard);
  }
  uint32_t taker = 0;
  for (uint32_t* shard : moving) {
    while (room[taker] == 0) ++taker;
    --room[*shard = taker];
  }
  return next;
}

bool IsUsable(const v1::Placement& placement) {
  return placement.slots_size() == kSlots && placement.slots(0) == kLeader &&
         std::ranges::max(placement.slots()) < placement.shards() &&
         placement.shards() <= kMaxShards;
}

bool IsUsable(const v1::ClusterMap& map) {
  return IsUsable(map.placement()) &&
         std::cmp_less_equal(map.placement().shards(), map.seats_size());
}

SlotSet SlotsOf(const v1::Placement& placement, uint32_t shard) {
  SlotSet slots;
  for (int slot = 0; slot < std::min<int>(placement.slots_size(), kSlots); ++slot)
    slots[slot] = placement.slots(slot) == shard;
  return slots;
}

}  // namespace paramd
