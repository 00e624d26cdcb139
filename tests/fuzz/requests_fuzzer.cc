// The request handlers, on a shard that has a tensor of every kind. An input is a few requests,
// each a byte for its method, a byte for its length, and then bytes that are merged into a working
// request.

#include "proto/base/environment.h"
#include "tests/support/configs.h"
#include "tests/support/nodes.h"

namespace paramd {
namespace {

using testing::FromText;

constexpr std::string_view kTensors = R"(
  definitions { name: "d" shape: 4 optimizer { adam {} clip_norm: 1 } init { constant {} } }
  definitions { name: "t" dim: 2 optimizer { rowwise_adagrad {} } admit_after: 2 expire_after: 2 }
  definitions { name: "s" dim: 2 optimizer { sgd {} } mode { kind: SYNC quorum: 1 } }
  definitions { name: "r" shape: 4 optimizer { sgd {} } init { constant {} } mode { kind: SYNC } }
  definitions { name: "b" shape: 4 optimizer { sgd {} } init { constant {} } mode { kind: BOUNDED } }
  definitions { name: "a" dim: 2 optimizer { sgd {} } mode { on_stale: DAMP } }
  definitions { name: "i" dim: 1 type: INT64 }
  definitions { name: "alias" shape: 4 shares: "d" })";

constexpr auto kPushes = std::to_array<std::string_view>(
    {R"(pieces { name: "d" reply: true } values: "0000111122223333")",
     R"(pieces { name: "t" ids: [1, 1] reply: true } pull { name: "d" with_state: true } values: "0000111122223333")",
     R"(trainer: 1 sequence: 1 wait_millis: 1 pieces { name: "s" ids: [1, 2] } values: "0000111122223333")",
     R"(trainer: 2 sequence: 1 more: true steps { name: "r" record: "x" } steps { name: "b" absent: true })",
     R"(trainer: 2 sequence: 1 part: 1 wait_millis: 1 pieces { name: "r" encoding: INT8 } values: "00001234")",
     R"(trainer: 3 sequence: 1 steps { name: "a" version: 0 } pieces { name: "a" ids: 7 encoding: FLOAT16 } values: "0011")",
     R"(kind: ADD pieces { name: "i" ids: [1, 2] distinct: true } values: "0000111122223333")",
     R"(kind: LOAD pieces { name: "r" with_state: true } values: "0000111122223333")"});

template <typename Request, typename Response>
void Ask(Node& node, absl::Status (Node::*method)(const Call&, const Request&, Response&),
         std::string_view working, const std::string& changes, bool shared = false) {
  // Either over the whole request, or over its first piece or definition.
  auto request = FromText<Request>(working);
  google::protobuf::Message* changed = &request;
  if constexpr (requires { request.pieces(); }) {
    if (changes.size() % 2 == 1 && !request.pieces().empty()) changed = request.mutable_pieces(0);
  }
  if constexpr (requires { request.definitions(); }) {
    if (changes.size() % 2 == 1) changed = request.mutable_definitions(0);
  }
  if (!changed->MergeFromString(changes)) return;
  Response response;
  (node.*method)({.deadline = Now() + absl::Milliseconds(4), .route = {.shared = shared}}, request,
                 response)
      .IgnoreError();
}

void AskOne(Node& node, std::string_view& input) {
  const auto method = static_cast<uint8_t>(input[0]);
  const std::string changes(input.substr(2, static_cast<uint8_t>(input[1])));
  input.remove_prefix(2 + changes.size());
  const auto ask = [&](auto handler, std::string_view working) {
    Ask(node, handler, working, changes, method >= 128);
  };
  switch (method % 32) {
    case 0:
      return ask(&Node::GetCluster, "");
    case 1:
      return ask(&Node::Create,
                 R"(creator: 1 definitions { name: "n" shape: 2 optimizer { ftrl {} } })");
    case 2:
      return ask(&Node::Remove, R"(name: "r")");
    case 3:
      return ask(&Node::Describe, "rank: 0");
    case 4:
      return ask(&Node::Pull,
                 R"(pieces { name: "t" ids: 1 reply_encoding: BFLOAT16 } await { name: "d" })");
    case 5:
      return ask(&Node::Heartbeat, "trainer: 1 wish: PAUSE");
    case 6:
      return ask(&Node::GetStatus, "");
    case 7:
      return ask(&Node::Set, R"(name: "d" lr: 1)");
    case 8:
      return ask(&Node::Digest, "");
    case 9:
      return ask(&Node::SaveSnapshot, R"(name: "one" id: 1)");
    case 10:
      return ask(&Node::ListSnapshots, "");
    case 11:
      return ask(&Node::VerifySnapshot, R"(name: "one")");
    case 12:
      return ask(&Node::RemoveSnapshot, R"(name: "one")");
    case 13:
      return ask(&Node::Restore, R"(name: "one")");
    case 14:
      return ask(&Node::ReadPart, "snapshot: 1 bytes: 16");
    case 15:
      return ask(&Node::WritePart, R"(restore: 2 data: "x")");
    default:
      return ask(&Node::Push, kPushes[method % kPushes.size()]);
  }
}

}  // namespace
}  // namespace paramd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  paramd::testing::Nodes nodes(1, [](paramd::NodeOptions& options) {
    options.max_memory_bytes = uint64_t{32} << 20;
    options.remembered_trainers = 2;
    options.cut.silence = absl::Milliseconds(1);
  });
  nodes.Ask(&paramd::Node::Create, std::string(paramd::kTensors)).value();
  std::string_view input(reinterpret_cast<const char*>(data), size);
  for (int i = 0; i < 24 && input.size() >= 2; ++i) paramd::AskOne(nodes.node(), input);
  return 0;
}
