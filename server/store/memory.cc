#include "server/store/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "server/store/trainer_memory.h"

namespace paramd {
namespace {

constexpr size_t kMaxChunk = size_t{64} << 20;

uint64_t WithOverdraft(uint64_t limit) {
  return limit + std::min(limit / MemoryBudget::kOverdraftDivisor, UINT64_MAX - limit);
}

// Adds `bytes` to `count`, unless that would pass `most`.
bool TryAdd(std::atomic<uint64_t>& count, uint64_t bytes, uint64_t most) {
  uint64_t before = count;
  do {
    if (absl::uint128(before) + bytes > most) return false;
  } while (!count.compare_exchange_weak(before, before + bytes));
  return true;
}

}  // namespace

MemoryBudget::MemoryBudget(uint64_t limit, Quotas quotas, uint64_t load_limit)
    : limit_(limit),
      load_limit_(std::max(load_limit, WithOverdraft(limit))),
      quotas_(std::move(quotas)) {}

MemoryBudget::~MemoryBudget() = default;

MemoryBudget& MemoryBudget::Of(const std::string& job) {
  const MutexLock lock(mu_);
  std::unique_ptr<MemoryBudget>& own = of_jobs_[job];
  if (own != nullptr) return *own;
  const auto quota = quotas_.find(quotas_.contains(job) ? job : "*");
  own = quota == quotas_.end() ? std::make_unique<MemoryBudget>(limit_, Quotas(), load_limit_)
                               : std::make_unique<MemoryBudget>(quota->second);
  own->whole_ = this;
  own->job_ = job;
  own->trainers_ = std::make_unique<TrainerMemory>(*own);
  return *own;
}

bool MemoryBudget::HasRoomFor(absl::uint128 bytes) const {
  return bytes + used() <= limit_ && (whole_ == nullptr || whole_->HasRoomFor(bytes));
}

uint64_t MemoryBudget::free_bytes() const {
  const uint64_t own = limit_ - std::min(limit_, used());
  return whole_ == nullptr ? own : std::min(own, whole_->free_bytes());
}

bool MemoryBudget::TryTake(uint64_t bytes, Reach reach) {
  const uint64_t most = reach == Reach::kLimit ? limit_ : WithOverdraft(limit_);
  if (!TryAdd(used_, bytes, reach == Reach::kAny ? UINT64_MAX : most)) return false;
  if (whole_ == nullptr || whole_->TryTake(bytes, reach)) return true;
  used_ -= bytes;
  return false;
}

bool MemoryBudget::TryTakeData(uint64_t bytes, bool loading) {
  if (!TryAdd(loading ? data_bytes_ : used_, bytes, loading ? load_limit_ : limit_)) return false;
  (loading ? used_ : data_bytes_) += bytes;
  if (whole_ == nullptr || whole_->TryTakeData(bytes, loading)) return true;
  used_ -= bytes;
  data_bytes_ -= bytes;
  return false;
}

void MemoryBudget::ReturnData(uint64_t bytes) {
  used_ -= bytes;
  data_bytes_ -= bytes;
  if (whole_ != nullptr) whole_->ReturnData(bytes);
}

void MemoryBudget::Return(uint64_t bytes) {
  used_ -= bytes;
  if (whole_ != nullptr) whole_->Return(bytes);
}

absl::Status MemoryBudget::Refusal(std::string_view what, uint64_t bytes) const {
  if (whole_ != nullptr && !whole_->HasRoomFor(bytes)) return whole_->Refusal(what, bytes);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %s on a shard where %s %s of %s; raise %s or use more shards", what,
      HumanBytes(bytes), whole_ == nullptr ? "jobs take" : "job " + Quoted(job_) + " takes",
      HumanBytes(used()), HumanBytes(limit_), whole_ == nullptr ? "--max-memory" : "its --quota"));
}

MemoryBudget::Recycling::~Recycling() {
  const MutexLock lock(budget_.mu_);
  budget_.recycling_ = false;
  budget_.spare_.clear();
}

MemoryBlock MemoryBudget::NewChunk(size_t bytes) {
  if (whole_ != nullptr) return whole_->NewChunk(bytes);
  const MutexLock lock(mu_);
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
  const MutexLock lock(mu_);
  if (recycling_) spare_.emplace(bytes, std::move(chunk));
}

Arena::~Arena() {
  for (MemoryBlock& chunk : chunks_) budget_.DeleteChunk(std::move(chunk));
  budget_.ReturnData(charged_);
}

bool Arena::TryCharge(size_t bytes) {
  if (!budget_.TryTakeData(bytes, may_overdraw_)) return false;
  charged_ += bytes;
  return true;
}

std::byte* Arena::Allocate(size_t bytes) {
  bytes = RoundUp(bytes, kCacheLine);
  if (!TryCharge(bytes)) return nullptr;
  const MutexLock lock(mu_);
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
      budget_.ReturnData(bytes);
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
  budget_.ReturnData(bytes);
  const MutexLock lock(mu_);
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
