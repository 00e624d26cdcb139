#ifndef PARAMD_OPTIMIZER_MEMORY_BLOCK_H_
#define PARAMD_OPTIMIZER_MEMORY_BLOCK_H_

#include <cstddef>
#include <utility>

#include "proto/base/bytes.h"

namespace paramd {

inline constexpr size_t kCacheLine = 64;
inline constexpr size_t kHugePage = size_t{2} << 20;

constexpr size_t RoundUp(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Uninitialised memory for weights or optimizer state, aligned to a cache line. Unless it is small,
// it goes back to the system when it is freed, and it lies on huge pages if it fills one.
class MemoryBlock {
 public:
  MemoryBlock() = default;
  // Empty if the system refuses.
  explicit MemoryBlock(size_t size);
  MemoryBlock(MemoryBlock&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MemoryBlock& operator=(MemoryBlock&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MemoryBlock();

  // At least the size asked for.
  MutableBytes bytes() const { return bytes_; }

 private:
  MutableBytes bytes_;
};

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_MEMORY_BLOCK_H_
