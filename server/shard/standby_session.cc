#include "server/shard/standby_session.h"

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
  while (!shard_.TryToAttach(shipper_)) {
    if (ended_.WaitFor(absl::Milliseconds(10))) return absl::OkStatus();
  }
  SendPages(shard_.jobs(), *shipper_, shard_.progress());
  RETURN_IF_ERROR(shipper_->Flush(absl::InfiniteFuture()));
  shipper_->Require();
  RETURN_IF_ERROR(shipper_->Flush(absl::InfiniteFuture()));
  Reach(v1::Seat::SYNCED);
  v1::PeerRequest fetch;
  fetch.mutable_fetch();
  for (absl::Duration pause = absl::Milliseconds(100);;
       pause = std::min(2 * pause, absl::Minutes(1))) {
    v1::PeerResponse response;
    const absl::Status status = shipper_->Ask(fetch, response);
    if (!status.ok() && ended_.WaitFor(pause)) return absl::OkStatus();
    shard_.problems().Set(v1::Problem::STANDBY_SNAPSHOTS, Within(standby_.address(), status));
    if (status.ok()) break;
  }
  Reach(v1::Seat::READY);
  return absl::OkStatus();
}

}  // namespace paramd
