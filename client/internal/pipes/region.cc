#include "client/internal/pipes/region.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "client/shared_buffer.h"
#include "proto/base/messages.h"
#include "proto/base/mutex.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace internal {
namespace {

struct Published {
  Mutex mu;
  // By where they end.
  std::map<const std::byte*, std::weak_ptr<Region>> regions ABSL_GUARDED_BY(mu);
  std::atomic<bool> any = false;
};

Published& AllPublished() {
  static absl::NoDestructor<Published> published;
  return *published;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Region>> Region::Create(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  Descriptor file(memfd_create("paramd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const bool made = file.valid() && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0 &&
                    fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  void* memory =
      made ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0) : MAP_FAILED;
  if (memory == MAP_FAILED)
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot make ", HumanBytes(bytes),
                     " of shared memory: ", std::generic_category().message(errno)));
  madvise(memory, bytes, MADV_HUGEPAGE);
  return std::make_shared<Region>(std::move(file),
                                  MutableBytes(static_cast<std::byte*>(memory), bytes));
}

Region::~Region() { munmap(bytes_.data(), bytes_.size()); }

void Region::Publish(const std::shared_ptr<Region>& region) {
  Published& all = AllPublished();
  const MutexLock lock(all.mu);
  std::erase_if(all.regions, [](const auto& entry) { return entry.second.expired(); });
  all.regions[region->bytes().end()] = region;
  all.any = true;
}

std::shared_ptr<Region> Region::Holding(Bytes bytes) {
  Published& all = AllPublished();
  if (!all.any) return nullptr;
  const ReaderMutexLock lock(all.mu);
  const auto found = all.regions.lower_bound(bytes.end());
  std::shared_ptr<Region> region = found == all.regions.end() ? nullptr : found->second.lock();
  return region != nullptr && region->Contains(bytes) ? region : nullptr;
}

void Region::Withdraw() {
  const absl::StatusOr<std::shared_ptr<Region>> copy = Create(bytes_.size());
  // The alternative is a shard that writes to the caller's memory after the call has returned.
  CHECK_OK(copy);
  std::ranges::copy(bytes_, (*copy)->bytes_.begin());
  CHECK(mmap(bytes_.data(), bytes_.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             (*copy)->file(), 0) != MAP_FAILED);
  std::swap(file_, (*copy)->file_);
  ++epoch_;
}

}  // namespace internal

absl::StatusOr<SharedBuffer> SharedBuffer::Allocate(size_t bytes) {
  SharedBuffer buffer;
  ASSIGN_OR_RETURN(buffer.region_, internal::Region::Create(bytes));
  internal::Region::Publish(buffer.region_);
  // A page counts against the control group of the process that touches it first.
  std::ranges::fill(buffer.region_->bytes(), std::byte{0});
  buffer.bytes_ = buffer.region_->bytes().first(bytes);
  return buffer;
}

}  // namespace paramd
