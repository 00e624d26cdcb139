#include "server/peers/peer_clients.h"

#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "server/membership/placements.h"

namespace paramd {

std::function<MapPtr()> MapSource(const NodeOptions& options, const Pool* pool) {
  if (pool != nullptr) return [pool] { return pool->map(); };
  auto map = std::make_shared<v1::ClusterMap>();
  *map->mutable_placement() = FirstPlacement(options.peers.size());
  for (const std::string& peer : options.peers)
    map->add_seats()->mutable_primary()->set_address(peer);
  return [map] { return map; };
}

void Sign(const NodeOptions& options, v1::PeerRequest& request) {
  request.set_protocol(kProtocolVersion);
  request.mutable_shards()->Assign(options.peers.begin(), options.peers.end());
  request.set_sender(options.shard);
}

std::string PeerClients::Label(uint32_t shard) const {
  const MapPtr known = map();
  const int seat = static_cast<int>(shard);
  return absl::StrFormat(
      "shard %d (%s)", shard,
      seat < known->seats_size() ? known->seats(seat).primary().address() : "gone");
}

v1::PeerRequest PeerClients::Envelope(uint32_t shard) const {
  v1::PeerRequest request;
  Sign(options_, request);
  request.set_cluster(map()->cluster());
  request.set_to(shard);
  request.set_term(term_);
  return request;
}

absl::Status PeerClients::Send(uint32_t shard, v1::PeerRequest request, absl::Time deadline,
                               google::protobuf::MessageLite& reply) {
  request.MergeFrom(Envelope(shard));
  if (PeerHandler* self = self_; self != nullptr && shard == kLeader)
    return self->Handle(request, deadline, reply);
  std::shared_ptr<PeerChannel> channel;
  {
    const MutexLock lock(mu_);
    const MapPtr known = map();
    const int index = static_cast<int>(shard);
    if (closed_) return absl::UnavailableError("the caller is stopping");
    if (index >= known->seats_size()) return absl::UnavailableError("the map has no such shard");
    std::shared_ptr<PeerChannel>& kept = channels_[{index, known->seats(index).term()}];
    if (kept == nullptr) kept = Dial(known->seats(index).primary().address());
    channel = kept;
  }
  return channel->Send(request, deadline, reply);
}

void PeerClients::Prune() {
  const MutexLock lock(mu_);
  const MapPtr known = map();
  std::erase_if(channels_, [&](const auto& entry) {
    const auto& [shard, term] = entry.first;
    const bool gone = shard >= known->seats_size() || known->seats(shard).term() != term;
    if (gone) entry.second->Close();
    return gone;
  });
}

void PeerClients::Close() {
  const MutexLock lock(mu_);
  closed_ = true;
  for (const auto& [seat, channel] : channels_) channel->Close();
}

}  // namespace paramd
