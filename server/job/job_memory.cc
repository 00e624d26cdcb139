// What a job's trainers take of the shard's memory.

#include <algorithm>
#include <tuple>
#include <utility>

#include "proto/base/environment.h"
#include "proto/status_macros.h"
#include "server/job/job.h"

namespace paramd {
namespace {

// How long a trainer that is in no round keeps its room after it last pushed or asked.
constexpr absl::Duration kRoomLife = absl::Seconds(10);

}  // namespace

Job::~Job() {
  memory_.Return(progress_bytes_);
  memory_.ReleaseIf([](uint64_t /*trainer*/, absl::Time /*asked*/) { return true; });
}

absl::Status Job::Reserve(const v1::ReserveRequest& request) {
  RETURN_IF_ERROR(CheckRank(request.rank()));
  if (name_.empty()) return absl::NotFoundError("the job has no tensors");
  return memory_.Reserve(request.trainer(),
                         request.has_rank() ? std::optional(request.rank()) : std::nullopt,
                         request.bytes(), request.trainers());
}

void Job::ReleaseIdleRoom() {
  const MutexLock lock(mu_);
  memory_.ReleaseIf([&, since = Now() - kRoomLife](
                        uint64_t id, absl::Time asked) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const auto trainer = trainers_.find(id);
    if (asked > since || trainer == trainers_.end()) return asked <= since;
    const auto has_participant = [&](uint64_t generation) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const Entry* entry = catalog_.Find(generation);
      return entry != nullptr && entry->team != nullptr && entry->team->participants().contains(id);
    };
    return trainer->second.began <= since &&
           std::ranges::none_of(trainer->second.teams, has_participant);
  });
}

// Every shard has to begin the push, so this cannot refuse. The trainer has reserved the room.
void Job::ChargeProgress(uint64_t bytes) {
  if (bytes > progress_bytes_)
    std::ignore = memory_.TryTake(bytes - progress_bytes_, MemoryBudget::Reach::kAny);
  if (bytes < progress_bytes_) memory_.Return(progress_bytes_ - bytes);
  progress_bytes_ = bytes;
}

void Job::BeginPush(Trainer& trainer, uint64_t sequence, OpenPush push) {
  const uint64_t others = progress_bytes_ - std::min(progress_bytes_, trainer.ProgressBytes());
  trainer.Begin(sequence, std::move(push));
  ChargeProgress(others + trainer.ProgressBytes());
}

void Job::RecountProgress() {
  uint64_t bytes = 0;
  for (const auto& [id, trainer] : trainers_) bytes += trainer.ProgressBytes();
  ChargeProgress(bytes);
}

}  // namespace paramd
