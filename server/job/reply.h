// Reading weights into a reply.

#ifndef PARAMD_SERVER_JOB_REPLY_H_
#define PARAMD_SERVER_JOB_REPLY_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "proto/base/cords.h"
#include "proto/limits.h"
#include "proto/paramd.pb.h"
#include "server/job/catalog.h"
#include "server/store/tensor.h"

namespace paramd {

// Where a request's values lie, and where its reply's go.
struct Route {
  // The request's values are in memory that the caller can still write.
  bool shared = false;
  // If there are any, the reply's values go here rather than into the message. No piece may
  // straddle two.
  absl::Span<const MutableBytes> into;
  size_t most_reply_bytes = kMaxMessageBytes;
  // If set, it is asked before so many bytes are allocated, and its answer is kept for as long as
  // they are. Null means that there is no room.
  std::function<std::shared_ptr<void>(size_t bytes)> reserve;
  // If set, it frees the request's values, and the room that the transport has taken for the
  // message.
  std::function<void()> release;
};

// A piece, and the tensor that it names.
struct Target {
  absl::Status Find(const v1::Piece& named, Catalog& catalog, bool may_be_gone);
  // Checks the piece against its tensor, and sets `bytes`.
  absl::Status Measure();
  // Fills `out`.
  absl::Status Read() const;
  // Has `write` produce the weights, which then go to `out` in the reply's encoding.
  // INVALID_ARGUMENT if one is too large for that.
  absl::Status Emit(absl::FunctionRef<void(std::byte* weights)> write) const;

  const v1::Piece* piece = nullptr;
  // Null if the tensor is gone.
  std::shared_ptr<Tensor> tensor;
  uint64_t generation = 0;
  // Of its weights, before any encoding.
  size_t bytes = 0;
  // The version that its weights have at least.
  uint64_t version = 0;
  uint64_t steps = 0;
  std::byte* out = nullptr;
};

// The memory of a reply's values.
class ReplySpace {
 public:
  // Sets `out` of each measured target. The request takes `other_bytes` of memory besides.
  absl::Status Lay(absl::Span<Target* const> targets, const Route& route, size_t other_bytes = 0);
  size_t bytes() const { return bytes_; }
  // Once they are filled.
  void MoveTo(v1::Values& reply);

 private:
  std::shared_ptr<void> lease_;
  Buffer buffer_;
  size_t bytes_ = 0;
};

class PullMessage {
 public:
  // Under the job's lock.
  absl::Status Resolve(const v1::PullRequest& request, Catalog& catalog);
  absl::Status Read(const Route& route, v1::Values& reply);
  size_t reply_bytes() const { return space_.bytes(); }

 private:
  std::vector<Target> targets_;
  bool unchanged_ = true;
  ReplySpace space_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_REPLY_H_
