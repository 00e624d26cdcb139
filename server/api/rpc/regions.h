#ifndef PARAMD_SERVER_API_RPC_REGIONS_H_
#define PARAMD_SERVER_API_RPC_REGIONS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/net/frames.h"

namespace paramd {

// The memory that one pipe's client shares. The client can write it at any time, but cannot take it
// away.
class Regions {
 public:
  Regions() = default;
  Regions(const Regions&) = delete;
  Regions& operator=(const Regions&) = delete;
  ~Regions();

  // Takes only a memory file that is sealed against shrinking.
  absl::Status Map(const Descriptor& file);

  absl::StatusOr<MutableBytes> View(const Extent& extent);

  // The most that the views so far can have made resident in this process.
  uint64_t resident_bytes() const;
  // Takes the pages out of this process. Their contents stay, and so do the views.
  void Evict();

 private:
  struct Region {
    MutableBytes bytes;
    // The part of it that the views since the last Evict lie in.
    size_t first_viewed = SIZE_MAX;
    size_t end_viewed = 0;
  };

  std::vector<Region> mapped_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_REGIONS_H_
