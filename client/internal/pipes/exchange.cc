#include "client/internal/pipes/exchange.h"

#include <algorithm>

#include "optimizer/encoding.h"

namespace paramd::internal {

namespace {

template <typename Spans>
size_t TotalSize(const Spans& spans) {
  size_t bytes = 0;
  for (const auto span : spans) bytes += span.size();
  return bytes;
}

void DropOutputs(Message& message) {
  message.outputs.clear();
  message.reads.clear();
  message.expansions.clear();
  v1::PushRequest& push = *message.request->mutable_push();
  push.clear_pull();
  for (v1::Piece& piece : *push.mutable_pieces()) piece.clear_reply();
}

}  // namespace

size_t Message::OperandBytes() const { return TotalSize(operands); }
size_t Message::OutputBytes() const { return TotalSize(outputs); }

void Exchange::Accept(Shard& shard, const v1::Values& reply) {
  Message& message = shard.messages[shard.answered];
  may_have_begun = true;
  map_version = std::max(map_version, reply.map_version());
  shard.waiting = reply.waiting();
  shard.rows_skipped = reply.rows_skipped();
  if (reply.has_round()) shard.round = reply.round();
  missed |= reply.missed();
  for (const v1::Outcome& outcome : reply.outcomes())
    outcomes.try_emplace(outcome.generation(), outcome);
  if (shard.waiting.empty()) {
    unread |= reply.unread();
    for (const auto& [encoding, from, to] : message.expansions) {
      if (HasValues(reply)) Decode(encoding, v1::FLOAT32, from, to);
    }
    for (size_t i = 0; i < std::min<size_t>(message.reads.size(), reply.versions_size()); ++i) {
      uint64_t& version = versions[message.reads[i]];
      version = std::min(version, reply.versions(static_cast<int>(i)));
    }
    ++shard.answered;
  } else if (message.request->has_push()) {
    // The shard has the data.
    unread |= !message.outputs.empty();
    DropOutputs(message);
    message.operands.clear();
    message.request->mutable_push()->clear_pieces();
  }
}

Bytes Exchange::Keep(Bytes values) const {
  auto* copy = google::protobuf::Arena::CreateArray<std::byte>(arena.get(), values.size());
  std::ranges::copy(values, copy);
  return {copy, values.size()};
}

void Exchange::Detach() {
  for (Shard& shard : shards) {
    for (Message& message : absl::MakeSpan(shard.messages).subspan(shard.answered)) {
      for (Bytes& operand : message.operands) operand = Keep(operand);
      DropOutputs(message);
    }
  }
}

}  // namespace paramd::internal
