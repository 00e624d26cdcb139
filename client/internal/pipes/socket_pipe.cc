// Frames on a bare socket: TCP, or a Unix socket beside shared memory.

#include <deque>
#include <optional>

#include "client/internal/pipes/pipe.h"
#include "client/internal/pipes/sharing.h"
#include "proto/base/cords.h"
#include "proto/base/environment.h"
#include "proto/net/frames.h"

namespace paramd::internal {
namespace {

class SocketPipe final : public PolledPipe {
 public:
  SocketPipe(Descriptor socket, std::optional<Sharing> sharing)
      : socket_(std::move(socket)), sharing_(std::move(sharing)) {}

  ~SocketPipe() override {
    // A forked child may hold the socket too.
    shutdown(socket_.get(), SHUT_RDWR);
    if (ended_ || !sharing_) return;
    for (const Sharing::Placement& placement : in_flight_) sharing_->Withdraw(placement);
  }

  absl::Status Greet(const v1::OpenPipeResponse& offer, absl::Time deadline) {
    Hello hello;
    offer.ticket().copy(hello.secret.data(), hello.secret.size());
    sending_.Add(BytesOfObject(hello));
    RETURN_IF_ERROR(SendAll(socket_.get(), sending_, deadline));
    receiving_.Add(BytesOfObject(hello));
    RETURN_IF_ERROR(ReceiveAll(socket_.get(), inbox_, receiving_, deadline));
    Hello expected;
    offer.proof().copy(expected.secret.data(), expected.secret.size());
    return hello == expected
               ? absl::OkStatus()
               : absl::FailedPreconditionError("something else than the shard has answered");
  }

  absl::StatusOr<bool> Advance(Flow& flow) override {
    if (in_flight_.empty() && sharing_ && sharing_->IsOutdated())
      return absl::UnavailableError("a shared buffer has been freed");
    const bool sent = Send(flow);
    absl::StatusOr<bool> received = in_flight_.empty() ? false : Receive(flow);
    // A shard that has closed the pipe, or has sent an error, has finished with it.
    ended_ = !received.ok();
    return received.ok() ? sent || *received : received;
  }

  pollfd Awaits() const override {
    return {socket_.get(),
            static_cast<int16_t>(sending_.done() || unwritable_ ? POLLIN : POLLIN | POLLOUT)};
  }

  bool is_local() const override { return sharing_.has_value(); }

 private:
  // What `receiving_` is filling.
  enum class Stage : uint8_t { kNothing, kFrame, kMessage, kValues };

  void Compose(const Message& message) {
    if (in_flight_.empty()) next_slot_ = 0;
    const Sharing::Placement& placement = in_flight_.emplace_back(
        sharing_ ? sharing_->Place(message, next_slot_++ % kWindow) : Sharing::Placement());
    Frame frame{.message_bytes = static_cast<uint32_t>(message.request->ByteSizeLong()),
                .value_bytes = static_cast<uint32_t>(message.OperandBytes()),
                .reply_bytes = static_cast<uint32_t>(message.OutputBytes()),
                .inputs = static_cast<uint16_t>(placement.inputs.size()),
                .outputs = static_cast<uint16_t>(placement.outputs.size())};
    const std::array<Bytes, 3> leads = {BytesOfObject(frame), AsBytes(placement.inputs),
                                        AsBytes(placement.outputs)};
    const MutableBytes head =
        head_.Reserve(leads[0].size() + leads[1].size() + leads[2].size() + frame.message_bytes);
    std::byte* next = head.data();
    for (const Bytes lead : leads) next = std::ranges::copy(lead, next).out;
    message.request->SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(next));
    sending_.Add(head);
    if (!placement.inputs.empty()) return;
    for (const Bytes operand : message.operands) sending_.Add(operand);
  }

  bool Send(Flow& flow) {
    if (const Message* message = sending_.done() ? flow.TakeNext() : nullptr) Compose(*message);
    if (sending_.done() || unwritable_) return false;
    std::vector<int> none;
    const absl::StatusOr<bool> sent =
        sending_.Send(socket_.get(), sharing_ ? sharing_->unsent : none);
    // The shard may have said why, so the error is left for the read to find.
    unwritable_ = !sent.ok();
    if (unwritable_) shutdown(socket_.get(), SHUT_WR);
    return sent.value_or(false);
  }

  absl::Status ExpectValues(const Message& message) {
    if (frame_.code != 0) return {static_cast<absl::StatusCode>(frame_.code), text_};
    if (!reply_.ParseFromString(text_)) return Misfit();
    const Sharing::Placement& placement = in_flight_.front();
    const bool has_values = Exchange::HasValues(reply_);
    if (frame_.value_bytes != (has_values && placement.outputs.empty() ? message.OutputBytes() : 0))
      return Misfit();
    const std::byte* staged = placement.staged_reply;
    for (const MutableBytes output : message.outputs) {
      if (frame_.value_bytes > 0) receiving_.Add(output);
      if (has_values && staged != nullptr)
        std::memcpy(output.data(), std::exchange(staged, staged + output.size()), output.size());
    }
    return absl::OkStatus();
  }

  // Takes one reply at most.
  absl::StatusOr<bool> Receive(Flow& flow) {
    bool moved = false;
    while (true) {
      while (!receiving_.done()) {
        ASSIGN_OR_RETURN(const bool got, inbox_.Receive(socket_.get(), receiving_));
        if (!got) return moved;
        moved = true;
      }
      switch (std::exchange(stage_, static_cast<Stage>((static_cast<int>(stage_) + 1) % 4))) {
        case Stage::kNothing:
          receiving_.Add(BytesOfObject(frame_));
          break;
        case Stage::kFrame:
          if (frame_.message_bytes > kMaxFrameBytes) return Misfit();
          text_.resize(frame_.message_bytes);
          receiving_.Add(AsBytes(text_));
          break;
        case Stage::kMessage:
          RETURN_IF_ERROR(ExpectValues(*flow.Awaited()));
          break;
        case Stage::kValues:
          in_flight_.pop_front();
          flow.Accept(reply_);
          return true;
      }
    }
  }

  const Descriptor socket_;
  std::optional<Sharing> sharing_;
  std::deque<Sharing::Placement> in_flight_;
  size_t next_slot_ = 0;
  bool ended_ = false;

  Buffer head_;
  Transfer sending_;
  bool unwritable_ = false;

  Inbox inbox_;
  Transfer receiving_;
  Stage stage_ = Stage::kNothing;
  Frame frame_;
  std::string text_;
  v1::Values reply_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Pipe>> OpenSocketPipe(Descriptor socket,
                                                     std::optional<Sharing> sharing,
                                                     const v1::OpenPipeResponse& offer,
                                                     absl::Time deadline) {
  auto pipe = std::make_unique<SocketPipe>(std::move(socket), std::move(sharing));
  RETURN_IF_ERROR(pipe->Greet(offer, deadline));
  return pipe;
}

}  // namespace paramd::internal
