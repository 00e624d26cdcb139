#include "proto/base/environment.h"

#include <ctime>

#include "absl/random/random.h"
#include "absl/time/clock.h"

namespace paramd {

absl::Time Now() {
  if (Environment* simulated = Environment::Simulated()) return simulated->Now();
  timespec since_boot{};
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  return absl::TimeFromTimespec(since_boot);
}

absl::Time WallTime() {
  Environment* simulated = Environment::Simulated();
  return simulated == nullptr ? absl::Now() : simulated->WallTime();
}

void Sleep(absl::Duration duration) {
  Environment* simulated = Environment::Simulated();
  if (simulated == nullptr) return absl::SleepFor(duration);
  simulated->Block(nullptr, [] { return false; }, simulated->Now() + duration);
}

uint64_t RandomId() {
  Environment* simulated = Environment::Simulated();
  return (simulated == nullptr ? absl::Uniform<uint64_t>(absl::BitGen()) : simulated->Random()) | 1;
}

}  // namespace paramd
