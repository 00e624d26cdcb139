#include "server/leader/chores.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "proto/base/backoff.h"
#include "proto/base/environment.h"

namespace paramd {
namespace {

constexpr absl::Duration kRetry = absl::Seconds(30);
constexpr absl::Duration kBackupTick = absl::Milliseconds(200);

}  // namespace

// The interval counts from each job's newest snapshot, or else from its creation. If it counted
// from each leader's start, leaders that are often preempted would never save.
absl::Duration Chores::FirstPause() const {
  auto oldest = absl::ToUnixMicros(WallTime());
  shard_.ledger().Read([&](const v1::Ledger& ledger) {
    std::map<std::string_view, int64_t> saved;
    for (const v1::Manifest& manifest : ledger.snapshots())
      saved[manifest.job()] = manifest.unix_micros();
    // A generation is the time in microseconds at which a tensor was created or restored.
    for (const v1::CatalogEntry& entry : ledger.tensors())
      oldest =
          std::min(oldest, std::max(saved[entry.job()], static_cast<int64_t>(entry.generation())));
  });
  // A cluster that has just started gets a moment for other work.
  return std::max(options_.snapshot_interval - (WallTime() - absl::FromUnixMicros(oldest)),
                  options_.snapshot_interval / 10);
}

void Chores::SavePeriodically() {
  const absl::Duration interval = options_.snapshot_interval;
  if (interval == absl::ZeroDuration()) return;
  for (absl::Duration pause = FirstPause(); !halted_.WaitFor(pause);) {
    // A shard that has yet to join its cluster reports that, and has nothing new to save.
    if (!shard_.life().is_serving()) {
      pause = std::min(interval, absl::Seconds(1));
      continue;
    }
    const absl::Time start = Now();
    const absl::Status status = saves_.SaveChangedJobs();
    if (halted_.notified()) return;
    shard_.problems().Set(v1::Problem::SNAPSHOTS, status);
    snapshot_failures_ += status.ok() ? 0 : 1;
    // Saving takes a tenth of the time at most. A save that has waited for a fault has done no
    // work.
    const absl::Duration work = absl::IsUnavailable(status) ? absl::ZeroDuration() : Now() - start;
    pause = std::max(status.ok() ? interval : std::min(interval, kRetry), 9 * work);
  }
}

void Chores::BackUpWhenDue() {
  // The newest snapshot, the latest restore, and the latest rejoin cut, after which a new primary
  // may lack backups.
  using Occasion = std::array<uint64_t, 3>;
  Occasion handled{};
  for (Backoff backoff(kBackupTick, kRetry); backoff.Pause(halted_);) {
    Occasion occasion{};
    shard_.ledger().Read([&](const v1::Ledger& ledger) {
      occasion = {ledger.snapshots().empty() ? 0 : ledger.snapshots().rbegin()->id(),
                  ledger.restore(), ledger.rejoined_version()};
    });
    if (occasion == handled && !backups_.failed()) {
      backoff.Reset();
      continue;
    }
    if (!shard_.life().is_serving() || !backups_.Run().ok()) continue;
    handled = occasion;
    backoff.Reset();
  }
}

void Chores::DropLapsedDrafts() {
  while (!halted_.WaitFor(options_.claim / 4))
    catalog_service_.DropLapsedDrafts().IgnoreError();  // The next round tries again.
}

}  // namespace paramd
