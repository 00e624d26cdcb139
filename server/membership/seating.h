// Which process holds which shard. Each edit is of a map that has its next version already.

#ifndef PARAMD_SERVER_MEMBERSHIP_SEATING_H_
#define PARAMD_SERVER_MEMBERSHIP_SEATING_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/membership/metadata_store.h"

namespace paramd {

// After etcd has come back, the processes that are alive have registered again within this time.
inline constexpr absl::Duration kRegistrationGrace = absl::Seconds(3);

inline bool IsSame(const v1::Process& one, const v1::Process& other) {
  return one.incarnation() == other.incarnation() && one.address() == other.address();
}

// The process that is registered at that one's address, which may be a later one, or null.
const v1::Process* AtAddressOf(const v1::Process& process, const Processes& processes);
bool IsRegistered(const v1::Process& process, const Processes& processes);

// Whether the process is registered, and says that its disk does not work.
bool HasDiskError(const v1::Process& process, const Processes& processes);

// Whether `process` has written, on being stopped, the copy that `holder` has in that shard's seat.
bool HasStored(const v1::Process& process, uint32_t shard, const v1::Process& holder);

// The registered processes that no seat has or waits for.
Processes Unseated(const v1::ClusterMap& map, const Processes& processes);
// Those of them that can be given one: their disk works, and they are not stopping.
Processes Spares(const v1::ClusterMap& map, const Processes& processes);

inline bool CanTakeOver(const v1::Seat& seat) { return seat.stage() != v1::Seat::SEEDING; }

// Whether a process without a seat is to become the shard's primary, with what its disk has.
// `watched` is for how long etcd has been there to show which other processes are.
bool MayReseat(const v1::Process& self, uint32_t shard, const v1::Seat& seat,
               const Processes& processes, absl::Duration watched);

// Why a cluster cannot form, or lacks a shard, until an operator acts. Empty if there is no such
// reason. `shards` is the --shards flag.
std::string Obstacle(const v1::ClusterMap& map, const Processes& processes, uint32_t shards);

// Adds seats until there are so many, on hosts that have the fewest. Once the spares run out, it
// takes standbys. FAILED_PRECONDITION if those run out too.
absl::Status AddSeats(uint32_t seats, const Processes& processes, v1::ClusterMap& map);

// The spare that the shard is to have as its standby. As many shards as can get one on another
// host. A shard that has a standby gets only one that is better: on another host, or with a disk
// that works.
std::optional<v1::Process> ChooseStandby(const v1::ClusterMap& map, const Processes& processes,
                                         uint32_t shard);

// An empty `standby` leaves the shard without.
void SetStandby(uint32_t shard, const v1::Process& standby, v1::ClusterMap& map);
// A new primary calls any resize off. It is the standby, or else a process with only its disk.
void Promote(uint32_t shard, v1::ClusterMap& map);
void Reseat(uint32_t shard, const v1::Process& process, v1::ClusterMap& map);
void CallOffResize(v1::ClusterMap& map);

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMBERSHIP_SEATING_H_
