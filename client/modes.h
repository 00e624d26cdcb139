// Short ways to write a tensor's mode, as in `paramd::Sync({.trainers = 4})`. The limits on waiting
// can be set on the message that they return.

#ifndef PARAMD_CLIENT_MODES_H_
#define PARAMD_CLIENT_MODES_H_

#include <cstdint>

#include "proto/optimizer.pb.h"

namespace paramd {

struct SyncArguments {
  // How many the first round waits for. By default, ClientOptions::trainers.
  uint32_t trainers = 0;
  v1::Mode::Reduction reduction = v1::Mode::MEAN;
  // If above 0, a round closes once it has this many gradients, and the late ones are discarded.
  uint32_t quorum = 0;
};

// A round takes one gradient from each trainer, and is one step.
inline v1::Mode Sync(const SyncArguments& arguments = {}) {
  v1::Mode mode;
  mode.set_kind(v1::Mode::SYNC);
  mode.set_trainers(arguments.trainers);
  mode.set_reduction(arguments.reduction);
  mode.set_quorum(arguments.quorum);
  return mode;
}

// A trainer waits while it is more than `staleness` pushes ahead of the slowest.
inline v1::Mode Bounded(uint64_t staleness, uint32_t trainers = 0) {
  v1::Mode mode;
  mode.set_kind(v1::Mode::BOUNDED);
  mode.set_staleness(staleness);
  mode.set_trainers(trainers);
  return mode;
}

// Nobody waits. A gradient that is more than `staleness` versions behind is dropped or damped.
inline v1::Mode Async(uint64_t staleness, v1::Mode::OnStale on_stale = v1::Mode::DROP) {
  v1::Mode mode;
  mode.set_staleness(staleness);
  mode.set_on_stale(on_stale);
  return mode;
}

}  // namespace paramd

#endif  // PARAMD_CLIENT_MODES_H_
