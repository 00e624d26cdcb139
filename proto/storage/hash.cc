#include "proto/storage/hash.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace paramd {

uint64_t WideXxh3(const void* data, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size, seed);
}

}  // namespace paramd
