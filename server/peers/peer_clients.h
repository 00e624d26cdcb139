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

// Who the other shards are just now, and the lines to them. Thread-safe.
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

  // The leader signs with its own term, whatever the map has come to say.
  void set_term(uint64_t term) { term_ = term; }
  // A signed request for that shard, with nothing in it yet.
  v1::PeerRequest Envelope(uint32_t shard) const;
  // Signs the request, and calls the shard's primary.
  absl::Status Call(uint32_t shard, v1::PeerRequest request, absl::Time deadline,
                    v1::PeerResponse& response);

  // Fails the calls to those that are primaries no longer.
  void Prune();
  // Fails all calls, and all later ones.
  void Close();

 private:
  const NodeOptions& options_;
  Network& network_;
  const std::function<MapPtr()> map_;
  std::atomic<uint64_t> term_ = 0;

  Mutex mu_;
  // By shard and term.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<PeerChannel>> channels_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_PEERS_PEER_CLIENTS_H_
