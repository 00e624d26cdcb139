#include "server/checkpoint/capture.h"

#include <algorithm>
#include <utility>

#include "proto/base/executor.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

constexpr size_t kBatchBytes = size_t{1} << 20;
// How far the walker runs ahead of the consumer.
constexpr size_t kLeadBytes = 4 * kBatchBytes;
constexpr size_t kSpareBatches = 8;

}  // namespace

Capture::Capture(absl::Span<const JobPtr> jobs, bool with_drafts, size_t queue_bytes,
                 std::optional<SlotSet> only)
    : queue_bytes_(queue_bytes), only_(only) {
  for (const JobPtr& job : jobs) {
    *header_.add_jobs() = job->Export();
    for (const Entry& entry : job->Entries()) {
      if (entry.draft && !with_drafts) continue;
      entry.Save(job->name(), *header_.add_tensors(), gradients_.emplace_back());
      for (const BufferedGradient::Ptr& gradient : gradients_.back())
        bytes_ += gradient->page().size();
      tensors_.push_back(entry.tensor);
    }
  }
  // The list has to be whole first. No push runs now, but the slot collector may, and a page that
  // it changes comes to Take at once.
  for (uint32_t index = 0; index < tensors_.size(); ++index) {
    for (Pages& unit : tensors_[index]->units()) bytes_ += unit.Freeze(*this, index);
  }
}

Capture::~Capture() {
  Abort();
  for (const std::shared_ptr<Tensor>& tensor : tensors_) {
    for (Pages& unit : tensor->units()) unit.Thaw();
  }
}

void Capture::Abort() {
  const MutexLock lock(mu_);
  aborted_ = true;
}

void Capture::Batch::Add(const RecordHeader& header, bool rows, Bytes page) {
  bytes.reserve(
      std::max(bytes.size() + sizeof header + page.size(), kBatchBytes + (kBatchBytes / 16)));
  if (rows && !bytes.empty()) {
    auto last = ReadUnaligned<RecordHeader>(&bytes[last_record]);
    if (last.kind == header.kind && last.tensor == header.tensor && last.block == header.block &&
        last.size < kBatchBytes / 8) {
      last.size += page.size();
      WriteUnaligned(last, &bytes[last_record]);
      bytes.insert(bytes.end(), page.begin(), page.end());
      return;
    }
  }
  last_record = bytes.size();
  AppendRecord(header, page, bytes);
}

void Capture::Take(uint32_t tensor, uint32_t block, Bytes page) {
  const Spec& spec = tensors_[tensor]->spec();
  std::vector<std::byte> rows;
  if (only_ && spec.layout.is_table()) {
    for (const size_t size = spec.StoredRowBytes(block); !page.empty(); page.remove_prefix(size)) {
      if ((*only_)[RowSlot(ReadUnaligned<uint64_t>(page.data()))])
        rows.insert(rows.end(), page.begin(), page.begin() + size);
    }
    page = rows;
  } else if (only_ && !(*only_)[BlockSlot(spec.layout.name_hash, block)]) {
    return;
  }
  if (!page.empty()) Enqueue({RecordKind::kPage, tensor, block}, spec.layout.is_table(), page);
}

void Capture::Enqueue(const RecordHeader& header, bool rows, Bytes page) {
  Batch batch;
  {
    const auto has_room = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return aborted_ || ready_bytes_ < queue_bytes_;
    };
    const MutexLock lock(mu_, has_room);
    if (aborted_) return;
    if (std::vector<Batch>& pool = open_.empty() ? spare_ : open_; !pool.empty()) {
      batch = std::move(pool.back());
      pool.pop_back();
    }
  }
  batch.Add(header, rows, page);

  const MutexLock lock(mu_);
  if (batch.bytes.size() < kBatchBytes) {
    open_.push_back(std::move(batch));
  } else {
    ready_bytes_ += batch.bytes.capacity();
    ready_.push_back(std::move(batch));
  }
}

void Capture::Walk() {
  const auto may_go_on = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return aborted_ || ready_bytes_ < kLeadBytes;
  };
  const auto await_turn = [&] {
    const MutexLock lock(mu_, may_go_on);
    return !aborted_;
  };
  // First, so that their memory is free again soon.
  for (uint32_t tensor = 0; tensor < gradients_.size(); ++tensor) {
    for (const BufferedGradient::Ptr& gradient : std::exchange(gradients_[tensor], {})) {
      if (await_turn())
        Enqueue({RecordKind::kBuffered, tensor, gradient->block()}, /*rows=*/false,
                gradient->page());
    }
  }
  // A page from each stripe in turn, so that threads which load the stream seldom want the same
  // lock.
  for (const std::shared_ptr<Tensor>& tensor : tensors_) {
    for (bool more = true; std::exchange(more, false);) {
      for (Pages& unit : tensor->units()) more |= await_turn() && unit.SaveOne();
    }
  }
  // Writers hand pages over under the unit's lock, so none is still on its way.
  const MutexLock lock(mu_);
  for (Batch& batch : open_) {
    ready_bytes_ += batch.bytes.capacity();
    ready_.push_back(std::move(batch));
  }
  open_.clear();
  walked_ = true;
}

absl::Status Capture::Consume(absl::FunctionRef<absl::Status(MutableBytes)> consume) {
  const auto has_news = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return aborted_ || walked_ || !ready_.empty();
  };
  while (true) {
    Batch batch;
    {
      const MutexLock lock(mu_, has_news);
      if (aborted_) return absl::UnavailableError("the save was interrupted");
      if (ready_.empty()) return absl::OkStatus();
      batch = std::move(ready_.front());
      ready_.pop_front();
    }
    RETURN_IF_ERROR(consume(absl::MakeSpan(batch.bytes)));
    batch.bytes.clear();
    const MutexLock lock(mu_);
    ready_bytes_ -= batch.bytes.capacity();
    if (spare_.size() < kSpareBatches) spare_.push_back(std::move(batch));
  }
}

absl::Status Capture::Run(absl::FunctionRef<absl::Status(MutableBytes batch)> consume) {
  const Task walker([this] { Walk(); });
  absl::Status status = Consume(consume);
  Abort();
  return status;
}

}  // namespace paramd
