#include "server/store/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_format.h"
#include "proto/limits.h"

namespace paramd {
namespace {

constexpr size_t kMaxChunk = size_t{64} << 20;

}  // namespace

MemoryBudget& MemoryBudget::Of(const std::string& job) {
  const auto quota = quotas_.find(quotas_.contains(job) ? job : "*");
  if (quota == quotas_.end()) return *this;
  const absl::MutexLock lock(mu_);
  std::unique_ptr<MemoryBudget>& own = of_jobs_[job];
  if (own == nullptr) {
    own = std::make_unique<MemoryBudget>(quota->second);
    own->whole_ = this;
    own->job_ = job;
  }
  return *own;
}

bool MemoryBudget::HasRoomFor(absl::uint128 bytes) const {
  return bytes + used() <= limit_ && (whole_ == nullptr || whole_->HasRoomFor(bytes));
}

bool MemoryBudget::TryTake(uint64_t bytes, bool may_overdraw) {
  const absl::uint128 most =
      absl::uint128(limit_) + (may_overdraw ? limit_ / kOverdraftDivisor : 0);
  uint64_t used = used_;
  do {
    if (absl::uint128(used) + bytes > most) return false;
  } while (!used_.compare_exchange_weak(used, used + bytes));
  if (whole_ == nullptr || whole_->TryTake(bytes, may_overdraw)) return true;
  used_ -= bytes;
  return false;
}

void MemoryBudget::Return(uint64_t bytes) {
  used_ -= bytes;
  if (whole_ != nullptr) whole_->Return(bytes);
}

absl::Status MemoryBudget::Refusal(std::string_view what, uint64_t bytes) const {
  if (whole_ != nullptr && !whole_->HasRoomFor(bytes)) return whole_->Refusal(what, bytes);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %s on a shard where %s %s of %s; raise %s or use more shards", what,
      HumanBytes(bytes), whole_ == nullptr ? "tensors take" : "job " + Quoted(job_) + " takes",
      HumanBytes(used()), HumanBytes(limit_), whole_ == nullptr ? "--max-memory" : "its --quota"));
}

MemoryBudget::Recycling::~Recycling() {
  const absl::MutexLock lock(budget_.mu_);
  budget_.recycling_ = false;
  budget_.spare_.clear();
}

MemoryBlock MemoryBudget::NewChunk(size_t bytes) {
  if (whole_ != nullptr) return whole_->NewChunk(bytes);
  const absl::MutexLock lock(mu_);
  if (const auto fit = spare_.lower_bound(bytes);
      fit != spare_.end() && fit->first < bytes + getpagesize()) {
    return std::move(spare_.extract(fit).mapped());
  }
  // What does not fit makes way, so that the old state and the new are never both in memory.
  for (size_t freed = 0; freed < bytes && !spare_.empty(); spare_.erase(spare_.begin())) {
    freed += spare_.begin()->first;
  }
  return MemoryBlock(bytes);
}

void MemoryBudget::DeleteChunk(MemoryBlock chunk) {
  if (whole_ != nullptr) return whole_->DeleteChunk(std::move(chunk));
  const size_t bytes = chunk.bytes().size();
  const absl::MutexLock lock(mu_);
  if (recycling_) spare_.emplace(bytes, std::move(chunk));
}

Arena::~Arena() {
  for (MemoryBlock& chunk : chunks_) budget_.DeleteChunk(std::move(chunk));
  budget_.Return(charged_);
}

bool Arena::TryCharge(size_t bytes) {
  if (!budget_.TryTake(bytes, may_overdraw_)) return false;
  charged_ += bytes;
  return true;
}

std::byte* Arena::Allocate(size_t bytes) {
  bytes = RoundUp(bytes, kCacheLine);
  if (!TryCharge(bytes)) return nullptr;
  const absl::MutexLock lock(mu_);
  if (!released_.empty() && released_.begin()->second >= bytes) {
    const auto [memory, size] = *released_.begin();
    released_.erase(memory);
    if (size > bytes) released_[memory + bytes] = size - bytes;
    return memory;
  }
  if (free_.size() < bytes) {
    // Too short a run would stand in the way of the others for good.
    if (!released_.empty()) released_.erase(released_.begin());
    // Chunks double. What is not yet handed out is not touched, and so takes no memory.
    const size_t doubled =
        chunks_.empty() ? 0 : std::min(2 * chunks_.back().bytes().size(), kMaxChunk);
    MemoryBlock chunk = budget_.NewChunk(
        std::max(bytes, doubled < kHugePage ? doubled : RoundUp(doubled, kHugePage)));
    if (chunk.bytes().empty()) {
      charged_ -= bytes;
      budget_.Return(bytes);
      return nullptr;
    }
    free_ = chunks_.emplace_back(std::move(chunk)).bytes();
  }
  std::byte* memory = free_.data();
  free_.remove_prefix(bytes);
  return memory;
}

void Arena::Release(std::byte* memory, size_t bytes) {
  bytes = RoundUp(bytes, kCacheLine);
  charged_ -= bytes;
  budget_.Return(bytes);
  const absl::MutexLock lock(mu_);
  auto run = released_.emplace(memory, bytes).first;
  if (const auto next = released_.extract(memory + bytes)) run->second += next.mapped();
  if (run != released_.begin() && std::prev(run)->first + std::prev(run)->second == memory) {
    std::prev(run)->second += run->second;
    run = std::prev(released_.erase(run));
  }
  // The system takes whole pages, and those at the two ends may have just become free.
  const auto page = static_cast<size_t>(getpagesize());
  const auto offset = static_cast<size_t>(memory - run->first);
  std::byte* first = run->first + (offset - std::min(offset, page - 1));
  std::byte* const end = run->first + std::min(run->second, offset + bytes + page - 1);
  first += -reinterpret_cast<uintptr_t>(first) % page;
  if (first < end) madvise(first, (end - first) / page * page, MADV_DONTNEED);
}

}  // namespace paramd
