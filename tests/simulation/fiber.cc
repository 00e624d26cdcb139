#include "tests/simulation/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <utility>

namespace paramd::sim {

// NOLINTBEGIN(bugprone-reserved-identifier): these are the sanitizer's names.
extern "C" {
// Null unless AddressSanitizer is linked in.
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack,
                                                  size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** stack,
                                                   size_t* bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* start, size_t bytes);
// A process that the simulation kills frees nothing, so a search for leaks would find only that.
int __lsan_is_turned_off() { return 1; }
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

Fiber* entering = nullptr;

// Switches to `to`, which runs on `stack`. On the way back it learns where the switch came from.
void Switch(ucontext_t& from, const ucontext_t& to, const void* stack, size_t bytes,
            const void** origin = nullptr, size_t* origin_bytes = nullptr) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack, stack, bytes);
  swapcontext(&from, &to);
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack, origin, origin_bytes);
}

}  // namespace

Fiber::Fiber(std::function<void()> body)
    : body_(std::move(body)),
      stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  // An overflow is to crash, and not to write over another stack.
  mprotect(stack_, getpagesize(), PROT_NONE);
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes};
  makecontext(&context_, &Fiber::Enter, 0);
}

Fiber::~Fiber() {
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(stack_, kStackBytes);
  munmap(stack_, kStackBytes);
}

void Fiber::Enter() {
  Fiber& self = *entering;
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(nullptr, &self.caller_stack_, &self.caller_stack_bytes_);
  self.body_();
}

void Fiber::Resume() {
  entering = this;
  Switch(caller_, context_, stack_, kStackBytes);
}

void Fiber::Suspend() {
  Switch(context_, caller_, caller_stack_, caller_stack_bytes_, &caller_stack_,
         &caller_stack_bytes_);
}

}  // namespace paramd::sim
