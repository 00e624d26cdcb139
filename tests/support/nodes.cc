#include "tests/support/nodes.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "proto/base/cords.h"
#include "spdlog/spdlog.h"
#include "tests/support/matchers.h"

namespace paramd::testing {

Nodes::Nodes(uint32_t shards, std::function<void(NodeOptions&)> adjust)
    : adjust_(std::move(adjust)), disks_(shards) {
  spdlog::set_level(spdlog::level::off);
  Must(Start());
}

NodeOptions Nodes::OptionsOf(uint32_t shard) const {
  NodeOptions options{
      .shard = shard,
      .data_dir = "/data",
      // Without probes, only the node changes its disk, and tests can count the changes.
      .disk_timeout = absl::InfiniteDuration(),
      .max_memory_bytes = uint64_t{1} << 30,
      .snapshot_interval = absl::ZeroDuration()};
  for (uint32_t peer = 0; peer < shards(); ++peer)
    options.peers.push_back(absl::StrCat("node:", peer));
  if (adjust_) adjust_(options);
  return options;
}

absl::StatusOr<std::unique_ptr<Node>> Nodes::Open(uint32_t shard) {
  const NodeOptions options = OptionsOf(shard);
  return Node::Open(options, runtimes_.emplace_back(options, disks_[shard]), *this);
}

void Nodes::Replace(uint32_t shard) {
  Must(node(shard).Stop());
  replaced_.push_back(std::exchange(nodes_[shard], Must(Open(shard))));
}

absl::Status Nodes::Start() {
  for (uint32_t shard = 0; shard < shards(); ++shard) {
    ASSIGN_OR_RETURN(std::unique_ptr<Node> opened, Open(shard));
    nodes_.push_back(std::move(opened));
  }
  connected_ = true;
  for (const std::unique_ptr<Node>& started : nodes_) started->Start([](bool /*healthy*/) {});
  // Every turn of the leader's has the shards rejoin first.
  v1::PeerRequest join;
  join.mutable_join();
  Sign(OptionsOf(0), join);
  v1::PeerResponse response;
  return node().HandlePeer({}, join, response);
}

void Nodes::Drop() {
  connected_ = false;
  const std::unique_lock lock(mu_);
  nodes_.clear();
  if (replaced_.empty()) runtimes_.clear();
}

absl::Status Nodes::Stop() {
  absl::Status status;
  for (const std::unique_ptr<Node>& stopped : nodes_) status.Update(stopped->Stop());
  Drop();
  return status;
}

class Nodes::Wire final : public Channel {
 public:
  Wire(Nodes& nodes, uint32_t shard) : nodes_(nodes), shard_(shard) {}

  absl::Status Call(std::string_view /*method*/, const Message& message, absl::Time deadline,
                    Message& response, const std::function<bool()>& /*interrupted*/) override {
    const auto& request = static_cast<const v1::PeerRequest&>(message);
    const std::shared_lock lock(nodes_.mu_, std::try_to_lock);
    if (!lock || !nodes_.connected_ || (nodes_.drops && nodes_.drops(shard_, request)))
      return absl::UnavailableError("it cannot be reached");
    v1::PeerResponse sent;
    RETURN_IF_ERROR(nodes_.node(shard_).HandlePeer({"peer", deadline}, request, sent));
    return response.ParseFromString(sent.SerializeAsString())
               ? absl::OkStatus()
               : absl::InternalError("the reply is of another type");
  }

  absl::Status Subscribe(std::string_view /*method*/, const Message& /*request*/,
                         Message& /*response*/, absl::FunctionRef<bool()> /*on_response*/,
                         const std::function<bool()>& /*interrupted*/) override {
    return absl::UnimplementedError("peers make no such call");
  }

  void Close() override {}

 private:
  Nodes& nodes_;
  const uint32_t shard_;
};

std::unique_ptr<Channel> Nodes::Dial(const std::string& address, const Credentials& /*credentials*/,
                                     size_t /*rotation*/) {
  return std::make_unique<Wire>(*this, std::stoul(address.substr(address.find(':') + 1)));
}

void Nodes::Parse(const std::string& text, google::protobuf::Message& message) {
  Must(ParseText(text, message));
}

void Nodes::CreateCounter() {
  Must(Ask(&Node::Create,
           "definitions { name: 't' dim: 1 optimizer { sgd { lr: 1 } } init { constant {} } }"));
}

v1::Piece Nodes::CounterPiece(uint32_t shard) const {
  v1::Piece piece;
  piece.set_name("t");
  for (uint64_t id = 0; id < 20; ++id) {
    if (EqualRun(shard, shards())[RowSlot(id)]) piece.add_ids(id);
  }
  return piece;
}

v1::PushRequest Nodes::CountingPush(uint32_t shard, uint64_t trainer, uint64_t sequence) const {
  v1::PushRequest push;
  push.set_trainer(trainer);
  push.set_sequence(sequence);
  *push.add_pieces() = CounterPiece(shard);
  push.set_values(AsText(AsBytes(Floats(push.pieces(0).ids_size(), 1))));
  return push;
}

void Nodes::Count(int pushes) {
  for (int i = 0; i < pushes; ++i) {
    ++sequence_;
    for (uint32_t shard = 0; shard < shards(); ++shard) {
      v1::Values reply;
      Must(node(shard).Push({}, CountingPush(shard, 1, sequence_), reply));
    }
  }
}

absl::StatusOr<Floats> Nodes::Counts(std::optional<uint32_t> only) {
  Floats counts;
  for (uint32_t shard = 0; shard < shards(); ++shard) {
    if (only.value_or(shard) != shard) continue;
    v1::PullRequest pull;
    *pull.add_pieces() = CounterPiece(shard);
    v1::Values reply;
    RETURN_IF_ERROR(node(shard).Pull({}, pull, reply));
    Floats rows(pull.pieces(0).ids_size());
    CordReader(reply.values()).CopyTo(AsMutableBytes(rows));
    for (const float row : rows) counts.push_back(-row);
  }
  return counts;
}

}  // namespace paramd::testing
