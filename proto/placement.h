// Which shard holds a block or a row. Clients in other languages and stored snapshots depend on
// every constant here, so none may change.

#ifndef PARAMD_PROTO_PLACEMENT_H_
#define PARAMD_PROTO_PLACEMENT_H_

#include <cstdint>
#include <string_view>

namespace paramd {

inline constexpr int kSlotBits = 12;
inline constexpr uint32_t kSlots = 1U << kSlotBits;

// The shard that holds slot 0.
inline constexpr uint32_t kLeader = 0;

// 2^64 divided by the golden ratio.
inline constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The output of SplitMix64 from state `x`.
constexpr uint64_t Mix(uint64_t x) {
  x += kGolden;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// 64-bit FNV-1a, mixed.
constexpr uint64_t HashName(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char c : name) hash = (hash ^ static_cast<uint8_t>(c)) * 0x100000001B3;
  return Mix(hash);
}

constexpr uint32_t SlotOfHash(uint64_t hash) { return hash >> (64 - kSlotBits); }

constexpr uint32_t RowSlot(uint64_t id) { return SlotOfHash(Mix(id)); }

// Golden-ratio strides spread even a few blocks evenly over any range of slots.
constexpr uint32_t BlockSlot(uint64_t name_hash, uint64_t block) {
  return SlotOfHash(name_hash + (block * kGolden));
}

// The slots of one shard.
struct SlotRange {
  uint32_t first = 0;
  uint32_t end = kSlots;

  // Shards hold equal runs of slots, in order.
  static constexpr SlotRange OfShard(uint32_t shard, uint32_t shards) {
    return {shard * kSlots / shards, (shard + 1) * kSlots / shards};
  }

  constexpr bool Contains(uint32_t slot) const { return slot - first < end - first; }
  constexpr bool Overlaps(SlotRange other) const { return first < other.end && other.first < end; }
  constexpr bool IsAll() const { return end - first == kSlots; }
};

}  // namespace paramd

#endif  // PARAMD_PROTO_PLACEMENT_H_
