// Operands are lent to gRPC, not copied. At a deadline, breaking the connection gets them back.

#include "client/internal/streams.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "proto/connection.h"
#include "proto/cords.h"
#include "proto/status_macros.h"
#include "proto/transport.h"

namespace paramd::internal {
namespace {

// Messages sent and not yet answered: enough to keep both ends busy, few enough to stay in cache.
constexpr size_t kWindow = 4;
// Less than this is quicker to copy than to lend.
constexpr size_t kLendBytes = size_t{2} << 10;

class Stream;

// An operation of which at most one is under way on a stream. Its address is its tag.
struct Operation {
  Stream* stream;
  bool pending = false;
};

// The stream to one shard, and its state within the present Run.
class Stream {
 public:
  Stream(const Address& address, grpc::CompletionQueue& queue) : address_(address), queue_(queue) {}

  void Begin(Exchange& exchange, Exchange::Shard& work) {
    exchange_ = &exchange;
    work_ = &work;
    sent_ = work.answered;
    refusal_ = last_failure_ = absl::OkStatus();
    backoff_ = {};
    next_try_ = absl::InfinitePast();
  }

  bool busy() const { return read_.pending || write_.pending || finish_.pending; }
  bool active() const { return busy() || (!work_->done() && refusal_.ok()); }
  bool lends() const { return lent_ > 0; }
  const absl::Status& refusal() const { return refusal_; }
  const absl::Status& last_failure() const { return last_failure_; }

  // Starts whatever can start. Returns when it next needs to be called without an event.
  absl::Time Advance(absl::Time deadline) {
    if (!active()) return absl::InfiniteFuture();
    if (call_ == nullptr) {
      if (absl::Now() < next_try_) return next_try_;
      if (absl::Status opened = Open(deadline); !opened.ok()) {
        Fail(std::move(opened));
        return next_try_;
      }
    }
    if (!read_ended_ && !read_.pending && !work_->done()) call_->Read(&reply_, Start(read_));
    if (write_.pending || finish_.pending) return absl::InfiniteFuture();
    if (read_ended_) {
      call_->Finish(&status_, Start(finish_));
    } else if (!write_ended_ && sent_ < std::min(work_->sendable(), work_->answered + kWindow)) {
      Send(work_->messages[sent_++]);
    }
    return absl::InfiniteFuture();
  }

  void Complete(Operation& operation, bool ok) {
    operation.pending = false;
    if (&operation == &write_) {
      write_ended_ |= !ok;
    } else if (&operation == &finish_) {
      Fail(status_.ok() ? absl::UnavailableError("the stream ended") : FromGrpc(status_));
    } else if (!ok || !refusal_.ok()) {
      read_ended_ = true;
    } else {
      Receive();
    }
  }

  // Makes every operation end soon. Call Close once none is left.
  void Break() {
    if (call_ == nullptr) return;
    connection_->Break();
    context_->TryCancel();
  }

  void Close() {
    Break();
    call_.reset();
    context_.reset();
    connection_.reset();
  }

 private:
  static void* Start(Operation& operation) {
    operation.pending = true;
    return &operation;
  }

  absl::Status Open(absl::Time deadline) {
    ASSIGN_OR_RETURN(connection_, Connection::Open(address_, deadline));
    grpc::TemplatedGenericStub<v1::ExchangeRequest, v1::Values> stub(connection_->channel());
    context_ = std::make_unique<grpc::ClientContext>();
    call_ =
        stub.PrepareCall(context_.get(), absl::StrCat(kMethodPrefix, "Paramd/Exchange"), &queue_);
    call_->StartCall(Start(write_));
    read_ended_ = write_ended_ = false;
    return absl::OkStatus();
  }

  void Fail(absl::Status status) {
    Close();
    if (absl::IsUnavailable(status)) {
      last_failure_ = std::move(status);
    } else {
      refusal_.Update(status);
    }
    sent_ = work_->answered;
    next_try_ = absl::Now() + backoff_.Next();
  }

  void Send(const Message& message) {
    absl::Cord values;
    for (const Bytes operand : message.operands) {
      if (operand.size() < kLendBytes) {
        values.Append(AsText(operand));
        continue;
      }
      ++lent_;
      values.Append(absl::MakeCordFromExternal(AsText(operand), [this] { --lent_; }));
    }
    if (!values.empty()) message.request->mutable_push()->set_values(values);
    call_->Write(*message.request, Start(write_));  // Serialises at once, and shares the Cord.
    if (!values.empty()) message.request->mutable_push()->clear_values();
  }

  void Receive() {
    const Message& message = work_->messages[work_->answered];
    const bool has_values = Exchange::HasValues(reply_);
    if (work_->answered == sent_ ||
        (has_values && reply_.values().size() != message.OutputBytes())) {
      refusal_ = absl::FailedPreconditionError("the shard's reply does not fit the request");
      read_ended_ = true;
      Break();
      return;
    }
    CordReader reader(reply_.values());
    for (const MutableBytes output : message.outputs) {
      if (has_values) reader.CopyTo(output);
    }
    exchange_->Accept(*work_, reply_);
    if (!work_->waiting.empty()) sent_ = work_->answered;
    reply_.Clear();
    backoff_ = {};
    last_failure_ =
        work_->waiting.empty() ? absl::OkStatus() : absl::UnavailableError(work_->waiting);
  }

  const Address& address_;
  grpc::CompletionQueue& queue_;
  std::optional<Connection> connection_;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::ExchangeRequest, v1::Values>> call_;
  Operation read_{this};
  Operation write_{this};
  Operation finish_{this};
  bool read_ended_ = false;
  bool write_ended_ = false;
  v1::Values reply_;
  grpc::Status status_;
  std::atomic<int> lent_ = 0;

  Exchange* exchange_ = nullptr;
  Exchange::Shard* work_ = nullptr;
  size_t sent_ = 0;
  absl::Status refusal_;
  absl::Status last_failure_;
  Backoff backoff_;
  absl::Time next_try_;
};

class GrpcStreams final : public Streams {
 public:
  explicit GrpcStreams(const Session& session) : session_(session) {
    for (uint32_t shard = 0; shard < session.shards(); ++shard)
      streams_.emplace_back(session.address(shard), queue_);
  }

  ~GrpcStreams() override {
    for (Stream& stream : streams_) stream.Close();
    queue_.Shutdown();
  }

  absl::Status Run(Exchange& exchange, absl::Time deadline) override {
    for (size_t shard = 0; shard < streams_.size(); ++shard)
      streams_[shard].Begin(exchange, exchange.shards[shard]);
    absl::Time next_check = absl::Now() + kInterruptPeriod;
    while (std::ranges::any_of(streams_, &Stream::active) && absl::Now() < deadline) {
      if (absl::Now() >= next_check) {
        if (session_.Interrupted()) break;
        next_check = absl::Now() + kInterruptPeriod;
      }
      absl::Time wake = std::min(deadline, next_check);
      for (Stream& stream : streams_) wake = std::min(wake, stream.Advance(deadline));
      Poll(wake);
    }
    absl::Status refusal;
    absl::Status late;
    for (uint32_t shard = 0; shard < streams_.size(); ++shard) {
      Stream& stream = streams_[shard];
      refusal.Update(stream.refusal());
      if (stream.active()) {
        const absl::Status why = stream.last_failure();
        Abandon(stream);
        if (!exchange.shards[shard].done()) late.Update(TimedOut(session_.Label(shard), why));
      }
      // gRPC can let go a moment after the operation ends, on one of its own threads.
      while (stream.lends()) Poll(absl::Now() + absl::Microseconds(50));
    }
    return refusal.ok() ? late : refusal;
  }

 private:
  void Poll(absl::Time until) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(until)) != grpc::CompletionQueue::GOT_EVENT)
      return;
    Operation& operation = *static_cast<Operation*>(tag);
    operation.stream->Complete(operation, ok);
  }

  void Abandon(Stream& stream) {
    stream.Break();
    while (stream.busy()) Poll(absl::InfiniteFuture());
    stream.Close();
  }

  const Session& session_;
  grpc::CompletionQueue queue_;
  std::deque<Stream> streams_;
};

}  // namespace

std::unique_ptr<Streams> Streams::Create(const Session& session) {
  return std::make_unique<GrpcStreams>(session);
}

}  // namespace paramd::internal
