// The one source of threads. Work never queues behind other work, because most of it blocks, but a
// thread that has finished stays a moment for the next.

#ifndef PARAMD_PROTO_BASE_EXECUTOR_H_
#define PARAMD_PROTO_BASE_EXECUTOR_H_

#include <concepts>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/notification.h"

namespace paramd {

// Starts `work` on another thread at once. Nobody waits for it, so it must own all that it uses.
void Detach(absl::AnyInvocable<void()> work);

// The result of work on another thread. Copies share it, and the last copy to go waits for the
// work, which may therefore use whatever outlives the future.
template <typename Result>
class Future {
 public:
  // Of no work.
  Future() = default;

  template <typename Work>
    requires std::invocable<Work&>
  explicit Future(Work work) {
    auto state = std::make_shared<State>();
    Detach([state, work = std::optional(std::move(work))]() mutable {
      if constexpr (std::is_void_v<Result>) {
        (*work)();
      } else {
        state->result.emplace((*work)());
      }
      // What the work has captured is gone before anybody hears of its end.
      work.reset();
      state->done.Notify();
    });
    State* const shared = state.get();
    state_ = {shared, [state = std::move(state)](State* last) { last->done.Wait(); }};
  }

  bool valid() const { return state_ != nullptr; }

  // Both return at once if there is no work.
  bool WaitFor(absl::Duration most) const { return !valid() || state_->done.WaitFor(most); }
  void Wait() const { WaitFor(absl::InfiniteDuration()); }

  const auto& Get() const {
    Wait();
    return *state_->result;
  }

 private:
  struct State {
    Notification done;
    std::optional<std::conditional_t<std::is_void_v<Result>, std::monostate, Result>> result;
  };

  std::shared_ptr<State> state_;
};

template <typename Work>
Future(Work) -> Future<std::invoke_result_t<Work&>>;

// Work without a result. To destroy or overwrite a task is to join it.
using Task = Future<void>;

// Calls `work(i)` for each i below `count`, all at once, and `work(0)` on the caller's thread.
// Returns the first error that another try cannot mend, or else the first UNAVAILABLE.
absl::Status InParallel(size_t count, absl::FunctionRef<absl::Status(size_t)> work);

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_EXECUTOR_H_
