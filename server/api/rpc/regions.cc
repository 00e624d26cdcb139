#include "server/api/rpc/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace paramd {
namespace {

// Of address space, for all pipes together. The process has 128 TiB.
constexpr uint64_t kMostMappedBytes = uint64_t{16} << 40;
std::atomic<uint64_t> mapped_bytes = 0;

}  // namespace

Regions::~Regions() {
  for (const Region& region : mapped_) {
    munmap(region.bytes.data(), region.bytes.size());
    mapped_bytes -= region.bytes.size();
  }
}

absl::Status Regions::Map(const Descriptor& file) {
  // To touch a page that is gone, or a huge page that cannot be had, would raise SIGBUS.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs system{};
  struct stat status{};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(file.get(), &system) != 0 ||
      system.f_type != TMPFS_MAGIC || fstat(file.get(), &status) != 0) {
    return absl::InvalidArgumentError(
        "shared memory must come from memfd_create, and have F_SEAL_SHRINK");
  }
  const auto size = static_cast<uint64_t>(status.st_size);
  static const uint64_t kMachineBytes =
      static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  if (size > kMachineBytes)
    return absl::InvalidArgumentError("the shared memory is larger than the machine's");
  if (mapped_.size() == kMaxRegions ||
      size > kMostMappedBytes - std::min<uint64_t>(mapped_bytes, kMostMappedBytes)) {
    return absl::UnavailableError("the shard has too much shared memory mapped");
  }
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return absl::InvalidArgumentError("the shared memory cannot be mapped");
  mapped_.push_back({{static_cast<std::byte*>(memory), size}});
  mapped_bytes += size;
  return absl::OkStatus();
}

absl::StatusOr<MutableBytes> Regions::View(const Extent& extent) {
  const size_t size = extent.region < mapped_.size() ? mapped_[extent.region].bytes.size() : 0;
  if (size == 0 || extent.offset > size || extent.size > size - extent.offset)
    return absl::InvalidArgumentError("an extent lies outside the shared memory");
  Region& region = mapped_[extent.region];
  region.first_viewed = std::min<size_t>(region.first_viewed, extent.offset);
  region.end_viewed = std::max<size_t>(region.end_viewed, extent.offset + extent.size);
  return region.bytes.subspan(extent.offset, extent.size);
}

uint64_t Regions::resident_bytes() const {
  uint64_t bytes = 0;
  for (const Region& region : mapped_)
    bytes += region.end_viewed - std::min(region.first_viewed, region.end_viewed);
  return bytes;
}

void Regions::Evict() {
  for (Region& region : mapped_) {
    if (region.end_viewed > 0) madvise(region.bytes.data(), region.bytes.size(), MADV_DONTNEED);
    region = {region.bytes};
  }
}

}  // namespace paramd
