#include "proto/net/network.h"

#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/client_context.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "proto/base/environment.h"
#include "proto/base/mutex.h"
#include "proto/net/connection.h"
#include "proto/net/grpc_settings.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// One call under way.
struct Rpc {
  using Stub =
      grpc::TemplatedGenericStub<google::protobuf::MessageLite, google::protobuf::MessageLite>;

  // Waits for the one operation that is pending, and returns whether it has succeeded.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    while (queue.AsyncNext(&tag, &ok, ToGrpc(Now() + kInterruptPeriod)) ==
           grpc::CompletionQueue::TIMEOUT) {
      if (given_up || !interrupted || !interrupted()) continue;
      given_up = true;
      context.TryCancel();
    }
    return ok;
  }

  Stub stub;
  const std::string path;
  grpc::ClientContext& context;
  const std::function<bool()>& interrupted;
  grpc::CompletionQueue queue{};
  grpc::Status status;
  bool given_up = false;
};

// It manages its own connection, because gRPC's back-off would grow to two minutes.
class GrpcChannel final : public Channel {
 public:
  GrpcChannel(std::string address, Credentials credentials, size_t rotation)
      : address_(std::move(address)), credentials_(std::move(credentials)), rotation_(rotation) {}

  absl::Status Call(std::string_view method, const Message& request, absl::Time deadline,
                    Message& response, const std::function<bool()>& interrupted) override;
  absl::Status Subscribe(std::string_view method, const Message& request, Message& response,
                         absl::FunctionRef<bool()> on_response,
                         const std::function<bool()>& interrupted) override;
  void Close() override;

 private:
  // Connects if need be, and has `talk` make the call.
  absl::Status Run(std::string_view method, absl::Time deadline,
                   const std::function<bool()>& interrupted, absl::FunctionRef<void(Rpc&)> talk);

  const std::string address_;
  const Credentials credentials_;
  const size_t rotation_;
  Mutex mu_;
  std::shared_ptr<const Connection> connection_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_set<grpc::ClientContext*> calls_ ABSL_GUARDED_BY(mu_);
  bool closed_ ABSL_GUARDED_BY(mu_) = false;
};

absl::Status GrpcChannel::Call(std::string_view method, const Message& request, absl::Time deadline,
                               Message& response, const std::function<bool()>& interrupted) {
  return Run(method, deadline, interrupted, [&](Rpc& rpc) {
    const auto call = rpc.stub.PrepareUnaryCall(&rpc.context, rpc.path, request, &rpc.queue);
    call->StartCall();
    call->Finish(&response, &rpc.status, &rpc);
    rpc.Await();
  });
}

absl::Status GrpcChannel::Subscribe(std::string_view method, const Message& request,
                                    Message& response, absl::FunctionRef<bool()> on_response,
                                    const std::function<bool()>& interrupted) {
  return Run(method, absl::InfiniteFuture(), interrupted, [&](Rpc& rpc) {
    const auto stream = rpc.stub.PrepareCall(&rpc.context, rpc.path, &rpc.queue);
    stream->StartCall(&rpc);
    if (rpc.Await()) {
      stream->Write(request, &rpc);
      for (bool more = rpc.Await(); more; more = rpc.Await() && on_response())
        stream->Read(&response, &rpc);
    }
    rpc.context.TryCancel();
    stream->Finish(&rpc.status, &rpc);
    rpc.Await();
  });
}

absl::Status GrpcChannel::Run(std::string_view method, absl::Time deadline,
                              const std::function<bool()>& interrupted,
                              absl::FunctionRef<void(Rpc&)> talk) {
  grpc::ClientContext context;
  RETURN_IF_ERROR(Connection::Sign(credentials_, context));
  context.set_deadline(ToGrpc(deadline));
  std::shared_ptr<const Connection> connection;
  {
    const MutexLock lock(mu_);
    connection = connection_;
  }
  const bool fresh = connection == nullptr || connection->IsBroken();
  if (fresh) {
    ASSIGN_OR_RETURN(const Address address, Address::Parse(address_));
    const auto unwanted = [&] {
      if (interrupted && interrupted()) return true;
      const MutexLock lock(mu_);
      return closed_;
    };
    ASSIGN_OR_RETURN(Connection opened,
                     Connection::Open(address, credentials_, deadline, unwanted, rotation_));
    connection = std::make_shared<Connection>(std::move(opened));
  }
  {
    const MutexLock lock(mu_);
    if (closed_) return absl::UnavailableError("the caller is stopping");
    connection_ = connection;
    calls_.insert(&context);
  }
  Rpc rpc{Rpc::Stub(connection->channel()),
          absl::StrCat(method.starts_with('/') ? "" : kMethodPrefix, method), context, interrupted};
  talk(rpc);
  const MutexLock lock(mu_);
  calls_.erase(&context);
  absl::Status outcome =
      rpc.given_up ? absl::DeadlineExceededError("interrupted") : FromGrpc(rpc.status);
  // gRPC may have given the connection up, for want of an answer to its pings.
  if (absl::IsUnavailable(outcome) && connection_ == connection) connection_ = nullptr;
  // A server with TLS drops a caller without, and does not say why.
  if (absl::IsUnavailable(outcome) && fresh && !credentials_.has_tls() && connection->IsBroken()) {
    return absl::UnavailableError(absl::StrCat(
        outcome.message(), ". If it has TLS, name your credentials, as in PARAMD_CREDENTIALS"));
  }
  return outcome;
}

void GrpcChannel::Close() {
  const MutexLock lock(mu_);
  closed_ = true;
  for (grpc::ClientContext* context : calls_) context->TryCancel();
}

class GrpcNetwork final : public Network {
 public:
  std::unique_ptr<Channel> Dial(const std::string& address, const Credentials& credentials,
                                size_t rotation) override {
    return std::make_unique<GrpcChannel>(address, credentials, rotation);
  }
};

}  // namespace

Network& Network::Grpc() {
  static absl::NoDestructor<GrpcNetwork> network;
  return *network;
}

}  // namespace paramd
