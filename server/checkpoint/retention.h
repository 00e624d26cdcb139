// Which snapshots a ledger keeps.

#ifndef PARAMD_SERVER_CHECKPOINT_RETENTION_H_
#define PARAMD_SERVER_CHECKPOINT_RETENTION_H_

#include <cstdint>
#include <set>

#include "absl/time/time.h"
#include "proto/state.pb.h"

namespace paramd {

// The automatic snapshots that are no longer worth their room.
//
// Each job keeps its last two. For an hour and for a day, it also keeps the newest that is older
// than that, and the oldest that is younger, which will take its place. Then, while the largest
// parts add up to more than `budget_bytes`, the oldest go. A job's newest snapshot, and its newest
// that lacks nothing, always stay.
std::set<uint64_t> ExpiredSnapshots(const v1::Ledger& ledger, absl::Time now,
                                    uint64_t budget_bytes);

// Takes snapshots off the list. The files of one are retired once no tensor has it as its newest
// source.
void DropSnapshots(const std::set<uint64_t>& ids, v1::Ledger& ledger);

// Makes `source` the tensor's newest.
void AddSource(const v1::CatalogEntry::Source& source, v1::CatalogEntry& entry);

// The size of the largest part of each snapshot, added up.
uint64_t BytesPerShard(const v1::Ledger& ledger);

// A caller can name a snapshot by its own id, or by that of the request that has saved it. Release
// 0.1.0 made the two the same.
inline bool IsKnownAs(const v1::Manifest& snapshot, uint64_t id) {
  return id != 0 && (snapshot.id() == id || snapshot.request_id() == id);
}

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_RETENTION_H_
