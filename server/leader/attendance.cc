#include "server/leader/attendance.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/limits.h"

namespace paramd {
namespace {

// Four calls in a row have to be missed.
constexpr absl::Duration kLease = absl::Seconds(2);
// A process that was only slow keeps its age for so long, and with it its right of way.
constexpr absl::Duration kMemory = absl::Seconds(30);
constexpr size_t kMostInJob = size_t{2} * kMaxRanks;
constexpr size_t kMostRunBytes = 512;

}  // namespace

absl::Status Attendance::Attend(const std::string& job, const v1::AttendRequest& request,
                                v1::AttendResponse& response) {
  const v1::Attendee& self = request.self();
  if (self.tensors_size() > kMaxAttendedTensors || self.run().size() > kMostRunBytes) {
    return absl::InvalidArgumentError(absl::StrCat("an attendee has ", kMaxAttendedTensors,
                                                   " tensors and a run of ", kMostRunBytes,
                                                   " bytes at most"));
  }
  const absl::Time now = Now();
  const MutexLock lock(mu_);
  if (now - swept_ > kLease) {
    std::erase_if(visits_, [&](const auto& visit) { return now - visit.second.last > kMemory; });
    swept_ = now;
  }
  if (request.leave()) {
    visits_.erase({job, self.id()});
    return absl::OkStatus();
  }
  const auto [own, added] = visits_.try_emplace({job, self.id()}, self, now, now);
  const auto first = visits_.lower_bound({job, 0});
  const auto end = visits_.upper_bound({job, UINT64_MAX});
  if (added && std::cmp_greater(std::distance(first, end), kMostInJob)) {
    visits_.erase(own);
    return absl::UnavailableError(absl::StrCat("the job has ", kMostInJob, " attendees already"));
  }
  Visit& visit = own->second;
  // A renewal that was sent earlier can arrive later.
  const bool ready = visit.attendee.ready() || self.ready();
  visit.attendee = self;
  visit.attendee.DiscardUnknownFields();
  visit.attendee.set_ready(ready);
  visit.attendee.set_name(request.caller().name());
  visit.last = now;
  if (!request.list()) return absl::OkStatus();
  const absl::flat_hash_set<uint64_t> tensors(self.tensors().begin(), self.tensors().end());
  for (auto next = first; next != end; ++next) {
    const Visit& other = next->second;
    if (now - other.last > kLease ||
        std::ranges::none_of(other.attendee.tensors(),
                             [&](uint64_t hash) { return tensors.contains(hash); }))
      continue;
    v1::Attendee& listed = *response.add_attendees() = other.attendee;
    listed.clear_tensors();
    listed.set_age_seconds(absl::ToDoubleSeconds(now - other.first));
    listed.set_silent_seconds(absl::ToDoubleSeconds(now - other.last));
  }
  return absl::OkStatus();
}

void Attendance::Drop(const std::string& job, const std::string& name) {
  const MutexLock lock(mu_);
  std::erase_if(visits_, [&](const auto& visit) {
    return visit.first.first == job && visit.second.attendee.name() == name;
  });
}

}  // namespace paramd
