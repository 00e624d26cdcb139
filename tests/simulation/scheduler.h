#ifndef PARAMD_TESTS_SIMULATION_SCHEDULER_H_
#define PARAMD_TESTS_SIMULATION_SCHEDULER_H_

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/environment.h"
#include "proto/placement.h"

namespace paramd::sim {

struct Process {
  enum class State : uint8_t { kRunning, kPaused, kDead };

  bool alive() const { return state != State::kDead; }

  std::string name;
  // The machine, which is what a partition cuts off.
  std::string host;
  State state = State::kRunning;
  // No two processes agree on either clock.
  absl::Duration boot_offset;
  absl::Duration wall_offset;
};

// Runs the threads of many processes on one real thread, one at a time, in virtual time. The seed
// decides which runs next, so the same seed gives the same run.
//
// A thread runs until it blocks, or until it takes a lock and is preempted. Time passes only when
// no thread can run, so code takes no time, and an hour of waiting takes none either.
class Scheduler final : public Environment {
 public:
  // `preemption` is the chance that a thread gives way when it takes a lock.
  Scheduler(uint64_t seed, double preemption);
  ~Scheduler();

  // Runs `body` as a thread of the process "test", and all other threads beside it. Returns when
  // it does, or with the first failure.
  absl::Status Run(absl::AnyInvocable<void()> body);
  // Ends the run. Only a timer's callback returns from this.
  void Fail(std::string_view why);

  Process& AddProcess(std::string name, std::string host);
  // That of the running thread.
  Process& process();
  void Spawn(Process& process, absl::AnyInvocable<void()> work);
  // As SIGSTOP, SIGCONT and SIGKILL. A thread that kills its own process does not return.
  void Pause(Process& process);
  void Resume(Process& process);
  void Kill(Process& process);

  // Calls `callback` outside any thread, so it must neither block nor lock.
  void After(absl::Duration delay, absl::AnyInvocable<void()> callback);
  // Blocks until `ready`, which is tested at each Wake for `key`. False at the deadline.
  bool Await(const void* key, absl::FunctionRef<bool()> ready,
             absl::Time deadline = absl::InfiniteFuture());

  // From 0 up to, but without, `count`.
  size_t Below(size_t count) { return Random() % count; }
  bool Chance(double probability) { return Fraction() < probability; }
  absl::Duration Between(absl::Duration least, absl::Duration most) {
    return least + ((most - least) * Fraction());
  }
  // Each power of two in the range is as likely as any other.
  absl::Duration OfAnyScale(absl::Duration least, absl::Duration most);
  template <typename Choices>
  auto& Pick(Choices& choices) {
    return choices[Below(choices.size())];
  }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  absl::Duration elapsed() const { return absl::Microseconds(now_); }
  // A hash of every switch of threads, and of all that was given to Trace.
  uint64_t trace() const { return trace_; }
  void Trace(uint64_t value) { trace_ = Mix(trace_ ^ value); }

  absl::Time Now() override;
  absl::Time WallTime() override;
  uint64_t Random() override { return Mix(random_ += kGolden); }
  void Spawn(absl::AnyInvocable<void()> work) override { Spawn(process(), std::move(work)); }
  void Preempt() override;
  void Block(const void* key, absl::FunctionRef<bool()> ready, absl::Time deadline) override;
  void Wake(const void* key) override;

 private:
  struct Thread;
  // It ends a thread's wait, or else calls back.
  struct Timer {
    Thread* thread = nullptr;
    absl::AnyInvocable<void()> callback;
  };
  // By the microsecond. Those of the same time go off in the order in which they were set.
  using Timers = std::multimap<int64_t, Timer>;

  double Fraction() { return static_cast<double>(Random() >> 11) * 0x1p-53; }
  int64_t TimeAfter(absl::Duration delay) const;
  void Serve(Thread& thread);
  void StopWaiting(Thread& thread);
  void MakeRunnable(Thread& thread);
  void FireNextTimer();

  uint64_t random_;
  const double preemption_;
  int64_t now_ = 0;
  uint64_t trace_ = 0;
  std::optional<absl::Status> outcome_;

  std::deque<Process> processes_;
  std::vector<std::unique_ptr<Thread>> threads_;
  Thread* running_ = nullptr;
  // Each thread of a live process is running, in one of these lists, or waiting.
  std::vector<Thread*> runnable_;
  std::vector<Thread*> paused_;
  std::vector<Thread*> unused_;
  absl::flat_hash_map<const void*, std::vector<Thread*>> waiters_;
  Timers timers_;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_SCHEDULER_H_
