// Moves tensor data in and out of the Cords that gRPC sends and receives, without copying it.

#ifndef PARAMD_PROTO_BASE_CORDS_H_
#define PARAMD_PROTO_BASE_CORDS_H_

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/cord.h"
#include "proto/base/bytes.h"

namespace paramd {

using Segments = absl::InlinedVector<Bytes, 1>;

// Reads a Cord from front to back. The caller asks for no more than it holds.
class CordReader {
 public:
  explicit CordReader(const absl::Cord& cord) : next_(cord.chunk_begin()) {}

  void CopyTo(MutableBytes out);

  // Appends views of the next `size` bytes to `segments`. Each but the last is a multiple of `unit`
  // long. A unit that straddles two chunks is copied, and lives as long as the reader.
  void Split(size_t size, size_t unit, Segments& segments);

 private:
  void Refill();

  absl::Cord::ChunkIterator next_;
  Bytes chunk_;
  std::deque<std::vector<std::byte>> joints_;
};

// Uninitialised memory that can be handed over to a Cord once it is filled.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size)
      : data_(std::make_unique_for_overwrite<std::byte[]>(size + kAlignment)), size_(size) {}

  // Aligned to a cache line.
  std::byte* data() const {
    return data_.get() + (-reinterpret_cast<uintptr_t>(data_.get()) % kAlignment);
  }
  size_t size() const { return size_; }

  // Makes room for `size` bytes, and may drop what the buffer held.
  MutableBytes Reserve(size_t size) {
    if (size > size_) *this = Buffer(size);
    return {data(), size};
  }

  absl::Cord ToCord() &&;

 private:
  static constexpr size_t kAlignment = 64;

  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_CORDS_H_
