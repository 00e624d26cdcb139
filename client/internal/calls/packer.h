#ifndef PARAMD_CLIENT_INTERNAL_CALLS_PACKER_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_PACKER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "client/internal/calls/operands.h"
#include "client/internal/calls/scratch.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"
#include "client/tensors.h"

namespace paramd::internal {

// Cuts tensors into pieces, and packs each shard's pieces into messages.
// Add all operands before any output.
class Packer {
 public:
  // The size of message for a call of so many bytes, whose time is nearly all the shard's if it is
  // `shard_bound`. A larger block goes alone.
  static size_t MessageBytes(size_t shard_bytes, bool shard_bound);

  // Without a `kind`, the messages are pulls.
  Packer(const Session& session, const v1::Caller& caller,
         std::optional<v1::PushRequest::Kind> kind, Scratch& scratch,
         size_t message_bytes = kBlockBytes);

  // Whether so many bytes, in both directions together, surely go in one message.
  bool FitsOneMessage(size_t bytes) const { return bytes <= message_bytes_; }

  // `reply`, unless it is null, receives the new weights of a dense parameter.
  void AddOperand(const Handle& handle, const Operand& operand, const Output* reply = nullptr);
  void AddBlock(const Handle& handle, uint64_t block, const std::byte* values,
                v1::Encoding encoding = v1::PLAIN, const Output* reply = nullptr);
  // Adds a piece that was packed before, with a copy of its values.
  void AddCopy(uint32_t shard, const v1::Piece& piece, Bytes values);
  // Has every shard wait until the tensor has this version. It goes with no other work.
  void AddAwait(const Handle& handle, uint64_t version);
  void AddOutput(const Handle& handle, const Output& output);

  // Sees to it that the shard's first message is not its last.
  void EndWithEmptyPart(uint32_t shard);

  // Begins each shard's last message, which has no operand and goes once all shards have theirs. A
  // trainer that dies then leaves its gradient for a round on all shards, or on none.
  void EndTogether();

  // Makes the messages the parts of one push, which goes to every shard. Part 0 gets all of
  // `header`.
  void Number(const v1::PushRequest& header);

  Exchange& exchange() { return exchange_; }

  // Once the exchange is done: puts the pulled rows in the caller's order, and notes the versions.
  void FinishOutputs() const;

 private:
  struct Rows {
    const DistinctIds* ids;
    size_t row_bytes;
    const std::byte* distinct;
    std::byte* out;
  };

  // A message of the shard's that has room for so many more bytes.
  Message& Room(uint32_t shard, size_t bytes);
  // Has the piece's weights go to `out`.
  void Expect(const Handle& handle, const Output& output, MutableBytes out, Message& message,
              v1::Piece& piece);
  void StartRead(const Handle& handle, const Output& output);
  const Map& map() const { return *exchange_.map; }
  uint32_t ShardOf(const Layout& layout, uint64_t block) const;
  static v1::Piece& AddPush(const Handle& handle, Message& message, size_t bytes);
  void CountBuffered(const Handle& handle, const Message& message, size_t bytes);
  v1::Piece& AddPull(const Handle& handle, Message& message) const;
  // Calls `add(message, ids, offset, bytes)` for each run of rows that fits in a message.
  template <typename Adder>
  void ForEachRun(size_t row_bytes, const DistinctIds& ids, const Adder& add);

  const Session& session_;
  const v1::Caller& caller_;
  const std::optional<v1::PushRequest::Kind> kind_;
  Scratch& scratch_;
  const size_t message_bytes_;
  Exchange exchange_;
  // Of each shard's last message.
  std::vector<size_t> bytes_;
  std::vector<Rows> rows_;
  // Where encoded weights arrive. Replies are taken one at a time for each shard.
  std::vector<MutableBytes> landings_;
  // In the order of Exchange::versions.
  std::vector<std::pair<const Handle*, Version*>> reads_;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_PACKER_H_
