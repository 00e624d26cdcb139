// The ways in which messages reach one shard.

#ifndef PARAMD_CLIENT_INTERNAL_PIPES_PIPE_H_
#define PARAMD_CLIENT_INTERNAL_PIPES_PIPE_H_

#include <poll.h>

#include <memory>

#include "absl/status/statusor.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"
#include "proto/base/cords.h"
#include "proto/base/descriptor.h"

namespace paramd::internal {

class Sharing;

// Messages sent and not yet answered: enough to keep both ends busy, few enough to stay in cache.
inline constexpr size_t kWindow = 4;

inline absl::Status Misfit() {
  return absl::FailedPreconditionError("the shard's reply does not fit the request");
}

// One shard's share of an exchange, while a pipe carries it.
class Flow {
 public:
  Flow(Exchange& exchange, Exchange::Shard& work)
      : exchange_(&exchange), work_(&work), sent_(work.answered) {}

  bool done() const { return work_->done(); }

  // The next message to send, which from now on counts as sent. Null if there is none for now.
  Message* TakeNext() {
    return sent_ < std::min(work_->sendable(), work_->answered + kWindow)
               ? &work_->messages[sent_++]
               : nullptr;
  }

  // The message that the next reply is to. Null if all that were sent are answered.
  const Message* Awaited() const {
    return work_->answered < sent_ ? &work_->messages[work_->answered] : nullptr;
  }

  // Once the reply's values are in that message's outputs.
  void Accept(const v1::Values& reply) {
    exchange_->Accept(*work_, reply);
    if (!work_->waiting.empty()) sent_ = work_->answered;
  }

  // The same for a reply that carries its values, which it copies to the outputs.
  absl::Status AcceptWithValues(const v1::Values& reply) {
    const Message* message = Awaited();
    if (message == nullptr) return Misfit();
    if (Exchange::HasValues(reply)) {
      if (reply.values().size() != message->OutputBytes()) return Misfit();
      CordReader reader(reply.values());
      for (const MutableBytes output : message->outputs) reader.CopyTo(output);
    }
    Accept(reply);
    return absl::OkStatus();
  }
  // The pipe has ended. Whatever is not answered is to be sent again.
  void Break(bool refused) {
    exchange_->may_have_begun |= !refused && sent_ > work_->answered;
    sent_ = work_->answered;
  }

 private:
  Exchange* exchange_;
  Exchange::Shard* work_;
  size_t sent_;
};

// Once it is destroyed, nothing uses the caller's memory. Not thread-safe.
class Pipe {
 public:
  virtual ~Pipe() = default;

  // Does what it can without waiting, and returns whether that was anything. An error ends the
  // pipe.
  virtual absl::StatusOr<bool> Advance(Flow& flow) = 0;

  virtual bool is_local() const { return false; }

  // The flow is done. Returns once nothing uses its memory.
  virtual void AwaitRelease() {}
};

// A pipe of the real dialer.
class PolledPipe : public Pipe {
 public:
  // What to wait for, after an Advance that did nothing.
  virtual pollfd Awaits() const = 0;
};

absl::StatusOr<std::unique_ptr<Pipe>> OpenGrpcPipe(Session& session, const MapPtr& map,
                                                   uint32_t shard, absl::Time deadline);

// Greets the shard on a connected socket, with the ticket that `offer` has.
absl::StatusOr<std::unique_ptr<Pipe>> OpenSocketPipe(Descriptor socket,
                                                     std::optional<Sharing> sharing,
                                                     const v1::OpenPipeResponse& offer,
                                                     absl::Time deadline);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_PIPES_PIPE_H_
