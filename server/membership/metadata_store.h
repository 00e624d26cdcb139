#ifndef PARAMD_SERVER_MEMBERSHIP_METADATA_STORE_H_
#define PARAMD_SERVER_MEMBERSHIP_METADATA_STORE_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/pool.pb.h"

namespace paramd {

using Processes = std::vector<v1::Process>;

// What a pool needs of etcd. A call gives up within about a second. Thread-safe.
class MetadataStore {
 public:
  struct Listing {
    int64_t revision = 0;
    // Both are empty until the cluster has formed.
    v1::ClusterMap map;
    int64_t map_revision = 0;
    // Those whose lease lasts, by address.
    Processes processes;
  };

  virtual ~MetadataStore() = default;

  virtual absl::StatusOr<Listing> Read() = 0;
  // False if the map is no longer at that revision. After RESOURCE_EXHAUSTED, a Read tells whether
  // it has been swapped. After another error, it may yet be.
  virtual absl::StatusOr<bool> Swap(int64_t map_revision, const v1::ClusterMap& map) = 0;

  // No two of the next three may run at once.
  //
  // Prolongs the process's lease. Returns the present revision, or 0 if there is no lease.
  virtual absl::StatusOr<int64_t> Renew() = 0;
  // Sees to it that the process is listed as given, under a lease. It fails if etcd takes no
  // writes, even when there is nothing to change.
  virtual absl::Status Register(const v1::Process& process) = 0;
  // Ends the lease.
  virtual void Leave() = 0;

  // Calls `changed` with a fresh listing, and again after each change, until the connection ends or
  // it is `interrupted`. An error says why there is no listing.
  virtual absl::Status Watch(absl::FunctionRef<void(const Listing&)> changed,
                             const std::function<bool()>& interrupted) = 0;
  virtual void Close() = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMBERSHIP_METADATA_STORE_H_
