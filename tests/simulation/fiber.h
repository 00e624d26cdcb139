#ifndef PARAMD_TESTS_SIMULATION_FIBER_H_
#define PARAMD_TESTS_SIMULATION_FIBER_H_

#include <ucontext.h>

#include <functional>

namespace paramd::sim {

// A stack on which one function runs, a piece at a time.
class Fiber {
 public:
  // `body` starts with the first Resume, and must never return.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  // Whatever is on the stack is dropped without its destructors, as in a process that is killed.
  ~Fiber();

  // Runs the fiber until it calls Suspend.
  void Resume();
  void Suspend();

 private:
  static void Enter();

  const std::function<void()> body_;
  void* const stack_;
  ucontext_t context_{};
  ucontext_t caller_{};
  // AddressSanitizer has to be told of each change of stack.
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_FIBER_H_
