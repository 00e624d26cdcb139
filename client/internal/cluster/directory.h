#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_DIRECTORY_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_DIRECTORY_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/base/mutex.h"
#include "proto/net/address.h"
#include "proto/net/network.h"
#include "proto/paramd.pb.h"

namespace paramd::internal {

// The cluster's map, as it was at some time.
struct Map {
  uint32_t shards() const { return addresses.size(); }
  // Only the map of a cluster with etcd ever changes.
  bool pooled() const { return version != 0; }
  // Such as "shard 2 (127.0.0.1:7402)".
  std::string Label(uint32_t shard) const;

  uint64_t version = 0;
  uint64_t epoch = 0;
  std::vector<Address> addresses;
  std::vector<uint32_t> shard_of_slot;
  // Every process that can be asked for a newer one.
  std::vector<std::string> sources;
};

using MapPtr = std::shared_ptr<const Map>;

// What a call ends with if the slots are no longer as it had them. It is to be divided afresh.
absl::Status Resized();
bool IsResized(const absl::Status& status);

// How often a client asks for the map while a shard is silent, and while it fails.
inline constexpr absl::Duration kSilentPeriod = absl::Milliseconds(90);
inline constexpr absl::Duration kFailingPeriod = absl::Milliseconds(15);

// Addresses with commas between them.
absl::StatusOr<std::vector<Address>> ParseAddresses(std::string_view text);

// A client's newest map, and its channels to the processes in it. Thread-safe.
class Directory {
 public:
  Directory(Network& network, Credentials credentials, v1::Caller caller,
            std::vector<Address> given)
      : network_(network),
        credentials_(std::move(credentials)),
        caller_(std::move(caller)),
        given_(std::move(given)) {}

  const Credentials& credentials() const { return credentials_; }
  MapPtr map() const;
  uint64_t version() const { return version_; }
  std::shared_ptr<Channel> ChannelTo(const std::string& address);

  // Takes on the map that the process at `from` has sent, if it is the first or a newer one.
  absl::Status Adopt(const std::string& from, const v1::Cluster& cluster);

  // Asks a process other than the `silent` one for its map, unless that was done within `period`.
  void Refresh(absl::Duration period, const std::string& silent = {});

 private:
  Network& network_;
  const Credentials credentials_;
  const v1::Caller caller_;
  const std::vector<Address> given_;
  std::atomic<uint64_t> version_ = 0;

  mutable Mutex mu_;
  MapPtr map_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, std::shared_ptr<Channel>> channels_ ABSL_GUARDED_BY(mu_);
  absl::Time refreshed_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  size_t next_source_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_DIRECTORY_H_
