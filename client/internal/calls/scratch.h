#ifndef PARAMD_CLIENT_INTERNAL_CALLS_SCRATCH_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_SCRATCH_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "client/internal/pipes/region.h"
#include "client/tensors.h"
#include "optimizer/distinct_ids.h"
#include "proto/base/cords.h"

namespace paramd::internal {

// Working memory that is kept from call to call, so that a step causes no page faults. What it
// hands out lasts until Reset. Not thread-safe.
class Scratch {
 public:
  // Groups ids as DistinctIds::Assign does. A push usually has the ids of the pull before it, and
  // then the work is not done again.
  const DistinctIds& Distinct(Ids batch, absl::Span<const uint32_t> group_of_slot = {},
                              size_t groups = 1);

  MutableBytes Allocate(size_t bytes);

  // From now on, as much as fits comes from memory that a shard on this host can share.
  void Share();

  void Reset();
  // Of the map whose slots group the ids. What was grouped by another is forgotten.
  void set_epoch(uint64_t epoch) {
    if (std::exchange(epoch_, epoch) != epoch) known_.clear();
  }

 private:
  struct Known {
    std::vector<uint64_t> batch;
    DistinctIds distinct;
    bool in_use = false;
  };

  std::deque<Known> known_;
  uint64_t epoch_ = 0;
  std::vector<Buffer> buffers_;
  size_t buffers_in_use_ = 0;
  std::shared_ptr<Region> shared_;
  size_t shared_in_use_ = 0;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_SCRATCH_H_
