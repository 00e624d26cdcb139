#ifndef PARAMD_SERVER_RPC_REGIONS_H_
#define PARAMD_SERVER_RPC_REGIONS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "proto/frames.h"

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

  absl::StatusOr<MutableBytes> View(const Extent& extent) const;

 private:
  std::vector<MutableBytes> mapped_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RPC_REGIONS_H_
