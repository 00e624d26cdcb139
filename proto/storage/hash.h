#ifndef PARAMD_PROTO_STORAGE_HASH_H_
#define PARAMD_PROTO_STORAGE_HASH_H_

#include <cstddef>
#include <cstdint>

namespace paramd {

// XXH3_64bits_withSeed, compiled for AVX2 on x86-64, where the packaged library stops at SSE2 and
// is half as fast. Call it only if the CPU has that.
uint64_t WideXxh3(const void* data, size_t size, uint64_t seed);

}  // namespace paramd

#endif  // PARAMD_PROTO_STORAGE_HASH_H_
