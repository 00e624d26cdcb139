#ifndef PARAMD_SERVER_CHECKPOINT_LOADER_H_
#define PARAMD_SERVER_CHECKPOINT_LOADER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "proto/state.pb.h"
#include "proto/storage/file_system.h"
#include "proto/storage/snapshot_files.h"
#include "server/job/catalog.h"
#include "server/store/memory.h"

namespace paramd {

// Builds a shard's share of some tensors from the state streams that hold its slots.
class Loader {
 public:
  // Returns the index in `wanted` of a stream's tensor, or -1 to pass over it.
  using Matcher = absl::FunctionRef<int(const v1::TensorState&)>;

  Loader(absl::Span<const v1::CatalogEntry* const> wanted, const OwnedSlots& slots,
         MemoryBudget& budget)
      : wanted_(wanted), slots_(slots), budget_(budget), entries_(wanted.size()) {}

  // Reads one stream, which must be `part` unless that is null. After an error, discard the loader.
  absl::Status Load(const Source& source, const v1::Manifest::Part* part, Matcher match,
                    const OnBytes& on_bytes);

  // The tensor and counts of each of `wanted`. No tensor if no stream had it.
  absl::StatusOr<std::vector<Entry>> Finish();
  // Of the streams that were read.
  const std::vector<v1::JobState>& jobs() const { return jobs_; }

 private:
  absl::StatusOr<Entry*> Prepare(int index, const v1::TensorState& state);

  const absl::Span<const v1::CatalogEntry* const> wanted_;
  const OwnedSlots& slots_;
  MemoryBudget& budget_;
  std::vector<Entry> entries_;
  std::vector<v1::JobState> jobs_;
  // Guards the teams, which several threads fill.
  Mutex mu_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_LOADER_H_
