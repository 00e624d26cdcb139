#include "server/cluster/mirror.h"

#include "proto/status_macros.h"

namespace paramd {

Mirror::Mirror(Shard& shard, const Roster& roster, uint32_t index, const v1::Process& standby,
               std::function<void()> changed)
    : shard_(shard), standby_(standby), changed_(std::move(changed)) {
  v1::PeerRequest envelope = roster.Envelope(index);
  envelope.set_standby(standby.tenure());
  envelope.mutable_follow()->set_stream(standby.tenure());
  journal_ = std::make_shared<Journal>(roster, standby.address(), std::move(envelope), std::nullopt,
                                       changed_);
  seeder_ = Task([this] {
    if (const absl::Status status = Seed(); !status.ok()) journal_->Fail(status);
  });
}

Mirror::~Mirror() {
  journal_->Release();
  ended_.Notify();
  seeder_ = {};
  shard_.problems().Forget(v1::Problem::STANDBY_SNAPSHOTS);
}

void Mirror::Reach(v1::Seat::Stage stage) {
  stage_ = stage;
  changed_();
}

absl::Status Mirror::Seed() {
  // No push is to wait for a process that cannot be reached at all.
  RETURN_IF_ERROR(journal_->Flush(absl::InfiniteFuture()));
  while (!shard_.TryToAttach(journal_)) {
    if (ended_.WaitFor(absl::Milliseconds(10))) return absl::OkStatus();
  }
  journal_->SendPages(shard_.jobs(), shard_.progress());
  RETURN_IF_ERROR(journal_->Flush(absl::InfiniteFuture()));
  journal_->Require();
  RETURN_IF_ERROR(journal_->Flush(absl::InfiniteFuture()));
  Reach(v1::Seat::SYNCED);
  v1::PeerRequest fetch;
  fetch.mutable_fetch();
  for (absl::Duration pause = absl::Milliseconds(100);;
       pause = std::min(2 * pause, absl::Minutes(1))) {
    v1::PeerResponse response;
    const absl::Status status = journal_->Ask(fetch, response);
    if (!status.ok() && ended_.WaitFor(pause)) return absl::OkStatus();
    shard_.problems().Set(v1::Problem::STANDBY_SNAPSHOTS, Within(standby_.address(), status));
    if (status.ok()) break;
  }
  Reach(v1::Seat::READY);
  return absl::OkStatus();
}

}  // namespace paramd
