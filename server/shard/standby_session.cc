#include "server/shard/standby_session.h"

#include "proto/base/backoff.h"
#include "proto/status_macros.h"
#include "server/shard/page_copy.h"

namespace paramd {

StandbySession::StandbySession(Shard& shard, const PeerClients& peers, uint32_t index,
                               const v1::Process& standby, std::function<void()> changed)
    : shard_(shard), standby_(standby), changed_(std::move(changed)) {
  v1::PeerRequest envelope = peers.Envelope(index);
  envelope.set_standby(standby.tenure());
  envelope.mutable_log_batch()->set_stream(standby.tenure());
  shipper_ = std::make_shared<LogShipper>(peers, standby.address(), std::move(envelope),
                                          std::nullopt, changed_);
  seeder_ = Task([this] {
    if (const absl::Status status = Seed(); !status.ok()) shipper_->Fail(status);
  });
}

StandbySession::~StandbySession() {
  shipper_->Release();
  ended_.Notify();
  seeder_ = {};
  shard_.problems().Forget(v1::Problem::STANDBY_SNAPSHOTS);
}

void StandbySession::Reach(v1::Seat::Stage stage) {
  stage_ = stage;
  changed_();
}

absl::Status StandbySession::Seed() {
  // No push is to wait for a process that cannot be reached at all.
  RETURN_IF_ERROR(shipper_->Flush(absl::InfiniteFuture()));
  for (Backoff backoff(absl::Milliseconds(10), absl::Milliseconds(10));
       !shard_.TryToAttach(shipper_);) {
    if (!backoff.Pause(ended_)) return absl::OkStatus();
  }
  SendPages(shard_.jobs(), *shipper_, shard_.core().progress, &shard_.core().turns);
  RETURN_IF_ERROR(shipper_->Flush(absl::InfiniteFuture()));
  // Pushes wait for the standby from before the map calls it up to date. The second flush is for
  // those that were acknowledged just before that.
  shipper_->Require();
  RETURN_IF_ERROR(shipper_->Flush(absl::InfiniteFuture()));
  Reach(v1::Seat::SYNCED);
  KeepStocked();
  return absl::OkStatus();
}

void StandbySession::KeepStocked() {
  Problems& problems = shard_.problems();
  Backoff backoff(absl::Milliseconds(100), absl::Minutes(1));
  do {
    if (stage_ == v1::Seat::READY && problems.Get(v1::Problem::STANDBY_SNAPSHOTS).ok()) {
      backoff.Reset();
      ended_.WaitFor(absl::Seconds(1));
      continue;
    }
    const absl::Status status = shipper_->Ask(v1::PeerRequest::Fetch()).status();
    if (shipper_->closed() || shard_.life().stopping()) return;
    problems.Set(v1::Problem::STANDBY_SNAPSHOTS, Within(standby_.address(), status));
    if (status.ok() && stage_ != v1::Seat::READY) Reach(v1::Seat::READY);
  } while (backoff.Pause(ended_));
}

}  // namespace paramd
