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

Link::Link(std::string address, Credentials credentials)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      state_(std::make_unique<State>()) {}

Link::~Link() = default;

absl::Status Link::Call(std::string_view method, const google::protobuf::MessageLite& request,
                        absl::Time deadline, google::protobuf::MessageLite& response,
                        const std::function<bool()>& interrupted) {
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
                     Connection::Open(address, credentials_, deadline, unwanted));
    connection = std::make_shared<Connection>(std::move(opened));
  }
  {
    const absl::MutexLock lock(state.mu);
    if (state.closed) return absl::UnavailableError("the caller is stopping");
    state.connection = connection;
    state.calls.insert(&context);
  }
  grpc::CompletionQueue queue;
  grpc::TemplatedGenericStub<google::protobuf::MessageLite, google::protobuf::MessageLite> stub(
      connection->channel());
  const std::string path = absl::StrCat(method.starts_with('/') ? "" : kMethodPrefix, method);
  const auto call = stub.PrepareUnaryCall(&context, path, request, &queue);
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  bool given_up = false;
  void* tag = nullptr;
  for (bool ok = false; queue.AsyncNext(&tag, &ok, ToGrpc(Now() + kInterruptPeriod)) ==
                        grpc::CompletionQueue::TIMEOUT;) {
    if (given_up || !interrupted || !interrupted()) continue;
    given_up = true;
    context.TryCancel();
  }
  if (given_up) status = {grpc::DEADLINE_EXCEEDED, "interrupted"};
  const absl::MutexLock lock(state.mu);
  state.calls.erase(&context);
  absl::Status outcome = FromGrpc(status);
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
