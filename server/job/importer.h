// The one way in for a tensor's state, whether it comes from a snapshot, a shutdown file, a
// standby's seed or a resize. Entry::Save is the way out, and the store takes the pages of weights.

#ifndef PARAMD_SERVER_JOB_IMPORTER_H_
#define PARAMD_SERVER_JOB_IMPORTER_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/base/bytes.h"
#include "proto/base/mutex.h"
#include "server/job/catalog.h"
#include "server/store/memory.h"
#include "server/store/owned_slots.h"

namespace paramd {

// A tensor that waits for its pages.
absl::StatusOr<Entry> MakeEmptyEntry(const v1::Definition& definition, const OwnedSlots& slots,
                                     MemoryBudget& budget);

// Takes on a tensor's counters, records and team. Each part of a snapshot has some of them, so this
// adds to what the entry has.
void ImportCounters(const v1::TensorState& state, Entry& entry);

// Gives a page of buffered gradients to the rounds that wait for it, and keeps only what is in the
// tensor's slots. It takes `mu`, which guards the team, only once it has made the copies. With
// `unless_whole`, a contribution that a round has ended gets nothing more. DATA_LOSS if the page
// cannot be of this tensor.
absl::Status ImportGradients(const Entry& entry, uint32_t block, Bytes page, bool unless_whole,
                             Mutex& mu);

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_IMPORTER_H_
