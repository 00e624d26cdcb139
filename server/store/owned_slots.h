#ifndef PARAMD_SERVER_STORE_OWNED_SLOTS_H_
#define PARAMD_SERVER_STORE_OWNED_SLOTS_H_

#include <array>
#include <atomic>

#include "proto/placement.h"

namespace paramd {

// The slots of one shard, as all its tensors see them. It serves some to trainers. During a resize
// it also holds those that are on their way to it. Reads are thread-safe, and take no lock.
class OwnedSlots {
 public:
  explicit OwnedSlots(const SlotSet& slots, uint64_t epoch = 1) { Set(slots, slots, epoch); }

  static const OwnedSlots& Whole() {
    static const OwnedSlots kWhole(SlotRun(0, kSlots));
    return kWhole;
  }

  bool Serves(uint32_t slot) const { return State(slot) == kServed; }
  bool Holds(uint32_t slot) const { return State(slot) != kForeign; }
  bool serves_all() const { return serves_all_; }
  // That of the placement.
  uint64_t epoch() const { return epoch_; }

  SlotSet served() const { return From(kServed); }
  SlotSet held() const { return From(kHeld); }

  // `held` includes `served`. The tensors then need their Widen or Recount.
  void Set(const SlotSet& served, const SlotSet& held, uint64_t epoch) {
    epoch_ = epoch;
    serves_all_ = served.all();
    for (uint32_t slot = 0; slot < kSlots; ++slot)
      states_[slot] = static_cast<uint8_t>(served[slot]) + static_cast<uint8_t>(held[slot]);
  }

 private:
  static constexpr uint8_t kForeign = 0;
  static constexpr uint8_t kHeld = 1;
  static constexpr uint8_t kServed = 2;

  uint8_t State(uint32_t slot) const { return states_[slot].load(std::memory_order_relaxed); }
  SlotSet From(uint8_t least) const {
    SlotSet slots;
    for (uint32_t slot = 0; slot < kSlots; ++slot) slots[slot] = State(slot) >= least;
    return slots;
  }

  std::array<std::atomic<uint8_t>, kSlots> states_;
  std::atomic<bool> serves_all_ = false;
  std::atomic<uint64_t> epoch_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_OWNED_SLOTS_H_
