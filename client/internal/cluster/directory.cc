#include "client/internal/cluster/directory.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {

namespace {

constexpr std::string_view kResizedPayload = "paramd/resized";

}  // namespace

absl::Status Resized() {
  absl::Status status = absl::UnavailableError("the cluster has been resized");
  status.SetPayload(kResizedPayload, {});
  return status;
}

bool IsResized(const absl::Status& status) {
  return status.GetPayload(kResizedPayload).has_value();
}

std::string Map::Label(uint32_t shard) const {
  return absl::StrFormat("shard %d (%s)", shard,
                         shard < shards() ? addresses[shard].ToString() : "gone");
}

absl::StatusOr<std::vector<Address>> ParseAddresses(std::string_view text) {
  std::vector<Address> addresses;
  for (const std::string_view one : absl::StrSplit(text, ',')) {
    ASSIGN_OR_RETURN(Address address, Address::Parse(absl::StripAsciiWhitespace(one)));
    addresses.push_back(std::move(address));
  }
  return addresses;
}

MapPtr Directory::map() const {
  const ReaderMutexLock lock(mu_);
  return map_;
}

std::shared_ptr<Channel> Directory::ChannelTo(const std::string& address) {
  const MutexLock lock(mu_);
  std::shared_ptr<Channel>& channel = channels_[address];
  if (channel == nullptr) channel = network_.Dial(address, credentials_);
  return channel;
}

absl::Status Directory::Adopt(const std::string& from, const v1::Cluster& cluster) {
  Map map{.version = cluster.version(),
          .epoch = cluster.epoch(),
          .shard_of_slot = {cluster.slots().begin(), cluster.slots().end()}};
  for (const std::string& shard : cluster.shards()) {
    // The given address may be a proxy's or a tunnel's, and is known to work.
    const bool given = !map.pooled() && map.shards() == cluster.self();
    ASSIGN_OR_RETURN(Address address, Address::Parse(given ? from : shard));
    map.addresses.push_back(std::move(address));
  }
  if (map.shard_of_slot.size() != kSlots || std::ranges::max(map.shard_of_slot) >= map.shards())
    return absl::FailedPreconditionError(absl::StrCat(from, " sent no usable cluster map"));
  std::set<std::string> sources(cluster.others().begin(), cluster.others().end());
  for (const Address& address : map.addresses) sources.insert(address.ToString());
  for (const Address& address : given_) sources.insert(address.ToString());
  map.sources.assign(sources.begin(), sources.end());

  const MutexLock lock(mu_);
  if (map_ == nullptr) next_source_ = RandomId();  // Trainers are not all to ask the same process.
  if (map_ != nullptr && map.version <= map_->version) return absl::OkStatus();
  absl::erase_if(channels_, [&](const auto& channel) { return !sources.contains(channel.first); });
  map_ = std::make_shared<Map>(std::move(map));
  version_ = map_->version;
  return absl::OkStatus();
}

void Directory::Refresh(absl::Duration period, const std::string& silent) {
  constexpr int kTries = 3;
  constexpr absl::Duration kPatience = absl::Milliseconds(250);
  const MapPtr known = map();
  {
    const MutexLock lock(mu_);
    if (!known->pooled() || Now() - refreshed_ < period) return;
    refreshed_ = Now();
  }
  v1::GetClusterRequest request;
  *request.mutable_caller() = caller_;
  request.set_map_only(true);
  const absl::Time deadline = Now() + kPatience;
  for (int tries = 0; tries < kTries && Now() < deadline; ++tries) {
    mu_.lock();
    const std::string& source = known->sources[next_source_++ % known->sources.size()];
    mu_.unlock();
    v1::Cluster cluster;
    if ((source != silent || known->sources.size() == 1) &&
        ChannelTo(source)->Call("Paramd/GetCluster", request, deadline, cluster).ok() &&
        Adopt(source, cluster).ok())
      return;
  }
}

}  // namespace paramd::internal
