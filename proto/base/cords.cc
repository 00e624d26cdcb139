#include "proto/base/cords.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace paramd {

void CordReader::Refill() {
  if (!chunk_.empty()) return;
  chunk_ = AsBytes(*next_);
  ++next_;
}

void CordReader::CopyTo(MutableBytes out) {
  while (!out.empty()) {
    Refill();
    const size_t size = std::min(out.size(), chunk_.size());
    std::memcpy(out.data(), chunk_.data(), size);
    out.remove_prefix(size);
    chunk_.remove_prefix(size);
  }
}

void CordReader::Split(size_t size, size_t unit, Segments& segments) {
  while (size > 0) {
    Refill();
    const size_t whole = chunk_.size() >= size ? size : chunk_.size() / unit * unit;
    if (whole > 0) {
      segments.push_back(chunk_.first(whole));
      chunk_.remove_prefix(whole);
    } else {
      std::vector<std::byte>& joint = joints_.emplace_back(std::min(unit, size));
      CopyTo(absl::MakeSpan(joint));
      segments.emplace_back(joint);
    }
    size -= segments.back().size();
  }
}

absl::Cord Buffer::ToCord() && {
  const std::string_view text = AsText({data(), size_});
  return absl::MakeCordFromExternal(text, [data = std::move(data_)] {});
}

}  // namespace paramd
