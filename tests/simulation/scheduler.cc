#include "tests/simulation/scheduler.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "tests/simulation/fiber.h"

namespace paramd::sim {
namespace {

// So many switches without a step of the clock are a loop that would never end.
constexpr int kMostSwitchesAtOnce = 1'000'000;

}  // namespace

struct Scheduler::Thread {
  Thread(Scheduler& scheduler, size_t number)
      : number(number), fiber([this, &scheduler] { scheduler.Serve(*this); }) {}

  const size_t number;
  Fiber fiber;
  // Null while the thread is unused.
  Process* process = nullptr;
  absl::AnyInvocable<void()> work;

  // What it waits for.
  const void* key = nullptr;
  const absl::FunctionRef<bool()>* ready = nullptr;
  std::optional<Timers::iterator> timer;
};

Scheduler::Scheduler(uint64_t seed, double preemption)
    : random_(Mix(seed)), preemption_(preemption) {}

// Work that has not started can own objects whose destructors would use the scheduler.
Scheduler::~Scheduler() {
  for (const std::unique_ptr<Thread>& thread : threads_)
    std::ignore = std::make_unique<absl::AnyInvocable<void()>>(std::move(thread->work)).release();
}

absl::Status Scheduler::Run(absl::AnyInvocable<void()> body) {
  Spawn(AddProcess("test", "test"), [&] {
    body();
    outcome_ = absl::OkStatus();
  });
  for (int switches = 0; !outcome_; ++switches) {
    if (switches > kMostSwitchesAtOnce)
      return absl::InternalError("threads run on, and never wait");
    if (runnable_.empty()) {
      if (timers_.empty()) return absl::InternalError("every thread waits for ever");
      FireNextTimer();
      switches = 0;
      continue;
    }
    std::swap(Pick(runnable_), runnable_.back());
    running_ = runnable_.back();
    runnable_.pop_back();
    Trace((now_ << 16) + running_->number);
    running_->fiber.Resume();
    running_ = nullptr;
  }
  return *outcome_;
}

void Scheduler::Fail(std::string_view why) {
  if (!outcome_) {
    outcome_ = absl::InternalError(absl::StrFormat(
        "at %.6f s, %s: %s", absl::ToDoubleSeconds(elapsed()), process().name, why));
  }
  if (running_ != nullptr) running_->fiber.Suspend();
}

void Scheduler::FireNextTimer() {
  const auto next = timers_.begin();
  now_ = next->first;
  if (Thread* thread = next->second.thread) return MakeRunnable(*thread);
  timers_.extract(next).mapped().callback();
}

Process& Scheduler::AddProcess(std::string name, std::string host) {
  return processes_.emplace_back(std::move(name), std::move(host), Process::State::kRunning,
                                 absl::Seconds(100 + Below(1'000'000)));
}

Process& Scheduler::process() {
  return running_ == nullptr ? processes_.front() : *running_->process;
}

void Scheduler::Spawn(Process& process, absl::AnyInvocable<void()> work) {
  if (!process.alive()) return;
  if (unused_.empty())
    unused_.push_back(
        threads_.emplace_back(std::make_unique<Thread>(*this, threads_.size())).get());
  Thread& thread = *unused_.back();
  unused_.pop_back();
  thread.process = &process;
  thread.work = std::move(work);
  MakeRunnable(thread);
}

void Scheduler::Serve(Thread& thread) {
  while (true) {
    std::exchange(thread.work, nullptr)();
    thread.process = nullptr;
    unused_.push_back(&thread);
    thread.fiber.Suspend();
  }
}

void Scheduler::Pause(Process& process) {
  if (process.state != Process::State::kRunning) return;
  process.state = Process::State::kPaused;
  for (Thread* thread : std::exchange(runnable_, {})) MakeRunnable(*thread);
}

void Scheduler::Resume(Process& process) {
  if (process.state != Process::State::kPaused) return;
  process.state = Process::State::kRunning;
  for (Thread* thread : std::exchange(paused_, {})) MakeRunnable(*thread);
}

void Scheduler::Kill(Process& process) {
  process.state = Process::State::kDead;
  const auto is_its = [&](const Thread* thread) { return thread->process == &process; };
  std::erase_if(runnable_, is_its);
  std::erase_if(paused_, is_its);
  for (const std::unique_ptr<Thread>& thread : threads_) {
    if (is_its(thread.get())) StopWaiting(*thread);
  }
  if (running_ != nullptr && is_its(running_)) running_->fiber.Suspend();
}

// Every wait takes a microsecond at least, so a loop that waits for the clock sees it move.
int64_t Scheduler::TimeAfter(absl::Duration delay) const {
  return now_ + 1 +
         std::max<int64_t>(absl::ToInt64Microseconds(std::min(delay, absl::Hours(1e5))), 0);
}

void Scheduler::After(absl::Duration delay, absl::AnyInvocable<void()> callback) {
  timers_.emplace(TimeAfter(delay), Timer{.callback = std::move(callback)});
}

absl::Duration Scheduler::OfAnyScale(absl::Duration least, absl::Duration most) {
  const absl::Duration floor =
      least * (int64_t{1} << Below(std::bit_width<uint64_t>(most / least)));
  return Between(floor, std::min(2 * floor, most));
}

absl::Time Scheduler::Now() { return absl::FromUnixMicros(now_) + process().boot_offset; }

absl::Time Scheduler::WallTime() {
  return absl::FromUnixSeconds(1'800'000'000) + elapsed() + process().wall_offset;
}

void Scheduler::Preempt() {
  if (running_ == nullptr || preemption_ == 0 || !Chance(preemption_)) return;
  // Now and then the thread stays away for long enough that whole calls pass it.
  if (Chance(0.02)) return Sleep(OfAnyScale(absl::Microseconds(50), absl::Milliseconds(20)));
  if (runnable_.empty()) return;
  runnable_.push_back(running_);
  running_->fiber.Suspend();
}

void Scheduler::Block(const void* key, absl::FunctionRef<bool()> ready, absl::Time deadline) {
  Thread& thread = *running_;
  thread.key = key;
  thread.ready = &ready;
  if (key != nullptr) waiters_[key].push_back(&thread);
  if (deadline != absl::InfiniteFuture())
    thread.timer = timers_.emplace(TimeAfter(deadline - Now()), Timer{&thread});
  thread.fiber.Suspend();
}

bool Scheduler::Await(const void* key, absl::FunctionRef<bool()> ready, absl::Time deadline) {
  while (!ready()) {
    if (Now() >= deadline) return false;
    Block(key, ready, deadline);
  }
  return true;
}

void Scheduler::Wake(const void* key) {
  const auto found = waiters_.find(key);
  if (found == waiters_.end()) return;
  absl::InlinedVector<Thread*, 8> woken;
  for (Thread* thread : found->second) {
    if ((*thread->ready)()) woken.push_back(thread);
  }
  for (Thread* thread : woken) MakeRunnable(*thread);
}

void Scheduler::StopWaiting(Thread& thread) {
  if (const auto timer = std::exchange(thread.timer, std::nullopt)) timers_.erase(*timer);
  const auto found = waiters_.find(std::exchange(thread.key, nullptr));
  if (found == waiters_.end()) return;
  std::erase(found->second, &thread);
  if (found->second.empty()) waiters_.erase(found);
}

void Scheduler::MakeRunnable(Thread& thread) {
  StopWaiting(thread);
  (thread.process->state == Process::State::kPaused ? paused_ : runnable_).push_back(&thread);
}

}  // namespace paramd::sim
