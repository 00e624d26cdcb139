#include "server/health/bounded_calls.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "proto/clock.h"

namespace paramd {
namespace {

constexpr absl::Duration kSlice = absl::Milliseconds(100);
constexpr absl::Duration kIdleThreadLife = absl::Seconds(10);

struct Task {
  std::string_view action;
  absl::AnyInvocable<void()> call;
  absl::Time started = Now();
  bool done = false;
};

}  // namespace

struct BoundedCalls::State : std::enable_shared_from_this<State> {
  State(std::string device, absl::Duration timeout) : device(std::move(device)), timeout(timeout) {}

  void Start(std::shared_ptr<Task> task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    queue.push_back(std::move(task));
    if (queue.size() <= idle_threads) return;
    ++idle_threads;
    std::thread([self = shared_from_this()] { self->Work(); }).detach();
  }

  void Work() {
    const auto has_news = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return closed || !queue.empty(); };
    const absl::MutexLock lock(mu);
    while (AwaitUntil(mu, has_news, Now() + kIdleThreadLife) && !queue.empty()) {
      const std::shared_ptr<Task> task = std::move(queue.front());
      queue.pop_front();
      --idle_threads;
      mu.unlock();
      // Its destructor can close a file, which can hang too.
      std::exchange(task->call, nullptr)();
      mu.lock();
      ++idle_threads;
      task->done = true;
      std::erase(abandoned, task);
    }
    --idle_threads;
  }

  // False if the task is overdue.
  bool AwaitTask(Task& task, absl::Duration most) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    for (absl::Time now = Now(); !task.done; now = Now()) {
      const absl::Time deadline = task.started + std::min(timeout, most);
      if (now >= deadline) return false;
      AwaitUntil(mu, [&] { return task.done; }, std::min(deadline, now + kSlice));
      // If the whole process was paused meanwhile, the device is not to blame.
      if (Now() - now > 10 * kSlice) task.started = std::min(Now(), task.started + (Now() - now));
    }
    return true;
  }

  absl::Status Hung(const Task& task) const {
    return absl::UnavailableError(absl::StrFormat("%s hangs: %s has not returned in %.1f s", device,
                                                  task.action,
                                                  absl::ToDoubleSeconds(Now() - task.started)));
  }

  const std::string device;
  absl::Mutex mu;
  absl::Duration timeout ABSL_GUARDED_BY(mu);
  std::deque<std::shared_ptr<Task>> queue ABSL_GUARDED_BY(mu);
  std::vector<std::shared_ptr<Task>> abandoned ABSL_GUARDED_BY(mu);
  size_t idle_threads ABSL_GUARDED_BY(mu) = 0;
  bool closed ABSL_GUARDED_BY(mu) = false;
};

BoundedCalls::BoundedCalls(std::string device, absl::Duration timeout)
    : state_(std::make_shared<State>(std::move(device), timeout)) {}

BoundedCalls::~BoundedCalls() {
  const absl::MutexLock lock(state_->mu);
  state_->closed = true;
}

void BoundedCalls::SetTimeout(absl::Duration timeout) {
  const absl::MutexLock lock(state_->mu);
  state_->timeout = timeout;
}

void BoundedCalls::Post(absl::AnyInvocable<void()> call) {
  const absl::MutexLock lock(state_->mu);
  state_->Start(std::make_shared<Task>("", std::move(call)));
}

absl::Status BoundedCalls::Await(std::string_view action, absl::AnyInvocable<void()> call,
                                 absl::Duration most) {
  State& state = *state_;
  const absl::MutexLock lock(state.mu);
  while (!state.abandoned.empty()) {
    const std::shared_ptr<Task> earlier = state.abandoned.front();
    if (!state.AwaitTask(*earlier, most)) return state.Hung(*earlier);
  }
  const auto task = std::make_shared<Task>(action, std::move(call));
  state.Start(task);
  if (state.AwaitTask(*task, most)) return absl::OkStatus();
  state.abandoned.push_back(task);
  return state.Hung(*task);
}

}  // namespace paramd
