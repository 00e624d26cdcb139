#ifndef PARAMD_SERVER_POOL_REGISTRY_H_
#define PARAMD_SERVER_POOL_REGISTRY_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/pool.pb.h"

namespace paramd {

using Processes = std::vector<v1::Process>;

// What a pool needs of etcd. A call gives up within about a second. Thread-safe.
class Registry {
 public:
  struct Listing {
    int64_t revision = 0;
    // Both are empty until the cluster has formed.
    v1::ClusterMap map;
    int64_t map_revision = 0;
    // Those whose lease lasts, by address.
    Processes processes;
  };

  virtual ~Registry() = default;

  virtual absl::StatusOr<Listing> Read() = 0;
  // False if the map is no longer at that revision. After an error, it may yet be swapped.
  virtual absl::StatusOr<bool> Swap(int64_t map_revision, const v1::ClusterMap& map) = 0;

  // Prolongs the process's lease, or registers it under a new one. Returns the present revision.
  virtual absl::StatusOr<int64_t> Renew(const v1::Process& process) = 0;
  // Ends the lease. Neither may be called while the other runs.
  virtual void Leave() = 0;

  // Calls `changed` at once and after each change, until the connection or the registry is closed.
  virtual void Watch(absl::FunctionRef<void()> changed) = 0;
  virtual void Close() = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_POOL_REGISTRY_H_
