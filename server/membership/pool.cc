#include "server/membership/pool.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"
#include "server/membership/placements.h"
#include "server/membership/seating.h"

namespace paramd {
namespace {

// A quarter of the lease.
constexpr absl::Duration kRenewal = absl::Milliseconds(500);

// How often each process makes sure of something that costs etcd a write or a whole listing. The
// pool as a whole does so at most 40 times a second.
absl::Duration CheckPeriod(const Processes& processes) {
  return std::max(absl::Seconds(2), absl::Milliseconds(25) * processes.size());
}

}  // namespace

Pool::Pool(MetadataStore& store, v1::Process self, uint64_t cluster, Problems& problems,
           std::function<void()> changed)
    : store_(store),
      self_(std::move(self)),
      problems_(problems),
      changed_(std::move(changed)),
      entry_(self_),
      cluster_(cluster),
      keeper_([this] { Keep(); }),
      watcher_([this] {
        do {
          Watch();
        } while (!closed_.WaitFor(kRenewal / 2));
      }) {}

Pool::~Pool() {
  closed_.Notify();
  wakeup_.Wake();
  store_.Close();
}

Pool::View Pool::view() const {
  const ReaderMutexLock lock(mu_);
  return view_;
}

MapPtr Pool::map() const {
  const ReaderMutexLock lock(mu_);
  return view_.map;
}

void Pool::Note(absl::Status Pool::* slot, const absl::Status& outcome) {
  const MutexLock lock(mu_);
  // A registration that has waited for etcd need not wait for the next renewal.
  if (outcome.ok() && !read_error_.ok() && slot == &Pool::read_error_) wakeup_.Wake();
  this->*slot = outcome;
  view_.error = read_error_.ok() ? write_error_ : read_error_;
  problems_.Set(v1::Problem::ETCD, view_.error);
}

absl::Status Pool::Check(const MetadataStore::Listing& listing, uint64_t known) const {
  constexpr std::string_view kAdvice = "see \"If etcd loses its data\" in the manual";
  const ReaderMutexLock lock(mu_);
  if (cluster_ != 0 && listing.map.cluster() != cluster_) {
    return absl::FailedPreconditionError(
        absl::StrCat("it has no map of the cluster whose data this process has. Check --etcd and "
                     "--etcd-prefix, or ",
                     kAdvice));
  }
  if (listing.map.version() >= known) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("it has gone back to an older map; ", kAdvice));
}

// Only this thread takes listings into the view, so they come in order. It does not go by their
// revisions, which fall when etcd is restored from a snapshot.
void Pool::Watch() {
  const uint64_t known = map()->version();
  restart_watch_ = false;
  const auto take = [&](const MetadataStore::Listing& listing) {
    const absl::Status status = Check(listing, known);
    {
      const MutexLock lock(mu_);
      revision_ = listing.revision;
      if (status.ok()) {
        view_.processes = listing.processes;
        cluster_ = listing.map.cluster();
        if (listing.map.version() > view_.map->version())
          view_.map = std::make_shared<v1::ClusterMap>(listing.map);
      }
    }
    Note(&Pool::read_error_, status);
    changed_();
  };
  const absl::Status status = store_.Watch(take, [&] { return restart_watch_.load(); });
  if (!status.ok() && !closed_.notified()) Note(&Pool::read_error_, status);
}

void Pool::Learn(const v1::ClusterMap& map) {
  {
    const MutexLock lock(mu_);
    if (map.cluster() != cluster_ || map.version() <= view_.map->version() || !IsUsable(map))
      return;
    view_.map = std::make_shared<v1::ClusterMap>(map);
  }
  changed_();
}

absl::Status Pool::Update(Edit edit) {
  while (true) {
    const uint64_t known = map()->version();
    ASSIGN_OR_RETURN(MetadataStore::Listing listing, store_.Read());
    RETURN_IF_ERROR(Check(listing, known));
    Learn(listing.map);
    listing.map.set_version(listing.map.version() + 1);
    if (!edit(listing.map, listing.processes)) return absl::OkStatus();
    const absl::StatusOr<bool> swapped = store_.Swap(listing.map_revision, listing.map);
    if (!swapped.ok()) {
      Note(&Pool::write_error_, swapped.status());
      return swapped.status();
    }
    if (!*swapped) continue;
    Learn(listing.map);
    return absl::OkStatus();
  }
}

void Pool::SetDiskError(std::string_view error) {
  const MutexLock lock(mu_);
  // The words change with each try, and every change would wake the whole pool.
  if (error.empty() == entry_.disk_error().empty()) return;
  entry_.set_disk_error(error);
  wakeup_.Wake();
}

void Pool::AnnounceStop() {
  mu_.lock();
  entry_.set_stopping(true);
  mu_.unlock();
  if (!view().error.ok()) return;
  const MutexLock lock(lease_);
  Renew().IgnoreError();
}

void Pool::Leave() {
  const MutexLock lock(lease_);
  if (!std::exchange(left_, true)) store_.Leave();
}

// A watch can fall silent without ending. But etcd's revision also rises with the keys of whoever
// else uses it, so a difference is only a reason to read everything again now and then.
void Pool::RestartWatchIfBehind(int64_t revision) {
  const ReaderMutexLock lock(mu_);
  const bool stuck = revision != revision_ && behind_at_ == revision_;
  behind_at_ = revision == revision_ ? std::nullopt : std::optional(revision_);
  if (!stuck || Now() - watch_restarted_ < CheckPeriod(view_.processes)) return;
  watch_restarted_ = Now();
  restart_watch_ = true;
}

absl::Status Pool::Renew() {
  if (left_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int64_t revision, store_.Renew());
  if (revision != 0) RestartWatchIfBehind(revision);
  v1::Process entry;
  {
    const ReaderMutexLock lock(mu_);
    // Only a process that belongs in this cluster may be seen by it.
    if (!read_error_.ok()) return absl::OkStatus();
    const v1::Process* listed = AtAddressOf(self_, view_.processes);
    // At first the key may be that of the process's previous life. Later, two would fight over it.
    if (listed != nullptr && !IsSame(*listed, self_) && Now() - registered_ > kRenewal &&
        registered_ != absl::InfinitePast())
      return absl::AlreadyExistsError("another process has registered at this one's address");
    const bool in_order = revision != 0 && write_error_.ok() && listed != nullptr &&
                          listed->SerializeAsString() == entry_.SerializeAsString();
    if (in_order && Now() - registered_ < CheckPeriod(view_.processes)) return absl::OkStatus();
    entry = entry_;
  }
  RETURN_IF_ERROR(store_.Register(entry));
  registered_ = Now();
  return absl::OkStatus();
}

void Pool::Keep() {
  // The watcher rings once etcd has first answered.
  wakeup_.WaitFor(absl::InfiniteDuration());
  while (!closed_.notified()) {
    lease_.lock();
    const absl::Status status = Renew();
    lease_.unlock();
    if (closed_.notified()) return;
    Note(&Pool::write_error_, status);
    wakeup_.WaitFor(status.ok() ? kRenewal : kRenewal / 2);
  }
}

}  // namespace paramd
