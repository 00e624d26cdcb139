#ifndef PARAMD_CLIENT_INTERNAL_PIPES_SHARING_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_SHARING_H_

#include <memory>
#include <vector>

#include "client/internal/pipes/exchange.h"
#include "client/internal/pipes/region.h"
#include "proto/net/frames.h"

namespace paramd::internal {

// The memory that one pipe shares with a shard on this host: the caller's own buffers where a
// message lies in those, and otherwise a slot that it is copied through. Not thread-safe.
class Sharing {
 public:
  // Where a message's values are. Those that have no extents go through the socket.
  struct Placement {
    std::vector<Extent> inputs;
    std::vector<Extent> outputs;
    // If set, the reply's values are to be copied from here.
    const std::byte* staged_reply = nullptr;
  };

  static absl::StatusOr<Sharing> Create(size_t slots);

  // Whether a buffer that the shard has mapped has since been freed or withdrawn.
  bool IsOutdated() const;

  // `slot` must not be in use by another message.
  Placement Place(const Message& message, size_t slot);

  // For when a shard may still act on a message: takes the caller's buffers out of its reach.
  void Withdraw(const Placement& placement);

  // Of the regions that the shard has yet to get.
  std::vector<int> unsent;

 private:
  struct Buffer {
    std::weak_ptr<Region> region;
    Bytes bytes;
    uint64_t epoch = 0;
  };

  Sharing() = default;

  // Empty unless all of them lie in buffers.
  template <typename Spans>
  std::vector<Extent> Find(const Spans& spans);

  std::shared_ptr<Region> slots_;
  // Regions 1, 2 and so on.
  std::vector<Buffer> buffers_;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_SHARING_H_
