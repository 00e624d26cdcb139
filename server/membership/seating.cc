#include "server/membership/seating.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"

namespace paramd {
namespace {

// How long a primary that has crashed waits for a standby that is away, and has newer state.
constexpr absl::Duration kStandbyGrace = absl::Seconds(30);

// What a seat says of a process. Its state is only in its registration.
v1::Process Seated(v1::Process process, uint64_t tenure) {
  process.clear_disk_error();
  process.clear_stopping();
  process.clear_stored();
  process.set_tenure(tenure);
  return process;
}

bool HasStoredEither(const v1::Process& process, uint32_t shard, const v1::Seat& seat) {
  return HasStored(process, shard, seat.primary()) ||
         (CanTakeOver(seat) && HasStored(process, shard, seat.standby()));
}

v1::Seat& SeatOf(uint32_t shard, v1::ClusterMap& map) {
  return *map.mutable_seats(static_cast<int>(shard));
}

void SetPrimary(const v1::Process& process, uint64_t version, v1::Seat& seat) {
  *seat.mutable_primary() = Seated(process, version);
  seat.set_term(version);
}

// Pairs shards with spares on other hosts, by augmenting paths.
class Matching {
 public:
  Matching(const v1::ClusterMap& map, const Processes& spares)
      : map_(map), spares_(spares), shard_of_(spares.size(), -1) {}

  bool Add(int shard) {
    std::vector<bool> seen(spares_.size());
    return Augment(shard, seen);
  }

  // Gives the shard any spare that is left.
  void AddAnywhere(int shard) {
    if (const auto free = std::ranges::find(shard_of_, -1); free != shard_of_.end()) *free = shard;
  }

  std::optional<v1::Process> SpareOf(int shard) const {
    const auto found = std::ranges::find(shard_of_, shard);
    if (found == shard_of_.end()) return std::nullopt;
    return spares_[found - shard_of_.begin()];
  }

 private:
  bool Augment(int shard, std::vector<bool>& seen) {  // NOLINT(misc-no-recursion)
    for (const bool displaces : {false, true}) {
      for (size_t spare = 0; spare < spares_.size(); ++spare) {
        if (seen[spare] || (shard_of_[spare] >= 0) != displaces ||
            spares_[spare].host() == map_.seats(shard).primary().host())
          continue;
        seen[spare] = true;
        if (displaces && !Augment(shard_of_[spare], seen)) continue;
        shard_of_[spare] = shard;
        return true;
      }
    }
    return false;
  }

  const v1::ClusterMap& map_;
  const Processes& spares_;
  std::vector<int> shard_of_;
};

}  // namespace

const v1::Process* AtAddressOf(const v1::Process& process, const Processes& processes) {
  const auto found = std::ranges::find(processes, process.address(), &v1::Process::address);
  return found == processes.end() ? nullptr : &*found;
}

bool IsRegistered(const v1::Process& process, const Processes& processes) {
  const v1::Process* found = AtAddressOf(process, processes);
  return found != nullptr && IsSame(*found, process);
}

bool HasDiskError(const v1::Process& process, const Processes& processes) {
  return IsRegistered(process, processes) && !AtAddressOf(process, processes)->disk_error().empty();
}

bool HasStored(const v1::Process& process, uint32_t shard, const v1::Process& holder) {
  return process.has_stored() && process.stored().shard() == shard &&
         process.stored().tenure() == holder.tenure();
}

Processes Unseated(const v1::ClusterMap& map, const Processes& processes) {
  std::set<std::string_view> seated;
  for (const v1::Seat& seat : map.seats())
    seated.insert({seat.primary().address(), seat.standby().address()});
  Processes unseated = processes;
  std::erase_if(unseated, [&](const v1::Process& process) {
    // To make it the standby of another shard would delete what may be this one's only copy.
    const uint32_t shard = process.stored().shard();
    const bool stored = std::cmp_less(shard, map.seats_size()) &&
                        HasStoredEither(process, shard, map.seats(static_cast<int>(shard)));
    return stored || seated.contains(process.address()) ||
           (!process.replaces().empty() && seated.contains(process.replaces()));
  });
  return unseated;
}

Processes Spares(const v1::ClusterMap& map, const Processes& processes) {
  Processes spares = Unseated(map, processes);
  std::erase_if(spares, [](const v1::Process& spare) {
    return spare.stopping() || !spare.disk_error().empty();
  });
  return spares;
}

bool MayReseat(const v1::Process& self, uint32_t shard, const v1::Seat& seat,
               const Processes& processes, absl::Duration watched) {
  // A copy that is alive comes before any on a disk.
  if (IsRegistered(seat.primary(), processes) ||
      (CanTakeOver(seat) && IsRegistered(seat.standby(), processes)))
    return false;
  // A stored copy of either process has every acknowledged push, wherever its directory is now. The
  // standby's leaves time for a primary that has only lost its lease.
  if (HasStored(self, shard, seat.primary())) return true;
  if (HasStoredEither(self, shard, seat)) return watched > kRegistrationGrace;

  // What follows loses the latest pushes, unless the directory is that of a clean stop after all.
  const std::string& address = seat.primary().address();
  if (address != self.address() &&
      (address != self.replaces() || AtAddressOf(seat.primary(), processes) != nullptr))
    return false;
  if (std::ranges::any_of(
          processes, [&](const v1::Process& other) { return HasStoredEither(other, shard, seat); }))
    return false;
  return !CanTakeOver(seat) || AtAddressOf(seat.standby(), processes) != nullptr ||
         watched > kStandbyGrace;
}

std::string Obstacle(const v1::ClusterMap& map, const Processes& processes, uint32_t shards) {
  if (map.seats().empty()) {
    return shards == 0
               ? "the cluster has not formed: give --shards N"
               : absl::StrFormat(
                     "the cluster has not formed: --shards is %d, and the pool has %d so far",
                     shards, Spares(map, processes).size());
  }

  for (uint32_t shard = 0; const v1::Seat& seat : map.seats()) {
    if (!CanTakeOver(seat) && AtAddressOf(seat.primary(), processes) == nullptr) {
      return absl::StrFormat(
          "shard %1$d has no standby, and waits for its primary at %2$s. If that address is gone "
          "for good, "
          "start a process with --replace %2$s, on that primary's data directory if you have it",
          shard, seat.primary().address());
    }
    ++shard;
  }
  return {};
}

absl::Status AddSeats(uint32_t seats, const Processes& processes, v1::ClusterMap& map) {
  std::map<std::string, int> primaries_on;
  for (const v1::Seat& seat : map.seats()) ++primaries_on[seat.primary().host()];
  for (int donor = map.seats_size(); std::cmp_less(map.seats_size(), seats);) {
    const Processes spares = Spares(map, processes);
    if (spares.empty() && donor == 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%d shards need as many processes, and the pool has %d", seats, map.seats_size()));
    }
    if (spares.empty()) {
      SetStandby(--donor, {}, map);
      continue;
    }
    const v1::Process& chosen = *std::ranges::min_element(
        spares, {}, [&](const v1::Process& spare) { return primaries_on[spare.host()]; });
    ++primaries_on[chosen.host()];
    SetPrimary(chosen, map.version(), *map.add_seats());
  }
  return absl::OkStatus();
}

std::optional<v1::Process> ChooseStandby(const v1::ClusterMap& map, const Processes& processes,
                                         uint32_t shard) {
  const Processes spares = Spares(map, processes);
  Matching matching(map, spares);
  std::vector<int> unmatched;
  for (int other = 0; other < map.seats_size(); ++other) {
    if (!map.seats(other).has_standby() && !matching.Add(other)) unmatched.push_back(other);
  }
  for (const int other : unmatched) matching.AddAnywhere(other);
  const v1::Seat& seat = map.seats(static_cast<int>(shard));
  const auto is_better = [&](const v1::Process& spare) {
    return spare.host() != seat.primary().host();
  };
  if (!seat.has_standby()) return matching.SpareOf(static_cast<int>(shard));
  // Shards without any come first.
  if (spares.empty() || !std::ranges::all_of(map.seats(), &v1::Seat::has_standby))
    return std::nullopt;
  const auto better = std::ranges::find_if(spares, is_better);
  if (HasDiskError(seat.standby(), processes)) return better == spares.end() ? spares[0] : *better;
  if (is_better(seat.standby()) || better == spares.end()) return std::nullopt;
  return *better;
}

void SetStandby(uint32_t shard, const v1::Process& standby, v1::ClusterMap& map) {
  v1::Seat& seat = SeatOf(shard, map);
  seat.clear_standby();
  seat.clear_stage();
  if (!standby.address().empty()) *seat.mutable_standby() = Seated(standby, map.version());
}

void Promote(uint32_t shard, v1::ClusterMap& map) {
  v1::Seat& seat = SeatOf(shard, map);
  *seat.mutable_primary() = seat.standby();
  seat.set_term(map.version());
  SetStandby(shard, {}, map);
  map.set_promotions(map.promotions() + 1);
  CallOffResize(map);
}

void Reseat(uint32_t shard, const v1::Process& process, v1::ClusterMap& map) {
  SetPrimary(process, map.version(), SeatOf(shard, map));
  SetStandby(shard, {}, map);
  CallOffResize(map);
}

void CallOffResize(v1::ClusterMap& map) {
  map.clear_resize();
  map.mutable_seats()->erase(map.seats().begin() + map.placement().shards(), map.seats().end());
}

}  // namespace paramd
