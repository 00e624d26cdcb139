#ifndef PARAMD_CLIENT_INTERNAL_PIPES_REGION_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_REGION_H_

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/base/bytes.h"
#include "proto/base/descriptor.h"

namespace paramd::internal {

// A sealed memory file, mapped into this process.
class Region {
 public:
  static absl::StatusOr<std::shared_ptr<Region>> Create(size_t bytes);

  // Lets Holding find it, for as long as it lives.
  static void Publish(const std::shared_ptr<Region>& region);
  // The published region that `bytes` lie in, or null.
  static std::shared_ptr<Region> Holding(Bytes bytes);

  Region(Descriptor file, MutableBytes bytes) : file_(std::move(file)), bytes_(bytes) {}
  ~Region();

  int file() const { return file_.get(); }
  MutableBytes bytes() const { return bytes_; }
  bool Contains(Bytes bytes) const {
    return bytes.data() >= bytes_.data() && bytes.end() <= bytes_.end();
  }
  // Rises with each Withdraw.
  uint64_t epoch() const { return epoch_; }

  // Puts a copy at the same address, out of reach of a shard that may still be using the original.
  void Withdraw();

 private:
  Descriptor file_;
  const MutableBytes bytes_;
  std::atomic<uint64_t> epoch_ = 0;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_REGION_H_
