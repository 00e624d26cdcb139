// Which shard holds a block or a row. Clients in other languages and stored snapshots depend on
// every constant here, so none may change.

#ifndef PARAMD_PROTO_PLACEMENT_H_
#define PARAMD_PROTO_PLACEMENT_H_

#include <bitset>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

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

using SlotSet = std::bitset<kSlots>;

// From `first` up to, but without, `end`.
inline SlotSet SlotRun(size_t first, size_t end) {
  return (~SlotSet() << first) & ~(~SlotSet() << end);
}

// Until a cluster is resized, its shards hold equal runs of slots, in order.
inline SlotSet EqualRun(uint32_t shard, uint32_t shards) {
  return SlotRun(size_t{shard} * kSlots / shards, (size_t{shard} + 1) * kSlots / shards);
}

// The first and the end of each run, in order.
inline std::vector<uint32_t> RunsOf(const SlotSet& slots) {
  std::vector<uint32_t> runs;
  for (uint32_t slot = 0; slot <= kSlots; ++slot) {
    if ((slot < kSlots && slots[slot]) != (runs.size() % 2 == 1)) runs.push_back(slot);
  }
  return runs;
}

inline SlotSet SlotsOfRuns(std::span<const uint32_t> runs) {
  SlotSet slots;
  for (; runs.size() >= 2; runs = runs.subspan(2)) slots |= SlotRun(runs[0], runs[1]);
  return slots;
}

}  // namespace paramd

#endif  // PARAMD_PROTO_PLACEMENT_H_
