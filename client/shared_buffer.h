#ifndef PARAMD_CLIENT_SHARED_BUFFER_H_
#define PARAMD_CLIENT_SHARED_BUFFER_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/base/bytes.h"

namespace paramd {

namespace internal {
class Region;
}  // namespace internal

// Memory that a shard on this host reads and writes directly, so that the client copies nothing. It
// works with any client, and to a shard elsewhere it is ordinary memory.
//
// Put many tensors in one buffer: a connection shares six at most, and copies from any others.
// Use a buffer in one call at a time, and leave all of it alone meanwhile.
class SharedBuffer {
 public:
  // It starts as zeros, aligned to a page.
  static absl::StatusOr<SharedBuffer> Allocate(size_t bytes);

  MutableBytes bytes() const { return bytes_; }

  template <typename T>
  absl::Span<T> As() const {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

 private:
  SharedBuffer() = default;

  std::shared_ptr<internal::Region> region_;
  MutableBytes bytes_;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_SHARED_BUFFER_H_
