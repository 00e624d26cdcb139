#ifndef PARAMD_CLIENT_INTERNAL_PIPES_EXCHANGE_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_EXCHANGE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/internal/cluster/directory.h"
#include "google/protobuf/arena.h"
#include "proto/base/bytes.h"
#include "proto/paramd.pb.h"

namespace paramd::internal {

// One request, and the memory that it reads and that its reply fills.
struct Message {
  // Weights that arrive encoded, and where they belong.
  struct Expansion {
    v1::Encoding encoding;
    std::byte* from;
    MutableBytes to;
  };

  size_t OperandBytes() const;
  size_t OutputBytes() const;

  uint32_t shard = 0;
  v1::ExchangeRequest* request = nullptr;
  // Joined, they are the `values` of a push.
  std::vector<Bytes> operands;
  std::vector<MutableBytes> outputs;
  // For each piece that it reads, an index in Exchange::versions.
  std::vector<uint32_t> reads;
  std::vector<Expansion> expansions;
};

// All that one call sends, and how far it has got.
struct Exchange {
  struct Shard {
    // How many messages may be sent for now.
    size_t sendable() const { return std::min(limit, messages.size()); }
    bool done() const { return answered >= sendable(); }

    std::vector<Message> messages;
    size_t limit = SIZE_MAX;
    size_t answered = 0;
    // What the shard last said that the request waits for.
    std::string waiting;
    uint64_t rows_skipped = 0;
    v1::RoundReport round;
    // What its rounds will buffer, as ReserveRequest counts it.
    uint64_t buffered_bytes = 0;
  };

  explicit Exchange(MapPtr divided_by) : map(std::move(divided_by)), shards(map->shards()) {}

  // Whether a reply carries the bytes of its message's outputs.
  static bool HasValues(const v1::Values& reply) {
    return !reply.unread() && !reply.unchanged() && reply.waiting().empty();
  }

  // Takes all but the values of the reply to a shard's first unanswered message. If the reply says
  // `waiting`, the message is to be sent again.
  void Accept(Shard& shard, const v1::Values& reply);

  // Returns a copy that lasts as long as the exchange.
  Bytes Keep(Bytes values) const;

  // Copies the operands that are not yet answered, and drops the outputs, so that the exchange can
  // be finished after its call has returned.
  void Detach();

  std::unique_ptr<google::protobuf::Arena> arena = std::make_unique<google::protobuf::Arena>();
  MapPtr map;
  // The highest that a shard has reported.
  uint64_t map_version = 0;
  std::vector<Shard> shards;
  // Some output was not filled, though its message was applied.
  bool unread = false;
  // Some shard has crashed during the push, and lacks its share.
  bool missed = false;
  // Some shard has taken a message, or may have.
  bool may_have_begun = false;
  // No shard may get its last message before all have answered their others.
  bool ends_together = false;
  // The lowest that any piece of each output has had.
  std::vector<uint64_t> versions;
  // By generation.
  std::map<uint64_t, v1::Outcome> outcomes;
  // The generations whose staleness the leader has yet to measure, for all shards.
  std::vector<uint64_t> to_weigh;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_EXCHANGE_H_
