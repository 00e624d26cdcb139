// How --max-memory comes to bound the whole process.

#ifndef PARAMD_SERVER_MEMORY_SHARES_H_
#define PARAMD_SERVER_MEMORY_SHARES_H_

#include <cstdint>

#include "server/flags.h"

namespace paramd {

// Below this, the program and its buffers would leave nothing for tensors.
inline constexpr uint64_t kLeastMaxMemory = uint64_t{64} << 20;

// As many as `max_memory` can bear, up to 4,096.
uint32_t DefaultMaxConnections(uint64_t max_memory);

// Sets the limit of each use of memory from `settings.max_memory`.
void ShareOutMemory(Settings& settings);

// Bounds how much freed memory the allocator keeps. Call it before any thread starts.
void TuneAllocator(uint64_t max_memory);

// Has the allocator give all freed memory back if the process is near its limit.
void TrimNearLimit(uint64_t max_memory);

}  // namespace paramd

#endif  // PARAMD_SERVER_MEMORY_SHARES_H_
