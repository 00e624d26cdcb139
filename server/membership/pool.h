#ifndef PARAMD_SERVER_MEMBERSHIP_POOL_H_
#define PARAMD_SERVER_MEMBERSHIP_POOL_H_

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "proto/base/executor.h"
#include "server/membership/metadata_store.h"
#include "server/runtime/problems.h"

namespace paramd {

using MapPtr = std::shared_ptr<const v1::ClusterMap>;

// One process's view of its pool. It keeps the process registered, and follows the map. While etcd
// is away, the view stays as it was. Thread-safe.
class Pool {
 public:
  struct View {
    // Its version is 0 until the cluster has formed.
    MapPtr map = std::make_shared<v1::ClusterMap>();
    Processes processes;
    // Why the view may be out of date, or why the map cannot be changed.
    absl::Status error = absl::UnavailableError("it has not answered yet");
  };

  // Changes a map that has its next version already. False if there is nothing to change.
  using Edit = absl::FunctionRef<bool(v1::ClusterMap& map, const Processes& processes)>;

  // A process that has data of a `cluster` joins no other. `changed` is called after each new view.
  Pool(MetadataStore& store, v1::Process self, uint64_t cluster, Problems& problems,
       std::function<void()> changed);
  ~Pool();

  const v1::Process& self() const { return self_; }
  View view() const;
  MapPtr map() const;

  // Edits the newest map by compare-and-swap, again if another process has come first. On success
  // the view is at least as new. After an error, the edit may yet take effect.
  absl::Status Update(Edit edit);
  // Takes on a newer map that a peer has seen.
  void Learn(const v1::ClusterMap& map);
  // These tell the others not to give this process a seat. The first does not wait for etcd.
  void SetDiskError(std::string_view error);
  void AnnounceStop();

  // Ends the registration for good. The view is still kept up.
  void Leave();

 private:
  // Refuses a listing of another cluster, or one with a map that is older than version `known`.
  absl::Status Check(const MetadataStore::Listing& listing, uint64_t known) const;
  void Watch();
  void Keep();
  // Prolongs the lease, and mends the registration if need be.
  absl::Status Renew() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lease_);
  // `revision` is the one that etcd has just given.
  void RestartWatchIfBehind(int64_t revision) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lease_);
  // Keeps the outcome of the latest read or write in `slot`, and reports the worse of the two.
  void Note(absl::Status Pool::* slot, const absl::Status& outcome);

  MetadataStore& store_;
  const v1::Process self_;
  Problems& problems_;
  const std::function<void()> changed_;

  Mutex lease_;
  bool left_ ABSL_GUARDED_BY(lease_) = false;
  // When Register last succeeded.
  absl::Time registered_ ABSL_GUARDED_BY(lease_) = absl::InfinitePast();
  // The view's revision at the previous renewal, if etcd's was another.
  std::optional<int64_t> behind_at_ ABSL_GUARDED_BY(lease_);
  absl::Time watch_restarted_ ABSL_GUARDED_BY(lease_) = absl::InfinitePast();
  std::atomic<bool> restart_watch_ = false;

  mutable Mutex mu_;
  View view_ ABSL_GUARDED_BY(mu_);
  // `self_`, with what the others are to know of its state.
  v1::Process entry_ ABSL_GUARDED_BY(mu_);
  uint64_t cluster_ ABSL_GUARDED_BY(mu_);
  int64_t revision_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status read_error_ ABSL_GUARDED_BY(mu_) = view_.error;
  absl::Status write_error_ ABSL_GUARDED_BY(mu_);

  // Has the keeper renew at once.
  Wakeup wakeup_;
  Notification closed_;
  Task keeper_;
  Task watcher_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMBERSHIP_POOL_H_
