#include "client/internal/calls/reroute.h"

#include "client/internal/calls/packer.h"
#include "proto/base/cords.h"
#include "proto/placement.h"

namespace paramd::internal {
namespace {

void AddRows(const v1::Piece& piece, Bytes rows, Packer& packer) {
  const Map& map = *packer.exchange().map;
  const size_t row_bytes = rows.size() / piece.ids_size();
  std::map<uint32_t, std::pair<v1::Piece, std::vector<std::byte>>> by_shard;
  for (const uint64_t id : piece.ids()) {
    auto& [share, values] = by_shard[map.shard_of_slot[RowSlot(id)]];
    share.add_ids(id);
    values.insert(values.end(), rows.begin(), rows.begin() + row_bytes);
    rows.remove_prefix(row_bytes);
  }
  for (auto& [shard, entry] : by_shard) {
    auto& [share, values] = entry;
    share.set_generation(piece.generation());
    share.set_encoding(piece.encoding());
    share.set_distinct(true);
    share.set_with_state(piece.with_state());
    packer.AddCopy(shard, share, values);
  }
}

}  // namespace

Exchange Reroute(const Exchange& push, const Handles& written, const Session& session,
                 Scratch& scratch) {
  v1::PushRequest header = push.shards[kLeader].messages[0].request->push();
  const v1::Caller caller = header.caller();
  header.clear_caller();
  header.clear_pieces();
  header.clear_pull();
  Packer packer(session, caller, header.kind(), scratch);
  const Map& map = *packer.exchange().map;
  absl::flat_hash_map<uint64_t, uint64_t> name_hashes;
  for (const auto& handle : written) {
    name_hashes[handle->generation] = handle->spec.layout.name_hash;
    if (handle->is_weighed() && map.shards() > 1)
      packer.exchange().to_weigh.push_back(handle->generation);
  }
  for (const Exchange::Shard& shard : push.shards) {
    for (const Message& message : absl::MakeSpan(shard.messages).subspan(shard.answered)) {
      std::vector<std::byte> joined;
      for (const Bytes operand : message.operands)
        joined.insert(joined.end(), operand.begin(), operand.end());
      Bytes values = joined;
      for (const v1::Piece& piece : message.request->push().pieces()) {
        const Bytes own = values.first(piece.size());
        values.remove_prefix(own.size());
        if (piece.ids().empty()) {
          packer.AddCopy(
              map.shard_of_slot[BlockSlot(name_hashes[piece.generation()], piece.block())], piece,
              own);
        } else {
          AddRows(piece, own, packer);
        }
      }
    }
  }
  if (push.ends_together) packer.EndTogether();
  packer.EndWithEmptyPart(kLeader);
  packer.Number(header);
  Exchange rerouted = std::move(packer.exchange());
  rerouted.unread = true;
  rerouted.may_have_begun = push.may_have_begun;
  rerouted.outcomes = push.outcomes;
  return rerouted;
}

}  // namespace paramd::internal
