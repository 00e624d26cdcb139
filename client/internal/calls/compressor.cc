#include "client/internal/calls/compressor.h"

#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "optimizer/encoding.h"
#include "proto/base/messages.h"
#include "proto/base/parallel.h"

namespace paramd::internal {

v1::Encoding EncodingOf(v1::Encoding wanted, const Spec& spec) {
  if (wanted == v1::PLAIN || spec.layout.type != v1::FLOAT32 || !spec.optimizer.trainable())
    return v1::PLAIN;
  // A table has too many rows for the client to keep what rounding has left out of each.
  return wanted == v1::INT8 && spec.layout.is_table() ? v1::BFLOAT16 : wanted;
}

absl::Status Compressor::Process(absl::Span<Operand> operands, const Handles& handles,
                                 Scratch& scratch) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  struct Chunk {
    const Spec* spec;
    v1::Encoding encoding;
    Bytes plain;
    std::byte* out;
    std::byte* residual;
  };
  std::optional<MutexLock> lock;
  if (wanted_ == v1::INT8) lock.emplace(mu_);
  std::vector<Chunk> chunks;
  chunks.reserve(operands.size());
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
      chunks.push_back({&handle.spec, encoding, plain.subspan(offset, unit),
                        out == nullptr ? out : out + (offset / unit * EncodedBytes(encoding, unit)),
                        residual == nullptr ? residual : residual + offset});
    }
    bytes += plain.size();
  }

  std::atomic<const Chunk*> failed = nullptr;
  ParallelFor(chunks.size(), bytes, [&](size_t i) {
    const Chunk& chunk = chunks[i];
    if (!(chunk.encoding == v1::PLAIN
              ? IsSafeGradient(chunk.spec->layout.type, chunk.plain)
              : Encode(chunk.encoding, chunk.plain, chunk.out, chunk.residual)))
      failed = &chunk;
  });
  const Chunk* chunk = failed;
  if (chunk == nullptr) return absl::OkStatus();
  if (wanted_ == v1::INT8) residuals_.clear();  // They have a share of the batch that is refused.
  RETURN_IF_ERROR(CheckGradient(chunk->spec->name(), chunk->spec->layout.type, chunk->plain));
  return absl::InvalidArgumentError(
      absl::StrCat("the gradient of ", Quoted(chunk->spec->name()), " is too large for ",
                   absl::AsciiStrToLower(v1::Encoding_Name(chunk->encoding))));
}

}  // namespace paramd::internal
