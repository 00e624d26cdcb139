// The ledger's memory of the calls that it has taken, by which each takes effect once.

#ifndef PARAMD_SERVER_LEADER_DONE_CALLS_H_
#define PARAMD_SERVER_LEADER_DONE_CALLS_H_

#include <algorithm>
#include <cstdint>

#include "proto/state.pb.h"

namespace paramd {

// An id of 0 stands for a caller that has given none.
inline bool IsDone(const v1::Ledger& ledger, uint64_t call) {
  return call != 0 && (ledger.restore() == call || std::ranges::count(ledger.calls(), call) > 0);
}

inline void MarkDone(uint64_t call, v1::Ledger& ledger) {
  // Far more than come between a call and its last try, and small beside the rest of a ledger.
  constexpr int kRemembered = 256;
  if (call == 0) return;
  if (ledger.calls_size() >= kRemembered) ledger.mutable_calls()->erase(ledger.calls().begin());
  ledger.add_calls(call);
}

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_DONE_CALLS_H_
