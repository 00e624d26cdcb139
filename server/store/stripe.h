#ifndef PARAMD_SERVER_STORE_STRIPE_H_
#define PARAMD_SERVER_STORE_STRIPE_H_

#include <cstddef>
#include <cstdint>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "server/store/memory.h"
#include "server/store/pages.h"
#include "server/store/row_index.h"

namespace paramd {

// An id of a request, and where in the request it stands.
struct Key {
  uint64_t id;
  uint64_t hash;
  uint32_t position;
};

// The rows of a table that share one lock. A row is stored as its id, its weights and its optimizer
// state, and rows fill pages in the order in which they arrive.
class Stripe {
 public:
  static constexpr size_t kIdBytes = sizeof(uint64_t);

  // The size of each page for rows of this size.
  static size_t PageBytes(size_t stored_bytes) { return stored_bytes << PageShift(stored_bytes); }

  // `head_start` keeps the stripes of one table from all growing their index in the same step.
  Stripe(Pages& pages, Arena& arena, size_t stored_bytes, size_t head_start)
      : pages(pages),
        arena_(arena),
        stored_bytes_(stored_bytes),
        page_shift_(PageShift(stored_bytes)),
        head_start_(head_start) {}

  // Sets `rows[i]` to the number of the row of `keys[i]`, or to RowIndex::kNone, and starts to
  // fetch the first `bytes` of each row. The cache misses of all keys overlap.
  void Find(absl::Span<const Key> keys, size_t bytes, uint32_t* rows) const
      ABSL_SHARED_LOCKS_REQUIRED(pages.mu);

  // Finds the key's row, or adds one that holds only the id. kNone at the memory limit.
  uint32_t FindOrAdd(const Key& key, bool& added) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  uint32_t FindOne(const Key& key) const ABSL_SHARED_LOCKS_REQUIRED(pages.mu);

  // Calls `visit` for each stored row whose RowIndex::Order is from `first` to `last`.
  void VisitRange(uint32_t first, uint32_t last, absl::FunctionRef<void(Bytes row)> visit) const
      ABSL_SHARED_LOCKS_REQUIRED(pages.mu);

  // The last row takes its place and its number. Its memory is used for the next row that is added.
  void Remove(uint32_t row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  // Looks at the next `count` rows, round and round, and removes those that are `dead`. Returns how
  // many.
  size_t Sweep(size_t count, absl::FunctionRef<bool(Bytes row)> dead)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  // Releases the pages that hold no row.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  uint32_t rows() const ABSL_SHARED_LOCKS_REQUIRED(pages.mu) { return rows_; }
  // Whether FindOrAdd can add a row.
  bool HasRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu) { return Reserve(1) && HasPageForNext(); }
  Bytes Row(uint32_t row) const ABSL_SHARED_LOCKS_REQUIRED(pages.mu) {
    return {Readable(row), stored_bytes_};
  }
  size_t stored_bytes() const { return stored_bytes_; }

  // Adds stored rows, if memory allows. They can be found only after a Reserve.
  bool Append(Bytes rows) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  // Makes room in the index for so many more rows, if memory allows.
  bool Reserve(size_t more) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  const std::byte* Readable(uint32_t row) const ABSL_SHARED_LOCKS_REQUIRED(pages.mu) {
    return pages.Readable(row >> page_shift_) + OffsetInPage(row);
  }
  std::byte* Writable(uint32_t row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu) {
    return pages.Writable(row >> page_shift_) + OffsetInPage(row);
  }

  Pages& pages;

 private:
  static int PageShift(size_t stored_bytes);
  size_t OffsetInPage(uint32_t row) const {
    return (row & ((1U << page_shift_) - 1)) * stored_bytes_;
  }
  uint64_t IdOf(uint32_t row) const ABSL_SHARED_LOCKS_REQUIRED(pages.mu) {
    return ReadUnaligned<uint64_t>(Readable(row));
  }
  // Makes sure that the next row has a page.
  bool HasPageForNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(pages.mu);

  Arena& arena_;
  const size_t stored_bytes_;
  const int page_shift_;
  const size_t head_start_;
  RowIndex index_ ABSL_GUARDED_BY(pages.mu);
  uint32_t rows_ ABSL_GUARDED_BY(pages.mu) = 0;
  uint32_t swept_ ABSL_GUARDED_BY(pages.mu) = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_STRIPE_H_
