// Puts a timeout on system calls that have none, such as those on a disk or an NFS mount that
// hangs.
//
// A call runs on another thread, and its caller stops waiting at the timeout. Until an abandoned
// call has returned, no further one starts. So whatever it does late still comes before all that
// follows it, and a hung device keeps only a few threads.

#ifndef PARAMD_SERVER_RUNTIME_BOUNDED_CALLS_H_
#define PARAMD_SERVER_RUNTIME_BOUNDED_CALLS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/status_macros.h"

namespace paramd {

// Thread-safe.
class BoundedCalls {
 public:
  // Errors name the `device`, such as a directory.
  BoundedCalls(std::string device, absl::Duration timeout);
  BoundedCalls(const BoundedCalls&) = delete;
  BoundedCalls& operator=(const BoundedCalls&) = delete;

  // It counts for the calls under way too.
  void SetTimeout(absl::Duration timeout);

  // Returns the Status or StatusOr of `call`, or UNAVAILABLE after the timeout or `most`, whichever
  // is shorter. The call may outlive its caller, so it must own all that it uses. `action` is a
  // literal such as "a write".
  template <typename Call>
  std::invoke_result_t<Call> Run(std::string_view action, Call call,
                                 absl::Duration most = absl::InfiniteDuration()) {
    const auto result = std::make_shared<std::optional<std::invoke_result_t<Call>>>();
    RETURN_IF_ERROR(
        Await(action, [result, call = std::move(call)]() mutable { *result = call(); }, most));
    return std::move(**result);
  }

 private:
  struct State;

  absl::Status Await(std::string_view action, absl::AnyInvocable<void()> call, absl::Duration most);

  // Shared with the threads, which nobody joins.
  const std::shared_ptr<State> state_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_BOUNDED_CALLS_H_
