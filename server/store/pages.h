// The unit of locking: a dense block, which is one page, or a stripe of a table, which is many.
//
// Copy-on-write lives here. A frozen page goes to the sink just before its first change, or when
// the saver comes to it. The page itself never moves.

#ifndef PARAMD_SERVER_STORE_PAGES_H_
#define PARAMD_SERVER_STORE_PAGES_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "proto/base/bytes.h"
#include "proto/base/mutex.h"

namespace paramd {

class PageSink {
 public:
  virtual ~PageSink() = default;
  // Copies the page. It may wait for room, but takes no lock of any Pages.
  virtual void Take(uint32_t tensor, uint32_t block, Bytes page) = 0;
};

class Pages {
 public:
  // Every page but the last is `page_bytes` long. For a stripe, `block` is 0 or Spec::kCounts.
  Pages(size_t page_bytes, uint32_t block) : page_bytes_(page_bytes), block_(block) {}

  uint32_t block() const { return block_; }

  size_t count() const ABSL_SHARED_LOCKS_REQUIRED(mu) { return pages_.size(); }
  void Append(std::byte* page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) { pages_.push_back(page); }

  // Takes the last page away. It holds no data.
  std::byte* Pop() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    std::byte* const page = Writable(count() - 1);
    pages_.pop_back();
    return page;
  }

  // The bytes that hold data, from the start of the first page.
  size_t used() const ABSL_SHARED_LOCKS_REQUIRED(mu) { return used_; }
  void Shrink(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) { used_ -= bytes; }
  void Extend(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) { used_ += bytes; }

  const std::byte* Readable(size_t page) const ABSL_SHARED_LOCKS_REQUIRED(mu) {
    return pages_[page];
  }
  std::byte* Writable(size_t page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    if (page < frozen_.size() && frozen_[page]) Save(page);
    return pages_[page];
  }

  // Promises the present data to `sink`, under the number `tensor`. Returns its size.
  size_t Freeze(PageSink& sink, uint32_t tensor) ABSL_LOCKS_EXCLUDED(mu);
  // Hands over a frozen page, if there is one. Returns whether any may be left.
  bool SaveOne() ABSL_LOCKS_EXCLUDED(mu);
  // Takes the promise back. The sink is not used again.
  void Thaw() ABSL_LOCKS_EXCLUDED(mu);

  mutable Mutex mu;

 private:
  void Save(size_t page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);

  const size_t page_bytes_;
  const uint32_t block_;
  std::vector<std::byte*> pages_ ABSL_GUARDED_BY(mu);
  size_t used_ ABSL_GUARDED_BY(mu) = 0;

  std::vector<bool> frozen_ ABSL_GUARDED_BY(mu);
  size_t frozen_bytes_ ABSL_GUARDED_BY(mu) = 0;
  PageSink* sink_ ABSL_GUARDED_BY(mu) = nullptr;
  uint32_t tensor_ ABSL_GUARDED_BY(mu) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_PAGES_H_
