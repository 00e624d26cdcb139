// What the leader makes of the shards' replies within a cut.

#ifndef PARAMD_SERVER_LEADER_DRAINED_H_
#define PARAMD_SERVER_LEADER_DRAINED_H_

#include <cstdint>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "proto/counts.h"
#include "server/job/team.h"

namespace paramd {

// One reply from each shard.
using Drained = std::vector<v1::DrainReply>;

// The pushes that some shard has begun, and `shard` has not.
v1::PeerRequest::Drain PushesToCatchUp(absl::Span<const v1::HoldReply> held, uint32_t shard);

// The trainers whose latest push is not whole on some shard.
TrainerIds Unfinished(const Drained& drained);
// Those whose latest push is whole on no shard.
TrainerIds Abandoned(const Drained& drained);

// Each tensor of the replies once, by job and name, with the highest counts that any shard has.
template <typename Reply>
std::vector<v1::TensorState> MergeTensors(const std::vector<Reply>& replies) {
  std::map<std::pair<std::string_view, std::string_view>, v1::TensorState> merged;
  for (const Reply& reply : replies) {
    for (const v1::TensorState& state : reply.tensors()) {
      v1::TensorState& total =
          merged.try_emplace({state.job(), state.info().definition().name()}, state).first->second;
      MergeCounts(state.info(), *total.mutable_info());
    }
  }
  std::vector<v1::TensorState> tensors;
  tensors.reserve(merged.size());
  for (auto& [key, state] : merged) tensors.push_back(std::move(state));
  return tensors;
}

// Adds the step counts that `act` has to even out. A LOAD sets counts where other pushes add to
// them, so shards that have taken the two in different orders disagree.
void EvenCounts(const Drained& drained, v1::PeerRequest::Act& act);

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_DRAINED_H_
