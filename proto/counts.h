#ifndef PARAMD_PROTO_COUNTS_H_
#define PARAMD_PROTO_COUNTS_H_

#include <algorithm>

#include "proto/paramd.pb.h"

namespace paramd {

// Has `total` take on what another shard knows of the same tensor: the higher counts, and any loss.
inline void MergeCounts(const v1::TensorInfo& share, v1::TensorInfo& total) {
  total.set_step(std::max(total.step(), share.step()));
  total.set_samples(std::max(total.samples(), share.samples()));
  total.set_version(std::max(total.version(), share.version()));
  total.set_lost(total.lost() || share.lost());
}

}  // namespace paramd

#endif  // PARAMD_PROTO_COUNTS_H_
