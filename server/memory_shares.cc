#include "server/memory_shares.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "server/store/memory.h"

namespace paramd {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;
// The code, the libraries and the threads of an idle daemon, and its first few trainers.
constexpr uint64_t kProgramBytes = 32 * kMiB;
// The changes that wait to be sent to a standby.
constexpr uint64_t kLogShipperBytes = 20 * kMiB;

}  // namespace

uint32_t DefaultMaxConnections(uint64_t max_memory) {
  return static_cast<uint32_t>(std::min<uint64_t>(max_memory / (kMiB / 2), 4096));
}

void ShareOutMemory(Settings& settings) {
  const uint64_t total = settings.max_memory;
  NodeOptions& node = settings.node;
  const uint64_t buffer = std::min(total / 16, 256 * kMiB);
  node.save_buffer_bytes = settings.server.message_bytes = buffer;
  settings.server.stream_window_bytes = std::clamp(total / 4096, kMiB / 16, 8 * kMiB);
  // To pass the limit by a little is better than to refuse a state that has fitted before.
  node.max_load_bytes = total - (2 * buffer);
  const uint64_t with_overdraft =
      node.max_load_bytes - kProgramBytes - (node.pooled() ? kLogShipperBytes : 0);
  node.max_memory_bytes = with_overdraft - (with_overdraft / (MemoryBudget::kOverdraftDivisor + 1));
}

void TuneAllocator(uint64_t max_memory) {
  // Message buffers come and go all the time, and to give them back to the system costs a page
  // fault for every 4 KiB of every message. But each arena keeps as much as it ever held at once,
  // so a small process gets few arenas.
  // NOLINTBEGIN(concurrency-mt-unsafe)
  mallopt(M_MMAP_THRESHOLD, 8 * kMiB);
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(std::min(max_memory / 16, 64 * kMiB)));
  mallopt(M_ARENA_MAX, static_cast<int>(std::clamp<uint64_t>(max_memory / (512 * kMiB), 1, 64)));
  // NOLINTEND(concurrency-mt-unsafe)
}

void TrimNearLimit(uint64_t max_memory) {
  uint64_t mapped_pages = 0;
  uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  if (resident_pages * getpagesize() > max_memory / 8 * 7) malloc_trim(0);
}

}  // namespace paramd
