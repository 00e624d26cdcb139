// Translation only: every call goes to the method of Node with its name.
//
// The server is synchronous, so each stream has a thread of its own, which may wait for a cut or a
// lock without holding up anyone else.

#include "server/rpc/grpc_server.h"

#include <chrono>
#include <deque>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/arena.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/passive_listener.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/method_handler.h"
#include "proto/cords.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "proto/transport.h"
#include "server/rpc/listener.h"
#include "server/rpc/parse.h"
#include "server/rpc/pipes.h"

namespace paramd {
namespace {

Call CallOf(const grpc::ServerContext& context) {
  const std::chrono::system_clock::time_point deadline = context.deadline();
  return {context.peer(), deadline == decltype(deadline)::max() ? absl::InfiniteFuture()
                                                                : absl::FromChrono(deadline)};
}

// Registers methods as generated code does, but parses their requests itself.
class Service final : public grpc::Service {
 public:
  Service(std::string name, Node& node) : name_(std::move(name)), node_(node) {}

  template <typename Request, typename Response>
  void AddUnary(std::string_view name,
                absl::Status (Node::*method)(const Call&, const Request&, Response&)) {
    AddUnary(name, node_, method);
  }

  template <typename Handler, typename Request, typename Response>
  void AddUnary(std::string_view name, Handler& handler,
                absl::Status (Handler::*method)(const Call&, const Request&, Response&)) {
    const auto handle = [&handler, method](Service* /*self*/, grpc::ServerContext* context,
                                           const grpc::ByteBuffer* bytes, Response* response) {
      grpc::ByteBuffer shared = *bytes;
      Request request;
      const absl::Status parsed = ParseRequest(shared, request);
      return ToGrpc(parsed.ok() ? (handler.*method)(CallOf(*context), request, *response) : parsed);
    };
    Add(name, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, grpc::ByteBuffer, Response>(handle, this));
  }

  void AddExchange() {
    Add("Exchange", grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, v1::Values>(
            &Service::Exchange, this));
  }

 private:
  void Add(std::string_view name, grpc::internal::RpcMethod::RpcType type,
           grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back(absl::StrCat(kMethodPrefix, name_, "/", name));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, handler));
  }

  grpc::Status Exchange(grpc::ServerContext* context,
                        grpc::ServerReaderWriter<v1::Values, grpc::ByteBuffer>* stream) {
    const Call call = CallOf(*context);
    const Buffer block(size_t{128} << 10);
    for (grpc::ByteBuffer bytes; stream->Read(&bytes);) {
      v1::Values values;
      {
        google::protobuf::Arena arena(reinterpret_cast<char*>(block.data()), block.size());
        auto& request = *google::protobuf::Arena::Create<v1::ExchangeRequest>(&arena);
        absl::Status status = ParseRequest(bytes, request);
        if (status.ok()) status = node_.Exchange(call, request, values);
        if (!status.ok()) return ToGrpc(status);
      }
      if (!stream->Write(values)) break;
    }
    return grpc::Status::OK;
  }

  const std::string name_;
  Node& node_;
  std::deque<std::string> paths_;
};

class Server final : public GrpcServer {
 public:
  Server(std::unique_ptr<Listener> listener, Node& node)
      : listener_(std::move(listener)),
        pipes_(node, listener_->local_socket(), /*plain=*/true),
        paramd_("Paramd", node),
        admin_("Admin", node),
        peering_("Peering", node) {
    AddMethods();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.experimental().AddPassiveListener(grpc::InsecureServerCredentials(), acceptor_);
    builder.RegisterService(&paramd_).RegisterService(&admin_).RegisterService(&peering_);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    for (const auto& [name, value] : kFlowControl) builder.AddChannelArgument(name, value);
    // Callers ping every 10 s during a long call, which the default of 5 minutes counts as abuse.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
    server_ = builder.BuildAndStart();
    SetHealthy(false);
    std::thread([this] { Accept(); }).detach();
  }

  void SetHealthy(bool healthy) override {
    for (const char* service : {"", "paramd.v1.Paramd"}) {
      server_->GetHealthCheckService()->SetServingStatus(service, healthy);
    }
  }

 private:
  void Accept() {
    listener_->Run(
        {.grpc =
             [this](Descriptor socket) {
               acceptor_->AcceptConnectedFd(socket.Release()).IgnoreError();
             },
         .pipe = [this](const Descriptor& socket, bool local) { pipes_.Serve(socket, local); },
         .refused = [] {}});
  }

  void AddMethods() {
    paramd_.AddUnary("GetCluster", &Node::GetCluster);
    paramd_.AddUnary("Create", &Node::Create);
    paramd_.AddUnary("Remove", &Node::Remove);
    paramd_.AddUnary("Describe", &Node::Describe);
    paramd_.AddUnary("Push", &Node::Push);
    paramd_.AddUnary("Pull", &Node::Pull);
    paramd_.AddExchange();
    paramd_.AddUnary("OpenPipe", pipes_, &Pipes::Open);
    paramd_.AddUnary("Heartbeat", &Node::Heartbeat);
    admin_.AddUnary("GetStatus", &Node::GetStatus);
    admin_.AddUnary("Set", &Node::Set);
    admin_.AddUnary("Digest", &Node::Digest);
    admin_.AddUnary("SaveSnapshot", &Node::SaveSnapshot);
    admin_.AddUnary("ListSnapshots", &Node::ListSnapshots);
    admin_.AddUnary("VerifySnapshot", &Node::VerifySnapshot);
    admin_.AddUnary("RemoveSnapshot", &Node::RemoveSnapshot);
    admin_.AddUnary("Restore", &Node::Restore);
    admin_.AddUnary("ReadPart", &Node::ReadPart);
    admin_.AddUnary("WritePart", &Node::WritePart);
    peering_.AddUnary("Call", &Node::HandlePeer);
  }

  const std::unique_ptr<Listener> listener_;
  Pipes pipes_;
  std::unique_ptr<grpc::experimental::PassiveListener> acceptor_;
  Service paramd_;
  Service admin_;
  Service peering_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<GrpcServer*> GrpcServer::Listen(const std::string& address, Node& node) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, 4096));
  return new Server(std::move(listener), node);
}

}  // namespace paramd
