#ifndef PARAMD_SERVER_LEADER_NAMED_LOCK_H_
#define PARAMD_SERVER_LEADER_NAMED_LOCK_H_

#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"

namespace paramd {

// A lock for long work. Whoever waits gives up at a deadline, and is told what is in the way.
class NamedLock {
 public:
  // `activity` reads on from "the leader is busy ".
  absl::Status Run(std::string_view activity, absl::Time deadline,
                   absl::FunctionRef<absl::Status()> work) {
    {
      const auto free = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return activity_.empty(); };
      const MutexLock lock(mu_);
      if (!mu_.AwaitUntil(free, deadline)) {
        return absl::UnavailableError(absl::StrCat("the leader is busy ", activity_));
      }
      activity_ = activity;
    }
    const absl::Cleanup leave = [&] {
      const MutexLock lock(mu_);
      activity_.clear();
    };
    return work();
  }

 private:
  Mutex mu_;
  std::string activity_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_NAMED_LOCK_H_
