#include "client/internal/calls/packer.h"

#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "client/internal/calls/compressor.h"
#include "optimizer/change.h"
#include "optimizer/encoding.h"
#include "optimizer/gradient.h"
#include "proto/placement.h"

namespace paramd::internal {
namespace {

// How often a shard says for whom a call is still waiting.
constexpr uint32_t kWaitMillis = 250;

// Appends where a block and its optimizer state lie in a whole parameter's memory.
template <typename Byte>
void AppendState(const Spec& spec, uint64_t block, Byte* memory,
                 std::vector<absl::Span<Byte>>& spans) {
  const Layout& layout = spec.layout;
  spans.emplace_back(memory + layout.BlockOffset(block), layout.BlockBytes(block));
  const Optimizer& optimizer = spec.optimizer;
  memory += (layout.elements * layout.element_bytes) +
            optimizer.ArrayBytes(block * layout.block_elements);
  for (size_t i = 0; i < optimizer.states().size(); ++i) {
    spans.emplace_back(memory + (i * optimizer.ArrayBytes(layout.elements)),
                       optimizer.ArrayBytes(layout.BlockElements(block)));
  }
}

}  // namespace

size_t Packer::MessageBytes(size_t shard_bytes, bool shard_bound) {
  // A shard works on one message while the client copies the next, and small ones stay in cache.
  // With little to copy, large ones let the shard use several cores.
  return shard_bound ? 4 * kBlockBytes : std::clamp(shard_bytes / 16, kBlockBytes / 4, kBlockBytes);
}

Packer::Packer(const Session& session, const v1::Caller& caller,
               std::optional<v1::PushRequest::Kind> kind, Scratch& scratch, size_t message_bytes)
    : session_(session),
      caller_(caller),
      kind_(kind),
      scratch_(scratch),
      message_bytes_(message_bytes),
      exchange_(session.map()),
      bytes_(map().shards()) {
  scratch.set_epoch(map().epoch);
}

void Packer::Expect(const Handle& handle, const Output& output, MutableBytes out, Message& message,
                    v1::Piece& piece) {
  const v1::Encoding encoding = EncodingOf(session_.options().weight_encoding, handle.spec);
  if (encoding == v1::PLAIN || output.exact || output.with_state || output.presence) {
    message.outputs.push_back(out);
    return;
  }
  piece.set_reply_encoding(encoding);
  landings_.resize(map().shards());
  MutableBytes& landing = landings_[message.shard];
  if (landing.empty()) landing = scratch_.Allocate(std::max(message_bytes_, kBlockBytes));
  std::byte* const from = message.expansions.empty()
                              ? landing.data()
                              : message.expansions.back().from +
                                    EncodedBytes(encoding, message.expansions.back().to.size());
  message.outputs.emplace_back(from, EncodedBytes(encoding, out.size()));
  message.expansions.push_back({encoding, from, out});
}

void Packer::StartRead(const Handle& handle, const Output& output) {
  reads_.emplace_back(&handle, output.version);
  exchange_.versions.push_back(UINT64_MAX);
}

Message& Packer::Room(uint32_t shard, size_t bytes) {
  std::vector<Message>& messages = exchange_.shards[shard].messages;
  if (messages.empty() || bytes_[shard] + bytes > message_bytes_) {
    auto* request = google::protobuf::Arena::Create<v1::ExchangeRequest>(exchange_.arena.get());
    if (kind_) request->mutable_push()->set_kind(*kind_);
    v1::Caller& caller = *(kind_ ? request->mutable_push()->mutable_caller()
                                 : request->mutable_pull()->mutable_caller()) = caller_;
    if (map().pooled()) {
      caller.set_shard(shard);
      caller.set_epoch(map().epoch);
    }
    messages.push_back({shard, request});
    bytes_[shard] = 0;
  }
  bytes_[shard] += bytes;
  return messages.back();
}

uint32_t Packer::ShardOf(const Layout& layout, uint64_t block) const {
  return map().shard_of_slot[BlockSlot(layout.name_hash, block)];
}

v1::Piece& Packer::AddPush(const Handle& handle, Message& message, size_t bytes) {
  v1::Piece& piece = *message.request->mutable_push()->add_pieces();
  piece.set_generation(handle.generation);
  piece.set_size(bytes);
  return piece;
}

void Packer::CountBuffered(const Handle& handle, const Message& message, size_t bytes) {
  if (kind_ != v1::PushRequest::GRADIENT || handle.spec.mode().kind() != v1::Mode::SYNC) return;
  // A shard keeps rows in pieces of a block's size at most, which are at least half full.
  const size_t pieces = handle.spec.layout.is_table() ? 1 + (2 * bytes / kBlockBytes) : 1;
  exchange_.shards[message.shard].buffered_bytes += bytes + (pieces * kPieceOverheadBytes);
}

v1::Piece& Packer::AddPull(const Handle& handle, Message& message) const {
  message.reads.push_back(reads_.size() - 1);
  v1::Piece& piece = kind_ ? *message.request->mutable_push()->add_pull()
                           : *message.request->mutable_pull()->add_pieces();
  piece.set_generation(handle.generation);
  return piece;
}

template <typename Adder>
void Packer::ForEachRun(size_t row_bytes, const DistinctIds& ids, const Adder& add) {
  const size_t cost = row_bytes + sizeof(uint64_t);
  // A full run leaves no room for a row more, so two runs of a table never share a message.
  const size_t most = std::max<size_t>(message_bytes_ / cost, 1);
  for (uint32_t shard = 0; shard < map().shards(); ++shard) {
    for (size_t first = ids.start(shard); first < ids.start(shard + 1); first += most) {
      const Ids run = ids.ids().subspan(first, std::min(most, ids.start(shard + 1) - first));
      add(Room(shard, run.size() * cost), run, first * row_bytes, run.size() * row_bytes);
    }
  }
}

void Packer::AddBlock(const Handle& handle, uint64_t block, const std::byte* values,
                      v1::Encoding encoding, const Output* reply) {
  const Layout& layout = handle.spec.layout;
  const bool with_state = kind_ == v1::PushRequest::LOAD;
  const size_t bytes = handle.spec.BlockBytes(block, with_state);
  Message& message = Room(ShardOf(layout, block), bytes);
  v1::Piece& piece = AddPush(handle, message, EncodedBytes(encoding, bytes));
  CountBuffered(handle, message, bytes);
  if (with_state) {
    AppendState(handle.spec, block, values, message.operands);
  } else {
    message.operands.emplace_back(values + (block * EncodedBytes(encoding, layout.BlockOffset(1))),
                                  piece.size());
  }
  piece.set_encoding(encoding);
  piece.set_with_state(with_state);
  piece.set_block(block);
  piece.set_reply(reply != nullptr);
  if (reply == nullptr) return;
  Expect(handle, *reply, reply->values.bytes.subspan(layout.BlockOffset(block), bytes), message,
         piece);
  message.reads.push_back(reads_.size() - 1);
}

void Packer::AddOperand(const Handle& handle, const Operand& operand, const Output* reply) {
  if (reply != nullptr) StartRead(handle, *reply);
  const Layout& layout = handle.spec.layout;
  for (uint64_t block = 0; block < layout.blocks(); ++block)
    AddBlock(handle, block, operand.values.data(), operand.encoding, reply);
  if (operand.ids == nullptr) return;
  const Change change{.kind = kind_.value_or(v1::PushRequest::GRADIENT)};
  const size_t row_bytes = change.deletes() ? 0 : handle.spec.RowBytes(change.loads());
  ForEachRun(row_bytes, *operand.ids, [&](Message& message, Ids ids, size_t offset, size_t bytes) {
    v1::Piece& piece = AddPush(handle, message, EncodedBytes(operand.encoding, bytes));
    CountBuffered(handle, message, bytes + AsBytes(ids).size());
    piece.set_encoding(operand.encoding);
    message.operands.push_back(
        operand.values.subspan(EncodedBytes(operand.encoding, offset), piece.size()));
    piece.mutable_ids()->Assign(ids.begin(), ids.end());
    piece.set_distinct(true);
    piece.set_with_state(change.loads());
  });
}

void Packer::AddCopy(uint32_t shard, const v1::Piece& piece, Bytes values) {
  // Two pieces of one table must not share a message.
  if (!piece.ids().empty()) bytes_[shard] = message_bytes_;
  Message& message = Room(shard, values.size() + AsBytes(piece.ids()).size());
  v1::Piece& added = *message.request->mutable_push()->add_pieces() = piece;
  added.set_size(values.size());
  added.clear_reply();
  message.operands.push_back(exchange_.Keep(values));
}

void Packer::AddAwait(const Handle& handle, uint64_t version) {
  for (uint32_t shard = 0; shard < map().shards(); ++shard) {
    v1::PullRequest& pull = *Room(shard, 0).request->mutable_pull();
    pull.set_wait_millis(kWaitMillis);
    v1::Step& wanted = *pull.add_await();
    wanted.set_generation(handle.generation);
    wanted.set_version(version);
  }
}

void Packer::AddOutput(const Handle& handle, const Output& output) {
  StartRead(handle, output);
  // A shard leaves out a message only if all of it is unchanged, so such an output goes alone.
  const bool may_skip = !kind_ && output.have && output.have->generation == handle.generation;
  const auto add_piece = [&](Message& message) -> v1::Piece& {
    v1::Piece& piece = AddPull(handle, message);
    if (may_skip) piece.set_have(output.have->number);
    return piece;
  };
  const auto end_messages = [&] {
    if (may_skip) std::ranges::fill(bytes_, message_bytes_);
  };
  end_messages();
  const absl::Cleanup at_last = end_messages;
  const Layout& layout = handle.spec.layout;
  MutableBytes out = output.values.bytes;
  for (uint64_t block = 0; block < layout.blocks(); ++block) {
    Message& message =
        Room(ShardOf(layout, block), handle.spec.BlockBytes(block, output.with_state));
    v1::Piece& piece = add_piece(message);
    piece.set_block(block);
    piece.set_with_state(output.with_state);
    if (output.with_state) {
      AppendState(handle.spec, block, out.data(), message.outputs);
    } else {
      Expect(handle, output, out.subspan(layout.BlockOffset(block), layout.BlockBytes(block)),
             message, piece);
    }
  }
  if (!output.ids) return;
  const size_t row_bytes =
      output.presence ? sizeof(uint32_t) : handle.spec.RowBytes(output.with_state);
  const DistinctIds& distinct = scratch_.Distinct(*output.ids, map().shard_of_slot, map().shards());
  if (!distinct.unchanged()) {
    out = scratch_.Allocate(distinct.ids().size() * row_bytes);
    if (may_skip) distinct.KeepLast(row_bytes, output.values.bytes.data(), out.data());
    rows_.push_back({&distinct, row_bytes, out.data(), output.values.bytes.data()});
  }
  ForEachRun(row_bytes, distinct, [&](Message& message, Ids ids, size_t offset, size_t bytes) {
    v1::Piece& piece = add_piece(message);
    piece.mutable_ids()->Assign(ids.begin(), ids.end());
    piece.set_with_state(output.with_state);
    piece.set_presence(output.presence);
    if (output.missing) piece.set_missing(*output.missing);
    Expect(handle, output, out.subspan(offset, bytes), message, piece);
  });
}

void Packer::EndWithEmptyPart(uint32_t shard) {
  Room(shard, 0);
  Room(shard, message_bytes_ + 1);
}

void Packer::EndTogether() {
  exchange_.ends_together = true;
  std::ranges::fill(bytes_, message_bytes_ + 1);
  for (uint32_t shard = 0; shard < map().shards(); ++shard) Room(shard, 0);
}

void Packer::Number(const v1::PushRequest& header) {
  for (uint32_t shard = 0; shard < map().shards(); ++shard) {
    const std::vector<Message>& messages = exchange_.shards[shard].messages;
    if (messages.empty()) Room(shard, 0);
    messages[0].request->mutable_push()->MergeFrom(header);
    for (size_t part = 0; part < messages.size(); ++part) {
      v1::PushRequest& push = *messages[part].request->mutable_push();
      push.set_trainer(header.trainer());
      push.set_sequence(header.sequence());
      push.set_part(part);
      push.set_more(part + 1 < messages.size());
      push.set_wait_millis(kWaitMillis);
    }
  }
}

void Packer::FinishOutputs() const {
  for (size_t i = 0; i < reads_.size(); ++i) {
    const auto [handle, version] = reads_[i];
    const uint64_t number = exchange_.versions[i];
    // Without a piece, it is 0.
    if (number != UINT64_MAX)
      std::atomic_ref(handle->read).store(number + 1, std::memory_order_relaxed);
    if (version != nullptr) *version = {number == UINT64_MAX ? 0 : number, handle->generation};
  }
  for (const Rows& rows : rows_)
    GatherRows(rows.row_bytes, rows.distinct, rows.ids->places(), rows.out);
}

}  // namespace paramd::internal
