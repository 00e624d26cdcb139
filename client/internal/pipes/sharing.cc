#include "client/internal/pipes/sharing.h"

#include <algorithm>
#include <cstring>

#include "proto/base/cords.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// Less is as quick through the socket.
constexpr size_t kLeastSharedBytes = size_t{6} << 10;

}  // namespace

absl::StatusOr<Sharing> Sharing::Create(size_t slots) {
  Sharing sharing;
  // Only the pages that are used take memory.
  ASSIGN_OR_RETURN(sharing.slots_, Region::Create(slots * kMaxFrameBytes));
  sharing.unsent = {sharing.slots_->file()};
  return sharing;
}

bool Sharing::IsOutdated() const {
  return std::ranges::any_of(buffers_, [](const Buffer& buffer) {
    const std::shared_ptr<Region> region = buffer.region.lock();
    return region == nullptr || region->epoch() != buffer.epoch;
  });
}

template <typename Spans>
std::vector<Extent> Sharing::Find(const Spans& spans) {
  std::vector<Extent> extents;
  for (const Bytes span : spans) {
    auto buffer = std::ranges::find_if(buffers_, [&](const Buffer& known) {
      return span.data() >= known.bytes.data() && span.end() <= known.bytes.end();
    });
    if (buffer == buffers_.end()) {
      const std::shared_ptr<Region> region =
          buffers_.size() + 1 < kMaxRegions ? Region::Holding(span) : nullptr;
      if (region == nullptr) return {};
      buffer = buffers_.insert(buffer, {region, region->bytes(), region->epoch()});
      unsent.push_back(region->file());
    }
    const Extent extent{static_cast<uint32_t>(buffer - buffers_.begin() + 1),
                        static_cast<uint32_t>(span.size()),
                        static_cast<uint64_t>(span.data() - buffer->bytes.data())};
    if (!extents.empty() && extents.back().region == extent.region &&
        extents.back().offset + extents.back().size == extent.offset) {
      extents.back().size += extent.size;
    } else {
      extents.push_back(extent);
    }
  }
  return extents.size() <= UINT16_MAX ? extents : std::vector<Extent>();
}

Sharing::Placement Sharing::Place(const Message& message, size_t slot) {
  Placement placement;
  const size_t input_bytes = message.OperandBytes();
  const size_t output_bytes = message.OutputBytes();
  if (input_bytes >= kLeastSharedBytes) placement.inputs = Find(message.operands);
  // A piece with its state has several outputs, and the shard writes a piece to one place. Encoded
  // weights all land in one place, and so must land one message at a time.
  if (output_bytes >= kLeastSharedBytes && message.outputs.size() == message.reads.size() &&
      message.expansions.empty())
    placement.outputs = Find(message.outputs);

  // The shard has copied the request's values before it writes the reply's, so one slot serves
  // both.
  const uint64_t offset = slot * kMaxFrameBytes;
  std::byte* staged = slots_->bytes().data() + offset;
  if (output_bytes >= kLeastSharedBytes && placement.outputs.empty()) {
    placement.outputs = {{0, static_cast<uint32_t>(output_bytes), offset}};
    placement.staged_reply = staged;
  }
  if (input_bytes >= kLeastSharedBytes && placement.inputs.empty()) {
    placement.inputs = {{0, static_cast<uint32_t>(input_bytes), offset}};
    for (const Bytes operand : message.operands) staged = std::ranges::copy(operand, staged).out;
  }
  return placement;
}

void Sharing::Withdraw(const Placement& placement) {
  for (const std::vector<Extent>* extents : {&placement.inputs, &placement.outputs}) {
    for (const Extent& extent : *extents) {
      if (extent.region == 0) continue;
      const Buffer& buffer = buffers_[extent.region - 1];
      const std::shared_ptr<Region> region = buffer.region.lock();
      if (region != nullptr && region->epoch() == buffer.epoch) region->Withdraw();
    }
  }
}

}  // namespace paramd::internal
