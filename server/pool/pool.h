#ifndef PARAMD_SERVER_POOL_POOL_H_
#define PARAMD_SERVER_POOL_POOL_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "server/pool/registry.h"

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
    // Why the view may be out of date.
    absl::Status error = absl::UnavailableError("it has not answered yet");
  };

  // Changes a map that has its next version already. False if there is nothing to change.
  using Edit = absl::FunctionRef<bool(v1::ClusterMap& map, const Processes& processes)>;

  // A process that has data of a `cluster` joins no other. `changed` is called after each new view.
  Pool(Registry& registry, v1::Process self, uint64_t cluster, std::function<void()> changed);
  ~Pool();

  const v1::Process& self() const { return self_; }
  View view() const;
  MapPtr map() const;

  // Edits the newest map by compare-and-swap, again if another process has come first. On success
  // the view is at least as new. After an error, the edit may yet take effect.
  absl::Status Update(Edit edit);
  // Takes on a newer map that a peer has seen.
  void Learn(const v1::ClusterMap& map);
  // Ends the registration for good. The view is still kept up.
  void Leave();

 private:
  absl::StatusOr<Registry::Listing> Read();
  void Note(const absl::Status& error);
  void Keep();

  Registry& registry_;
  const v1::Process self_;
  const std::function<void()> changed_;

  absl::Mutex lease_;
  bool left_ ABSL_GUARDED_BY(lease_) = false;

  mutable absl::Mutex mu_;
  View view_ ABSL_GUARDED_BY(mu_);
  uint64_t cluster_ ABSL_GUARDED_BY(mu_);
  int64_t revision_ ABSL_GUARDED_BY(mu_) = 0;
  bool complained_ ABSL_GUARDED_BY(mu_) = false;

  absl::Notification closed_;
  std::jthread keeper_;
  std::jthread watcher_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_POOL_POOL_H_
