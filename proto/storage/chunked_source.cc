#include "proto/storage/chunked_source.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "proto/base/cords.h"
#include "proto/base/executor.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

class ChunkedSource final : public Source {
 public:
  ChunkedSource(std::string name, uint64_t size, ChunkFetcher fetch)
      : name_(std::move(name)), size_(size), fetch_(std::move(fetch)) {}

  std::string name() const override { return name_; }
  uint64_t size() const override { return size_; }

  absl::Status ReadAt(uint64_t offset, MutableBytes out) const override {
    const MutexLock lock(mu_);
    while (!out.empty()) {
      if (offset < start_ || offset >= start_ + chunk_.size()) RETURN_IF_ERROR(Advance(offset));
      const absl::Cord piece = chunk_.Subcord(offset - start_, out.size());
      CordReader(piece).CopyTo(out.first(piece.size()));
      out.remove_prefix(piece.size());
      offset += piece.size();
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<absl::Cord> Fetch(uint64_t offset) const {
    return fetch_(offset, std::min<uint64_t>(kMaxPartChunkBytes, size_ - offset));
  }

  // Gets the chunk at `offset`, and starts on the one after it.
  absl::Status Advance(uint64_t offset) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const bool expected = next_.valid() && offset == start_ + chunk_.size();
    const absl::StatusOr<absl::Cord> chunk = expected ? next_.Get() : Fetch(offset);
    RETURN_IF_ERROR(Within(name_, chunk.status()));
    if (chunk->empty()) return absl::DataLossError(absl::StrCat(name_, " ends early"));
    start_ = offset;
    chunk_ = *chunk;
    const uint64_t end = start_ + chunk_.size();
    next_ = {};
    if (end < size_) next_ = Future([this, end] { return Fetch(end); });
    return absl::OkStatus();
  }

  const std::string name_;
  const uint64_t size_;
  const ChunkFetcher fetch_;

  mutable Mutex mu_;
  mutable uint64_t start_ ABSL_GUARDED_BY(mu_) = 0;
  mutable absl::Cord chunk_ ABSL_GUARDED_BY(mu_);
  mutable Future<absl::StatusOr<absl::Cord>> next_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::unique_ptr<Source> OpenChunked(std::string name, uint64_t size, ChunkFetcher fetch) {
  return std::make_unique<ChunkedSource>(std::move(name), size, std::move(fetch));
}

}  // namespace paramd
