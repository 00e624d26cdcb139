#include "client/internal/compressor.h"

#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "optimizer/encoding.h"
#include "proto/parallel.h"

namespace paramd::internal {

v1::Encoding EncodingOf(v1::Encoding wanted, const Spec& spec) {
  if (wanted == v1::PLAIN || spec.layout.type != v1::FLOAT32 || !spec.optimizer.trainable())
    return v1::PLAIN;
  // A table has too many rows for the client to keep what rounding has left out of each.
  return wanted == v1::INT8 && spec.layout.is_table() ? v1::BFLOAT16 : wanted;
}

absl::Status Compressor::Process(absl::Span<Operand> operands, const Handles& handles,
                                 Scratch& scratch) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  struct Task {
    const Spec* spec;
    v1::Encoding encoding;
    Bytes plain;
    std::byte* out;
    std::byte* residual;
  };
  const absl::MutexLockMaybe lock(wanted_ == v1::INT8 ? &mu_ : nullptr);
  std::vector<Task> tasks;
  tasks.reserve(operands.size());
  size_t bytes = 0;
  for (Operand& operand : operands) {
    const Handle& handle = *handles[operand.input];
    const Layout& layout = handle.spec.layout;
    const v1::Encoding encoding = operand.encoding = EncodingOf(wanted_, handle.spec);
    const Bytes plain = operand.values;
    const size_t unit = layout.is_table() ? kBlockBytes : layout.BlockOffset(1);
    std::byte* out = nullptr;
    std::byte* residual = nullptr;
    if (encoding != v1::PLAIN) {
      const MutableBytes encoded =
          scratch.Allocate((plain.size() / unit * EncodedBytes(encoding, unit)) +
                           EncodedBytes(encoding, plain.size() % unit));
      out = encoded.data();
      operand.values = encoded;
    }
    if (encoding == v1::INT8) {
      Residual& kept = residuals_[handle.spec.name()];
      if (kept.generation != handle.generation)
        kept = {handle.generation, std::vector<std::byte>(plain.size())};
      residual = kept.values.data();
    }
    for (size_t offset = 0; offset < plain.size(); offset += unit) {
      tasks.push_back({&handle.spec, encoding, plain.subspan(offset, unit),
                       out == nullptr ? out : out + (offset / unit * EncodedBytes(encoding, unit)),
                       residual == nullptr ? residual : residual + offset});
    }
    bytes += plain.size();
  }

  std::atomic<const Task*> failed = nullptr;
  ParallelFor(tasks.size(), bytes, [&](size_t i) {
    const Task& task = tasks[i];
    if (!(task.encoding == v1::PLAIN ? IsSafeGradient(task.spec->layout.type, task.plain)
                                     : Encode(task.encoding, task.plain, task.out, task.residual)))
      failed = &task;
  });
  const Task* task = failed;
  if (task == nullptr) return absl::OkStatus();
  if (wanted_ == v1::INT8) residuals_.clear();  // They have a share of the batch that is refused.
  RETURN_IF_ERROR(CheckGradient(task->spec->name(), task->spec->layout.type, task->plain));
  return absl::InvalidArgumentError(
      absl::StrCat("the gradient of ", Quoted(task->spec->name()), " is too large for ",
                   absl::AsciiStrToLower(v1::Encoding_Name(task->encoding))));
}

}  // namespace paramd::internal
