// Exchange itself, for TLS and for proxies that know only gRPC.
//
// Operands are lent to gRPC, not copied. At a deadline, breaking the connection gets them back.

#include <sys/eventfd.h>

#include <deque>

#include "absl/strings/str_cat.h"
#include "client/internal/pipes/pipe.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "proto/base/cords.h"
#include "proto/limits.h"
#include "proto/net/connection.h"
#include "proto/net/grpc_settings.h"

namespace paramd::internal {
namespace {

// Less than this is quicker to copy than to lend.
constexpr size_t kLendBytes = size_t{2} << 10;

class GrpcPipe final : public PolledPipe, grpc::ClientBidiReactor<v1::ExchangeRequest, v1::Values> {
 public:
  GrpcPipe(Connection connection, Descriptor wakeup, std::unique_ptr<grpc::ClientContext> context)
      : connection_(std::move(connection)),
        wakeup_(std::move(wakeup)),
        context_(std::move(context)) {
    grpc::TemplatedGenericStub<v1::ExchangeRequest, v1::Values>(connection_->channel())
        .PrepareBidiStreamingCall(context_.get(), path_, {}, this);
    AddHold();  // Writes start outside the reactions.
    StartRead(&incoming_);
    StartCall();
  }

  ~GrpcPipe() override {
    connection_->Break();
    context_->TryCancel();
    ReleaseHold();
    mu_.lock();
    mu_.Await([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return ended_; });
    mu_.unlock();
    // A message that was never written stays with the call, or with the channel.
    context_.reset();
    connection_.reset();
    AwaitRelease();
  }

  absl::StatusOr<bool> Advance(Flow& flow) override {
    eventfd_t count = 0;
    eventfd_read(wakeup_.get(), &count);
    News news;
    {
      const MutexLock lock(mu_);
      news = {std::exchange(news_.replies, {}), news_.writing, news_.closed, news_.status};
    }
    if (!news.writing) outgoing_.Clear();
    for (const v1::Values& reply : news.replies) RETURN_IF_ERROR(flow.AcceptWithValues(reply));
    if (news.status && !flow.done()) return *news.status;
    if (news.closed) ReleaseHold();
    const Message* message = news.writing || news.closed ? nullptr : flow.TakeNext();
    if (message != nullptr) Send(*message);
    return !news.replies.empty();
  }

  pollfd Awaits() const override { return {wakeup_.get(), POLLIN}; }

  void AwaitRelease() override {
    // gRPC can let go a moment after the reply, on one of its own threads.
    const auto written = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !news_.writing; };
    const auto returned = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return lent_ == 0; };
    mu_.lock();
    mu_.Await(written);
    mu_.unlock();
    outgoing_.Clear();
    const MutexLock lock(mu_, returned);
  }

 private:
  struct News {
    std::deque<v1::Values> replies;
    bool writing = false;
    bool closed = false;
    std::optional<absl::Status> status;
  };

  void Send(const Message& message) {
    outgoing_ = *message.request;
    absl::Cord values;
    int lent = 0;
    for (const Bytes operand : message.operands) {
      if (operand.size() < kLendBytes) {
        values.Append(AsText(operand));
        continue;
      }
      ++lent;
      values.Append(absl::MakeCordFromExternal(AsText(operand), [this] {
        const MutexLock lock(mu_);
        --lent_;
      }));
    }
    if (!values.empty()) outgoing_.mutable_push()->set_values(values);
    {
      const MutexLock lock(mu_);
      lent_ += lent;
      news_.writing = true;
    }
    const size_t bytes = outgoing_.ByteSizeLong();
    announcing_ = bytes > kFreeMessageBytes;
    if (!announcing_) return StartWrite(&outgoing_);
    announcement_.mutable_room()->set_request_bytes(static_cast<uint32_t>(bytes));
    announcement_.mutable_room()->set_reply_bytes(static_cast<uint32_t>(message.OutputBytes()));
    StartWrite(&announcement_);
  }

  void ReleaseHold() {
    if (std::exchange(held_, false)) RemoveHold();
  }

  void Tell(absl::FunctionRef<void(News&)> change) {
    const MutexLock lock(mu_);
    change(news_);
    ended_ = news_.status.has_value();
    eventfd_write(wakeup_.get(), 1);
  }

  void OnWriteDone(bool ok) override {
    if (std::exchange(announcing_, false) && ok) return StartWrite(&outgoing_);
    // After a failure the read ends too, and nothing more may be written.
    Tell([&](News& news) {
      news.writing = false;
      news.closed |= !ok;
    });
  }

  void OnReadDone(bool ok) override {
    Tell([&](News& news) {
      if (ok) news.replies.push_back(std::move(incoming_));
      news.closed |= !ok;
    });
    if (ok) StartRead(&incoming_);
  }

  void OnDone(const grpc::Status& status) override {
    Tell([&](News& news) {
      news.status = status.ok() ? absl::UnavailableError("the stream ended") : FromGrpc(status);
    });
  }

  const std::string path_ = absl::StrCat(kMethodPrefix, "Paramd/Exchange");
  std::optional<Connection> connection_;
  const Descriptor wakeup_;
  std::unique_ptr<grpc::ClientContext> context_;
  bool held_ = true;
  v1::Values incoming_;

  Mutex mu_;
  News news_ ABSL_GUARDED_BY(mu_);
  bool ended_ ABSL_GUARDED_BY(mu_) = false;
  int lent_ ABSL_GUARDED_BY(mu_) = 0;
  v1::ExchangeRequest outgoing_;
  // While it is being written, `outgoing_` comes next.
  v1::ExchangeRequest announcement_;
  bool announcing_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Pipe>> OpenGrpcPipe(Session& session, const MapPtr& map,
                                                   uint32_t shard, absl::Time deadline) {
  ASSIGN_OR_RETURN(Connection connection,
                   Connection::Open(map->addresses[shard], session.credentials(), deadline,
                                    session.GiveUp(map, shard)));
  auto context = std::make_unique<grpc::ClientContext>();
  RETURN_IF_ERROR(Connection::Sign(session.credentials(), *context));
  Descriptor wakeup(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wakeup.valid()) return absl::UnavailableError("the process is out of file descriptors");
  return std::make_unique<GrpcPipe>(std::move(connection), std::move(wakeup), std::move(context));
}

}  // namespace paramd::internal
