// What is stuck or failing in this process. The log, the status and the metrics all show this list.

#ifndef PARAMD_SERVER_RUNTIME_PROBLEMS_H_
#define PARAMD_SERVER_RUNTIME_PROBLEMS_H_

#include <array>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/admin.pb.h"
#include "proto/base/mutex.h"

namespace paramd {

// Thread-safe.
class Problems {
 public:
  using Kind = v1::Problem::Kind;

  // Takes the outcome of the latest try, which ends the problem if it is OK. The log gets a line
  // when a problem begins and one when it ends, however often this is called.
  void Set(Kind kind, const absl::Status& outcome);
  // Ends a problem that is no longer this process's, without saying that it is mended.
  void Forget(Kind kind);

  // The sentence that the log and the status give.
  static std::string Describe(Kind kind, std::string_view reason);

  absl::Status Get(Kind kind) const;
  // Adds the present ones to `status`, as those of the process at `address`.
  void Report(const std::string& address, v1::ShardStatus& status) const;

 private:
  struct State {
    absl::Status outcome;
    absl::Time since;
    // The code that the log has last given, and when it gave an error.
    absl::StatusCode logged = absl::StatusCode::kOk;
    absl::Time logged_at = absl::InfinitePast();
  };

  mutable Mutex mu_;
  std::array<State, v1::Problem::Kind_ARRAYSIZE> states_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_PROBLEMS_H_
