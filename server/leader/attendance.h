#ifndef PARAMD_SERVER_LEADER_ATTENDANCE_H_
#define PARAMD_SERVER_LEADER_ATTENDANCE_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"
#include "proto/paramd.pb.h"

namespace paramd {

// Which processes say that they are training which tensors. Nothing of it is stored: each call
// repeats all that there is to know, so a new leader knows it within a second. Thread-safe.
class Attendance {
 public:
  absl::Status Attend(const std::string& job, const v1::AttendRequest& request,
                      v1::AttendResponse& response);
  // Forgets a process that is known to have died.
  void Drop(const std::string& job, const std::string& name);

 private:
  struct Visit {
    v1::Attendee attendee;
    absl::Time first;
    absl::Time last;
  };

  Mutex mu_;
  // By job and id.
  std::map<std::pair<std::string, uint64_t>, Visit> visits_ ABSL_GUARDED_BY(mu_);
  absl::Time swept_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_ATTENDANCE_H_
