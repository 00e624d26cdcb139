#include "server/store/trainer_memory.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"

namespace paramd {

using Reach = MemoryBudget::Reach;

uint64_t TrainerMemory::Reserved() const {
  absl::uint128 sum = 0;
  absl::uint128 expected = 0;
  for (const auto& [key, room] : rooms_) {
    sum += room.bytes;
    expected = std::max(expected, absl::uint128(room.bytes) * room.trainers);
  }
  return static_cast<uint64_t>(std::min<absl::uint128>(std::max(sum, expected), UINT64_MAX));
}

bool TrainerMemory::Charge(uint64_t used, uint64_t reserved, Reach reach) {
  const uint64_t before = std::max(used_, reserved_);
  const uint64_t after = std::max(used, reserved);
  if (after > before && !budget_.TryTake(after - before, reach)) return false;
  if (after < before) budget_.Return(before - after);
  used_ = used;
  reserved_ = reserved;
  return true;
}

absl::Status TrainerMemory::Reserve(uint64_t trainer, std::optional<uint32_t> rank, uint64_t bytes,
                                    uint32_t trainers) {
  const MutexLock lock(mu_);
  const std::pair<bool, uint64_t> key(rank.has_value(), rank ? *rank : trainer);
  Room& room = rooms_[key];
  const Room before = room;
  room = {trainer, bytes == 0 ? 0 : std::max(bytes, before.bytes),
          std::max(trainers, before.trainers), Now()};
  if (bytes > 0 && room.bytes == before.bytes && room.trainers == before.trainers)
    return absl::OkStatus();
  const uint64_t reserved = Reserved();
  const bool fits = Charge(used_, reserved, Reach::kOverdraft);
  if (!fits) room = before;
  if (room.bytes == 0) rooms_.erase(key);
  if (fits) return absl::OkStatus();
  const size_t count = std::max<size_t>(trainers, rooms_.size() + (before.bytes == 0 ? 1 : 0));
  return budget_.Refusal(
      count == 1 ? "a push" : absl::StrCat("a push from each of ", count, " trainers"), reserved);
}

void TrainerMemory::ReleaseIf(absl::FunctionRef<bool(uint64_t, absl::Time)> ends) {
  const MutexLock lock(mu_);
  if (std::erase_if(rooms_, [&](const auto& room) {
        return ends(room.second.trainer, room.second.asked);
      }) > 0)
    Charge(used_, Reserved(), Reach::kAny);
}

bool TrainerMemory::TryTake(uint64_t bytes, Reach reach) {
  const MutexLock lock(mu_);
  return Charge(used_ + bytes, reserved_, reach);
}

void TrainerMemory::Return(uint64_t bytes) {
  const MutexLock lock(mu_);
  Charge(used_ - bytes, reserved_, Reach::kAny);
}

}  // namespace paramd
