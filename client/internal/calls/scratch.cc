#include "client/internal/calls/scratch.h"

#include <algorithm>

#include "optimizer/memory_block.h"

namespace paramd::internal {

const DistinctIds& Scratch::Distinct(Ids batch, absl::Span<const uint32_t> group_of_slot,
                                     size_t groups) {
  auto known = std::ranges::find_if(
      known_, [&](const Known& k) { return std::ranges::equal(k.batch, batch); });
  if (known == known_.end()) {
    known = std::ranges::find(known_, false, &Known::in_use);
    if (known == known_.end()) known = known_.emplace(known_.end());
    known->batch.assign(batch.begin(), batch.end());
    known->distinct.Assign(batch, group_of_slot, groups);
  }
  known->in_use = true;
  return known->distinct;
}

void Scratch::Share() {
  if (shared_) return;
  // Only the pages that are used take memory.
  shared_ = Region::Create(size_t{32} << 20).value_or(nullptr);
  if (shared_) Region::Publish(shared_);
}

MutableBytes Scratch::Allocate(size_t bytes) {
  if (shared_ && bytes <= shared_->bytes().size() - shared_in_use_) {
    return shared_->bytes().subspan(
        std::exchange(shared_in_use_, shared_in_use_ + RoundUp(bytes, kCacheLine)), bytes);
  }
  if (buffers_in_use_ == buffers_.size()) buffers_.emplace_back();
  Buffer& buffer = buffers_[buffers_in_use_++];
  // Sizes vary a little from batch to batch.
  if (buffer.size() < bytes) buffer.Reserve(bytes + (bytes / 8));
  return buffer.Reserve(bytes);
}

void Scratch::Reset() {
  constexpr size_t kKeptBytes = size_t{256} << 20;
  constexpr size_t kBytesPerId = 48;
  size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.size();
  for (Known& known : known_) {
    known.in_use = false;
    bytes += known.batch.capacity() * kBytesPerId;
  }
  buffers_in_use_ = shared_in_use_ = 0;
  if (bytes <= kKeptBytes) return;
  known_.clear();
  buffers_.clear();
}

}  // namespace paramd::internal
