// Translation only: every call goes to the method of Node with its name.
//
// The server is synchronous, so each stream has a thread of its own, which may wait for a cut or a
// lock without holding up anyone else.

#include "server/api/rpc/grpc_server.h"

#include <chrono>
#include <deque>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/passive_listener.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/method_handler.h"
#include "proto/base/environment.h"
#include "proto/limits.h"
#include "proto/net/address.h"
#include "proto/net/grpc_settings.h"
#include "server/api/methods.h"
#include "server/api/rpc/exchange_stream.h"
#include "server/api/rpc/listener.h"
#include "server/api/rpc/parse.h"
#include "server/api/rpc/pipes.h"

namespace paramd {
namespace {

TokenDigest TokenOf(const grpc::ServerContext& context) {
  const auto header = context.client_metadata().find({kTokenHeader.data(), kTokenHeader.size()});
  if (header == context.client_metadata().end()) return {};
  const std::string_view value(header->second.data(), header->second.size());
  return DigestOf(
      absl::StartsWithIgnoreCase(value, kTokenPrefix) ? value.substr(kTokenPrefix.size()) : "");
}

Call CallOf(const grpc::ServerContext& context, Capacity& capacity) {
  const std::chrono::system_clock::time_point deadline = context.deadline();
  Call call{context.peer(), deadline == decltype(deadline)::max()
                                ? absl::InfiniteFuture()
                                : Now() + (absl::FromChrono(deadline) - WallTime())};
  call.token = TokenOf(context);
  call.route.reserve = capacity.ReserveFor(call.token);
  return call;
}

std::shared_ptr<grpc::ServerCredentials> SecurityOf(const ServerOptions& options) {
  const Credentials& files = options.credentials;
  if (!files.has_certificate()) return grpc::InsecureServerCredentials();
  grpc::experimental::TlsServerCredentialsOptions tls(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          files.path(Credentials::kKey), files.path(Credentials::kCertificate),
          files.path(Credentials::kAuthority), /*refresh_interval_sec=*/1));
  tls.watch_identity_key_cert_pairs();
  if (options.mutual_tls) {
    tls.watch_root_certs();
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

// Registers methods as generated code does, but parses their requests itself.
class Service final : public grpc::Service {
 public:
  Service(std::string name, Node& node, Capacity& capacity)
      : name_(std::move(name)), node_(node), capacity_(capacity) {}

  const std::string& name() const { return name_; }

  template <typename Handler, typename Request, typename Response>
  void AddUnary(std::string_view name, Handler& handler,
                absl::Status (Handler::*method)(const Call&, const Request&, Response&)) {
    const auto handle = [this, &handler, method](Service* /*self*/, grpc::ServerContext* context,
                                                 const grpc::ByteBuffer* bytes,
                                                 Response* response) {
      grpc::ByteBuffer shared = *bytes;
      Request request;
      const Call call = CallOf(*context, capacity_);
      absl::Status status = node_.Authenticate(call);
      if (status.ok()) status = ParseRequest(shared, request);
      return Answer(status.ok() ? (handler.*method)(call, request, *response) : status);
    };
    Add(name, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, grpc::ByteBuffer, Response>(handle, this));
  }

  void AddExchange(uint64_t window_bytes) {
    Add("Exchange", grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, v1::Values>(
            [window_bytes](Service* self, grpc::ServerContext* context,
                           ExchangeStream::Messages* stream) {
              return self->Exchange(context, stream, window_bytes);
            },
            this));
  }

 private:
  void Add(std::string_view name, grpc::internal::RpcMethod::RpcType type,
           grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back(absl::StrCat(kMethodPrefix, name_, "/", name));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, handler));
  }

  grpc::Status Answer(const absl::Status& status) {
    if (!status.ok()) node_.CountRefusal(absl::StatusCodeToString(status.code()));
    return ToGrpc(status);
  }

  grpc::Status Exchange(grpc::ServerContext* context, ExchangeStream::Messages* stream,
                        uint64_t window_bytes) {
    Call call = CallOf(*context, capacity_);
    if (const absl::Status known = node_.Authenticate(call); !known.ok()) return Answer(known);
    return Answer(
        ExchangeStream(node_, capacity_, std::move(call), *context, *stream).Run(window_bytes));
  }

  const std::string name_;
  Node& node_;
  Capacity& capacity_;
  std::deque<std::string> paths_;
};

class Server final : public GrpcServer {
 public:
  Server(const ServerOptions& options, std::unique_ptr<Listener> listener, Node& node)
      : node_(node),
        listener_(std::move(listener)),
        capacity_(node.memory(), options.message_bytes, options.max_connections),
        pipes_(node, capacity_, listener_->local_socket(),
               /*plain=*/!options.credentials.has_certificate()),
        paramd_("Paramd", node, capacity_),
        admin_("Admin", node, capacity_),
        peering_("Peering", node, capacity_) {
    AddMethods(options);
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.experimental().AddPassiveListener(SecurityOf(options), acceptor_);
    grpc::ResourceQuota quota;
    // Near its quota, gRPC narrows its windows, so the largest request must fit with room to spare.
    // But the buffers of many connections fill the quota, so a small process gets less.
    const uint64_t bytes = std::clamp<uint64_t>(10 * options.message_bytes,
                                                5 * kMaxMessageBytes / 2, 4 * kMaxMessageBytes);
    builder.SetResourceQuota(
        quota.Resize(bytes).SetMaxThreads(static_cast<int>(2 * options.max_connections)));
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
    builder.RegisterService(&paramd_).RegisterService(&admin_).RegisterService(&peering_);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
    for (const auto& [name, value] : FlowControl(static_cast<int>(options.stream_window_bytes)))
      builder.AddChannelArgument(name, value);
    // Each connection keeps a read buffer as large as its largest reads, up to 4 MiB by default.
    builder.AddChannelArgument(
        GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE,
        static_cast<int>(std::min<uint64_t>(options.stream_window_bytes, 4 << 20)));
    // Callers ping every 10 s during a long call, which the default of 5 minutes counts as abuse.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
    server_ = builder.BuildAndStart();
  }

  absl::Status Start(const std::string& health_address) {
    if (server_ == nullptr)
      return absl::FailedPreconditionError("gRPC cannot start with these credentials");
    if (!health_address.empty()) {
      grpc::ServerBuilder builder;
      builder.AddListeningPort(health_address, grpc::InsecureServerCredentials())
          .RegisterService(&nothing_)
          .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
          .AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, 128);
      // Anybody can connect here, and must not be able to keep the probes out for long.
      for (const char* limit :
           {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, GRPC_ARG_MAX_CONNECTION_AGE_MS,
            GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS})
        builder.AddChannelArgument(limit, 2000);
      if (health_ = builder.BuildAndStart(); health_ == nullptr)
        return CannotListen(health_address);
    }
    SetHealthy(false);
    Detach([this] { Accept(); });
    return absl::OkStatus();
  }

  void SetHealthy(bool healthy) override {
    for (grpc::Server* server : {server_.get(), health_.get()}) {
      if (server == nullptr) continue;
      server->GetHealthCheckService()->SetServingStatus("live", true);
      for (const char* service : {"", "paramd.v1.Paramd"})
        server->GetHealthCheckService()->SetServingStatus(service, healthy);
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
         .refused = [this] { node_.CountRefusal("connections"); }});
  }

  void AddMethods(const ServerOptions& options) {
    ForEachMethod([&](std::string_view service, std::string_view name, auto method) {
      for (Service* candidate : {&paramd_, &admin_, &peering_}) {
        if (candidate->name() == service) candidate->AddUnary(name, node_, method);
      }
    });
    paramd_.AddExchange(options.stream_window_bytes);
    paramd_.AddUnary("OpenPipe", pipes_, &Pipes::Open);
  }

  Node& node_;
  const std::unique_ptr<Listener> listener_;
  Capacity capacity_;
  Pipes pipes_;
  std::unique_ptr<grpc::experimental::PassiveListener> acceptor_;
  Service paramd_;
  Service admin_;
  Service peering_;
  grpc::Service nothing_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::Server> health_;
};

}  // namespace

absl::StatusOr<GrpcServer*> GrpcServer::Listen(const ServerOptions& options, Node& node) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener,
                   Listener::Open(options.address, options.max_connections));
  auto server = std::make_unique<Server>(options, std::move(listener), node);
  RETURN_IF_ERROR(server->Start(options.health_address));
  return server.release();
}

}  // namespace paramd
