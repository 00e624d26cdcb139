#ifndef PARAMD_SERVER_PEERS_PEER_CLIENTS_H_
#define PARAMD_SERVER_PEERS_PEER_CLIENTS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "proto/net/network.h"
#include "server/membership/pool.h"
#include "server/peers/peer_channel.h"
#include "server/runtime/options.h"

namespace paramd {

// Gives the pool's map or, if that is null, the one that --peers stands for.
std::function<MapPtr()> MapSource(const NodeOptions& options, const Pool* pool);

// Signs a request as coming from this shard.
void Sign(const NodeOptions& options, v1::PeerRequest& request);

// Who the other shards are just now, and the channels to them. Thread-safe.
class PeerClients {
 public:
  PeerClients(const NodeOptions& options, Network& network, std::function<MapPtr()> map)
      : options_(options), network_(network), map_(std::move(map)) {}

  MapPtr map() const { return map_(); }
  // A channel of its own to any process.
  std::unique_ptr<PeerChannel> Dial(const std::string& address) const {
    return std::make_unique<PeerChannel>(network_.Dial(address, options_.credentials));
  }
  // Such as "shard 2 (127.0.0.1:7402)".
  std::string Label(uint32_t shard) const;

  // From now on, calls are signed with the leader's own term, whatever the map comes to say, and
  // those for the leader go straight to `self`.
  void Lead(uint64_t term, PeerHandler& self) {
    term_ = term;
    self_ = &self;
  }
  // A signed request for that shard, with nothing in it yet.
  v1::PeerRequest Envelope(uint32_t shard) const;
  // Calls the shard's primary. `envelope` has whatever the call needs beside its signature.
  template <typename Request>
  absl::StatusOr<ReplyTo<Request>> Call(uint32_t shard, Request request, absl::Time deadline,
                                        v1::PeerRequest envelope = {}) {
    ReplyTo<Request> reply;
    RETURN_IF_ERROR(Send(shard, Enclose(std::move(envelope), std::move(request)), deadline, reply));
    return reply;
  }

  // Fails the calls to those that are primaries no longer.
  void Prune();
  // Fails all calls, and all later ones.
  void Close();

 private:
  absl::Status Send(uint32_t shard, v1::PeerRequest request, absl::Time deadline,
                    google::protobuf::MessageLite& reply);

  const NodeOptions& options_;
  Network& network_;
  const std::function<MapPtr()> map_;
  std::atomic<uint64_t> term_ = 0;
  std::atomic<PeerHandler*> self_ = nullptr;

  Mutex mu_;
  // By shard and term.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<PeerChannel>> channels_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_PEERS_PEER_CLIENTS_H_
