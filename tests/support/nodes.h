#ifndef PARAMD_TESTS_SUPPORT_NODES_H_
#define PARAMD_TESTS_SUPPORT_NODES_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <string>
#include <vector>

#include "proto/base/environment.h"
#include "server/api/node.h"
#include "tests/support/fake_file_system.h"

namespace paramd::testing {

// A cluster in this process, without sockets, in which each shard has a fake disk.
class Nodes final : private Network {
 public:
  // `adjust` changes each node's options.
  explicit Nodes(uint32_t shards, std::function<void(NodeOptions&)> adjust = {});
  ~Nodes() override { Drop(); }

  uint32_t shards() const { return disks_.size(); }
  Node& node(uint32_t shard = 0) { return *nodes_[shard]; }
  FakeFileSystem& disk(uint32_t shard = 0) { return disks_[shard]; }

  // Starts all nodes, and waits until they serve.
  absl::Status Start();
  // Ends them as a crash does, or else as SIGTERM does.
  void Drop();
  absl::Status Stop();
  // Stops a follower and opens it again, but leaves it to the leader to notice.
  void Replace(uint32_t shard);

  // While this returns true for a shard and a request, the request does not reach it.
  std::function<bool(uint32_t shard, const v1::PeerRequest&)> drops;

  // Calls a method of a node with a request in text format.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(absl::Status (Node::*method)(const paramd::Call&, const Request&,
                                                            Response&),
                               const std::string& text, uint32_t shard = 0) {
    Request request;
    Parse(text, request);
    Response response;
    const absl::Status status =
        (node(shard).*method)({"test", Now() + absl::Seconds(20)}, request, response);
    if (!status.ok()) return status;
    return response;
  }

  // A table "t" of dim 1, in which each push takes 1 from rows 0 to 19.
  void CreateCounter();
  // That shard's share of the push.
  v1::PushRequest CountingPush(uint32_t shard, uint64_t trainer, uint64_t sequence) const;
  void Count(int pushes);
  // Minus the rows, or only those of one shard.
  absl::StatusOr<std::vector<float>> Counts(std::optional<uint32_t> only = std::nullopt);

 private:
  NodeOptions OptionsOf(uint32_t shard) const;
  absl::StatusOr<std::unique_ptr<Node>> Open(uint32_t shard);
  static void Parse(const std::string& text, google::protobuf::Message& message);
  v1::Piece CounterPiece(uint32_t shard) const;

  class Wire;
  std::unique_ptr<Channel> Dial(const std::string& address, const Credentials& /*credentials*/,
                                size_t /*rotation*/) override;

  const std::function<void(NodeOptions&)> adjust_;
  std::deque<FakeFileSystem> disks_;
  std::deque<Runtime> runtimes_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::vector<std::unique_ptr<Node>> replaced_;
  // Calls between nodes hold it shared, so that none is under way when the nodes go.
  std::shared_mutex mu_;
  std::atomic<bool> connected_ = false;
  uint64_t sequence_ = 0;
};

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_NODES_H_
