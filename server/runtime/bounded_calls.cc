#include "server/runtime/bounded_calls.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/executor.h"

namespace paramd {
namespace {

constexpr absl::Duration kSlice = absl::Milliseconds(100);

struct Pending {
  std::string_view action;
  absl::AnyInvocable<void()> call;
  absl::Time started = Now();
  bool done = false;
};

}  // namespace

struct BoundedCalls::State : std::enable_shared_from_this<State> {
  State(std::string device, absl::Duration timeout) : device(std::move(device)), timeout(timeout) {}

  void Start(std::shared_ptr<Pending> pending) {
    Detach([self = shared_from_this(), pending = std::move(pending)] {
      // The call's destructor can close a file, which can hang too.
      std::exchange(pending->call, nullptr)();
      const MutexLock lock(self->mu);
      pending->done = true;
      std::erase(self->abandoned, pending);
    });
  }

  // False if the call is overdue.
  bool AwaitReturn(Pending& pending, absl::Duration most) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    for (absl::Time now = Now(); !pending.done; now = Now()) {
      const absl::Time deadline = pending.started + std::min(timeout, most);
      if (now >= deadline) return false;
      mu.AwaitUntil([&] { return pending.done; }, std::min(deadline, now + kSlice));
      // If the whole process was paused meanwhile, the device is not to blame.
      if (Now() - now > 10 * kSlice)
        pending.started = std::min(Now(), pending.started + (Now() - now));
    }
    return true;
  }

  absl::Status Hung(const Pending& pending) const {
    return absl::UnavailableError(absl::StrFormat("%s hangs: %s has not returned in %.1f s", device,
                                                  pending.action,
                                                  absl::ToDoubleSeconds(Now() - pending.started)));
  }

  const std::string device;
  Mutex mu;
  absl::Duration timeout ABSL_GUARDED_BY(mu);
  std::vector<std::shared_ptr<Pending>> abandoned ABSL_GUARDED_BY(mu);
};

BoundedCalls::BoundedCalls(std::string device, absl::Duration timeout)
    : state_(std::make_shared<State>(std::move(device), timeout)) {}

void BoundedCalls::SetTimeout(absl::Duration timeout) {
  const MutexLock lock(state_->mu);
  state_->timeout = timeout;
}

absl::Status BoundedCalls::Await(std::string_view action, absl::AnyInvocable<void()> call,
                                 absl::Duration most) {
  State& state = *state_;
  const MutexLock lock(state.mu);
  while (!state.abandoned.empty()) {
    const std::shared_ptr<Pending> earlier = state.abandoned.front();
    if (!state.AwaitReturn(*earlier, most)) return state.Hung(*earlier);
  }
  const auto pending = std::make_shared<Pending>(action, std::move(call));
  state.Start(pending);
  if (state.AwaitReturn(*pending, most)) return absl::OkStatus();
  state.abandoned.push_back(pending);
  return state.Hung(*pending);
}

}  // namespace paramd
