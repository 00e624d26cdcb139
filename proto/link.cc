#include "proto/link.h"

#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/client_context.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "proto/clock.h"
#include "proto/connection.h"
#include "proto/status_macros.h"
#include "proto/transport.h"

namespace paramd {

struct Link::State {
  absl::Mutex mu;
  std::shared_ptr<const Connection> connection ABSL_GUARDED_BY(mu);
  absl::flat_hash_set<grpc::ClientContext*> calls ABSL_GUARDED_BY(mu);
  bool closed ABSL_GUARDED_BY(mu) = false;
};

// One call under way.
class Link::Rpc {
 public:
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

Link::Link(std::string address, Credentials credentials, size_t rotation)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      rotation_(rotation),
      state_(std::make_unique<State>()) {}

Link::~Link() = default;

absl::Status Link::Call(std::string_view method, const google::protobuf::MessageLite& request,
                        absl::Time deadline, google::protobuf::MessageLite& response,
                        const std::function<bool()>& interrupted) {
  return Run(method, deadline, interrupted, [&](Rpc& rpc) {
    const auto call = rpc.stub.PrepareUnaryCall(&rpc.context, rpc.path, request, &rpc.queue);
    call->StartCall();
    call->Finish(&response, &rpc.status, &rpc);
    rpc.Await();
  });
}

absl::Status Link::Follow(std::string_view method, const google::protobuf::MessageLite& request,
                          google::protobuf::MessageLite& response,
                          absl::FunctionRef<bool()> on_response,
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

absl::Status Link::Run(std::string_view method, absl::Time deadline,
                       const std::function<bool()>& interrupted,
                       absl::FunctionRef<void(Rpc&)> talk) {
  State& state = *state_;
  grpc::ClientContext context;
  RETURN_IF_ERROR(Connection::Sign(credentials_, context));
  context.set_deadline(ToGrpc(deadline));
  std::shared_ptr<const Connection> connection;
  {
    const absl::MutexLock lock(state.mu);
    connection = state.connection;
  }
  const bool fresh = connection == nullptr || connection->IsBroken();
  if (fresh) {
    ASSIGN_OR_RETURN(const Address address, Address::Parse(address_));
    const auto unwanted = [&] {
      if (interrupted && interrupted()) return true;
      const absl::MutexLock lock(state.mu);
      return state.closed;
    };
    ASSIGN_OR_RETURN(Connection opened,
                     Connection::Open(address, credentials_, deadline, unwanted, rotation_));
    connection = std::make_shared<Connection>(std::move(opened));
  }
  {
    const absl::MutexLock lock(state.mu);
    if (state.closed) return absl::UnavailableError("the caller is stopping");
    state.connection = connection;
    state.calls.insert(&context);
  }
  Rpc rpc{Rpc::Stub(connection->channel()),
          absl::StrCat(method.starts_with('/') ? "" : kMethodPrefix, method), context, interrupted};
  talk(rpc);
  const absl::MutexLock lock(state.mu);
  state.calls.erase(&context);
  absl::Status outcome =
      rpc.given_up ? absl::DeadlineExceededError("interrupted") : FromGrpc(rpc.status);
  // gRPC may have given the connection up, for want of an answer to its pings.
  if (absl::IsUnavailable(outcome) && state.connection == connection) state.connection = nullptr;
  // A server with TLS drops a caller without, and does not say why.
  if (absl::IsUnavailable(outcome) && fresh && !credentials_.has_tls() && connection->IsBroken()) {
    return absl::UnavailableError(absl::StrCat(
        outcome.message(), ". If it has TLS, name your credentials, as in PARAMD_CREDENTIALS"));
  }
  return outcome;
}

void Link::Close() {
  State& state = *state_;
  const absl::MutexLock lock(state.mu);
  state.closed = true;
  for (grpc::ClientContext* context : state.calls) context->TryCancel();
}

}  // namespace paramd
