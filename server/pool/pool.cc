#include "server/pool/pool.h"

#include "proto/status_macros.h"
#include "server/pool/placements.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// A quarter of the lease.
constexpr absl::Duration kRenewal = absl::Milliseconds(500);

}  // namespace

Pool::Pool(Registry& registry, v1::Process self, uint64_t cluster, std::function<void()> changed)
    : registry_(registry),
      self_(std::move(self)),
      changed_(std::move(changed)),
      cluster_(cluster),
      keeper_([this] { Keep(); }),
      watcher_([this] {
        do {
          registry_.Watch([&] { Read().IgnoreError(); });
        } while (!closed_.WaitForNotificationWithTimeout(kRenewal / 2));
      }) {}

Pool::~Pool() {
  closed_.Notify();
  registry_.Close();
}

Pool::View Pool::view() const {
  const absl::ReaderMutexLock lock(mu_);
  return view_;
}

MapPtr Pool::map() const {
  const absl::ReaderMutexLock lock(mu_);
  return view_.map;
}

void Pool::Note(const absl::Status& error) {
  const absl::MutexLock lock(mu_);
  if (!error.ok() && (!complained_ || error.code() != view_.error.code()))
    spdlog::warn("etcd cannot be used: {}", error.message());
  if (error.ok() && complained_) spdlog::info("etcd can be used again");
  complained_ = !error.ok();
  view_.error = error;
}

absl::StatusOr<Registry::Listing> Pool::Read() {
  absl::StatusOr<Registry::Listing> listing = registry_.Read();
  if (listing.ok()) {
    const absl::MutexLock lock(mu_);
    if (cluster_ != 0 && listing->map.cluster() != cluster_) {
      listing = absl::FailedPreconditionError(
          "it has no map of the cluster whose data this process has. Check --etcd and "
          "--etcd-prefix, or see \"If etcd loses its data\" in the manual");
    } else if (listing->revision >= revision_) {
      revision_ = listing->revision;
      view_.processes = listing->processes;
      cluster_ = listing->map.cluster();
      if (listing->map.version() > view_.map->version())
        view_.map = std::make_shared<v1::ClusterMap>(listing->map);
    }
  }
  Note(listing.status());
  changed_();
  return listing;
}

void Pool::Learn(const v1::ClusterMap& map) {
  {
    const absl::MutexLock lock(mu_);
    if (map.cluster() != cluster_ || map.version() <= view_.map->version() || !IsUsable(map))
      return;
    view_.map = std::make_shared<v1::ClusterMap>(map);
  }
  changed_();
}

absl::Status Pool::Update(Edit edit) {
  while (true) {
    const uint64_t known = map()->version();
    ASSIGN_OR_RETURN(Registry::Listing listing, Read());
    if (listing.map.version() < known)
      return absl::FailedPreconditionError("etcd has gone back to an older map");
    listing.map.set_version(listing.map.version() + 1);
    if (!edit(listing.map, listing.processes)) return absl::OkStatus();
    ASSIGN_OR_RETURN(const bool swapped, registry_.Swap(listing.map_revision, listing.map));
    if (!swapped) continue;
    Learn(listing.map);
    return absl::OkStatus();
  }
}

void Pool::Leave() {
  const absl::MutexLock lock(lease_);
  left_ = true;
  registry_.Leave();
}

void Pool::Keep() {
  const auto renew = [&] {
    // Only a process that belongs in this cluster may be seen by it.
    if (!view().error.ok() && !Read().ok()) return false;
    const absl::MutexLock lock(lease_);
    if (left_) return true;
    const absl::StatusOr<int64_t> revision = registry_.Renew(self_);
    if (!revision.ok()) Note(revision.status());
    mu_.lock();
    const bool behind = revision.value_or(0) > revision_;
    mu_.unlock();
    // A watch can fall silent without ending.
    if (behind) Read().IgnoreError();
    return revision.ok();
  };
  while (!closed_.WaitForNotificationWithTimeout(renew() ? kRenewal : kRenewal / 2)) {
  }
}

}  // namespace paramd
