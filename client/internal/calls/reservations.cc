#include "client/internal/calls/reservations.h"

#include <algorithm>

#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// What a shard remembers of a smaller push is part of what it counts for a connection.
constexpr uint64_t kUnreservedBytes = 64 * kStepOverheadBytes;

}  // namespace

absl::Status Reservations::Ask(uint32_t shard, uint64_t bytes, uint32_t trainers,
                               absl::Time deadline) {
  v1::ReserveRequest request;
  request.set_trainer(session_.trainer());
  if (session_.options().rank) request.set_rank(*session_.options().rank);
  request.set_bytes(bytes);
  request.set_trainers(trainers);
  const absl::Status status =
      session_.Call<v1::ReserveResponse>(shard, "Paramd/Reserve", request, deadline).status();
  // The push finds out about a resize by itself.
  return IsResized(status) ? absl::OkStatus() : status;
}

absl::Status Reservations::Cover(const Exchange& push, const Handles& written,
                                 absl::Time deadline) {
  const uint64_t progress = written.size() * kStepOverheadBytes;
  if (progress <= kUnreservedBytes &&
      std::ranges::none_of(push.shards, &Exchange::Shard::buffered_bytes))
    return absl::OkStatus();
  uint32_t trainers = session_.options().trainers;
  double life_seconds = 10;
  bool has_rows = false;
  for (const auto& handle : written) {
    const v1::Mode& mode = handle->spec.mode();
    if (!handle->spec.has_team()) continue;
    trainers = std::max(trainers, mode.trainers());
    life_seconds = std::min({life_seconds, mode.dead_seconds(), mode.idle_seconds()});
    has_rows |= handle->spec.layout.is_table();
  }
  if (Now() > expiry_ || map_version_ != push.map->version || trainer_ != session_.trainer())
    bytes_.clear();
  const bool had_none = bytes_.empty();
  bytes_.resize(push.shards.size());
  map_version_ = push.map->version;
  trainer_ = session_.trainer();
  for (uint32_t shard = 0; shard < bytes_.size(); ++shard) {
    const uint64_t needed = progress + push.shards[shard].buffered_bytes;
    if (needed <= bytes_[shard]) continue;
    // The number of distinct ids differs from batch to batch.
    const uint64_t wanted = has_rows ? needed + (needed / 8) : needed;
    const absl::Status status = Ask(shard, wanted, trainers, deadline);
    if (status.ok()) {
      bytes_[shard] = wanted;
      continue;
    }
    if (absl::IsResourceExhausted(status) && had_none) {
      // A job that is refused keeps nothing from the others. If this fails, the room soon lapses.
      for (uint32_t other = 0; other < shard; ++other)
        Ask(other, 0, 0, Now() + absl::Seconds(1)).IgnoreError();
      bytes_.clear();
    }
    return status;
  }
  expiry_ = Now() + absl::Seconds(life_seconds / 2);
  return absl::OkStatus();
}

}  // namespace paramd::internal
