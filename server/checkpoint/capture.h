#ifndef PARAMD_SERVER_CHECKPOINT_CAPTURE_H_
#define PARAMD_SERVER_CHECKPOINT_CAPTURE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "proto/state.pb.h"
#include "proto/storage/records.h"
#include "server/job/job.h"
#include "server/store/pages.h"
#include "server/store/tensor.h"

namespace paramd {

// The state of some jobs at one moment, handed out as page records while training goes on.
//
// Pages reach the consumer through one bounded queue. A writer puts a page there before it first
// changes it, and waits if the queue is full. A walker adds the other pages, but only while the
// queue is nearly empty, so writers' pages go first.
class Capture final : private PageSink {
 public:
  // Nothing may be changing the jobs. The queue takes `queue_bytes`, plus a page for each writer.
  // Around a resize the tensors can have more than the shard's slots, and `only` these are wanted.
  Capture(absl::Span<const JobPtr> jobs, bool with_drafts, size_t queue_bytes,
          std::optional<SlotSet> only = std::nullopt);
  ~Capture() override;

  // The jobs and tensors. The caller may fill in the rest.
  v1::StreamHeader& header() { return header_; }
  const Tensor& tensor(uint32_t index) const { return *tensors_[index]; }
  // The bytes of the pages that Run will hand out, at most.
  uint64_t bytes() const { return bytes_; }

  // Gives every page to `consume` once, in batches made by AppendRecord. Call it at most once.
  absl::Status Run(absl::FunctionRef<absl::Status(MutableBytes batch)> consume);

  // Lets writers go on at once, and makes Run fail. Any thread may call it.
  void Abort();

 private:
  struct Batch {
    // Rows go on the end of the last record if that is of the same table, and not too long: a few
    // large records are quicker to read than many small ones.
    void Add(const RecordHeader& header, bool rows, Bytes page);

    std::vector<std::byte> bytes;
    size_t last_record = 0;
  };

  void Take(uint32_t tensor, uint32_t block, Bytes page) override;
  void Enqueue(const RecordHeader& header, bool rows, Bytes page);
  void Walk();
  absl::Status Consume(absl::FunctionRef<absl::Status(MutableBytes)> consume);

  const size_t queue_bytes_;
  const std::optional<SlotSet> only_;
  v1::StreamHeader header_;
  uint64_t bytes_ = 0;
  std::vector<std::shared_ptr<Tensor>> tensors_;
  // The buffered gradients of each tensor.
  std::vector<std::vector<BufferedGradient::Ptr>> gradients_;

  Mutex mu_;
  // Batches that still have room, those that are ready, and empty ones to use again.
  std::vector<Batch> open_ ABSL_GUARDED_BY(mu_);
  std::deque<Batch> ready_ ABSL_GUARDED_BY(mu_);
  std::vector<Batch> spare_ ABSL_GUARDED_BY(mu_);
  size_t ready_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool walked_ ABSL_GUARDED_BY(mu_) = false;
  bool aborted_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_CAPTURE_H_
