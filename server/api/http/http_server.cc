#include "server/api/http/http_server.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#include <httplib.h>

#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "google/protobuf/json/json.h"
#include "proto/net/address.h"
#include "proto/status_macros.h"
#include "server/api/http/metrics.h"

namespace paramd {
namespace {

using httplib::Request;
using httplib::Response;

struct File {
  std::string_view name;
  std::string_view text;
};

constexpr File kPage[] = {
// NOLINT(*-avoid-c-arrays)
#include "proto/base/environment.h"
#include "server/api/http/page.inc"
};

// Prometheus sends a bearer token. A browser asks its user for one, as the password.
Call CallOf(const Request& request) {
  std::string header = request.get_header_value("Authorization");
  std::string token;
  if (absl::StartsWithIgnoreCase(header, "Bearer ")) token = header.substr(7);
  if (absl::StartsWithIgnoreCase(header, "Basic ") &&
      absl::Base64Unescape(header.substr(6), &token))
    token.erase(0, token.find(':') + 1);
  return {.address = request.remote_addr,
          .deadline = Now() + absl::Seconds(2),
          .token = DigestOf(token)};
}

// A page from elsewhere can point its own name at this host, and read what loopback alone protects.
bool NamesLoopback(const Request& request) {
  const std::string host = request.get_header_value("Host");
  const absl::StatusOr<Address> address = Address::Parse(
      absl::StrContains(absl::StripPrefix(host, "[::1]"), ':') ? host : host + ":80");
  return address.ok() && (address->host == "localhost" || IsLoopback(address->host));
}

void Refuse(const absl::Status& status, Response& response) {
  response.status = absl::IsUnauthenticated(status) ? 401 : 403;
  if (response.status == 401)
    response.set_header("WWW-Authenticate",
                        R"(Basic realm="paramd: any user name, and a token as the password")");
  response.set_content(absl::StrCat(status.message(), "\n"), "text/plain");
}

void AddRoutes(httplib::Server& server, Node& node) {
  for (const File& file : kPage) {
    const std::string type =
        httplib::detail::find_content_type(std::string(file.name), {}, "text/plain") +
        "; charset=utf-8";
    server.Get(file.name == "index.html" ? "/" : absl::StrCat("/", file.name),
               [&node, &file, type](const Request& request, Response& response) {
                 const absl::Status known = node.Authenticate(CallOf(request));
                 known.ok() ? response.set_content(file.text.data(), file.text.size(), type)
                            : Refuse(known, response);
               });
  }
  server.Get("/metrics", [&node](const Request& request, Response& response) {
    const absl::StatusOr<v1::ClusterOverview> seen =
        node.Oversee(CallOf(request), /*whole_cluster=*/false);
    seen.ok() ? response.set_content(FormatMetrics(seen->shards(0)),
                                     "text/plain; version=0.0.4; charset=utf-8")
              : Refuse(seen.status(), response);
  });
  server.Get("/status.json", [&node](const Request& request, Response& response) {
    const absl::StatusOr<v1::ClusterOverview> seen =
        node.Oversee(CallOf(request), /*whole_cluster=*/true);
    std::string text;
    const absl::Status status = seen.ok() ? google::protobuf::json::MessageToJsonString(
                                                *seen, &text,
                                                {.always_print_fields_with_no_presence = true,
                                                 .preserve_proto_field_names = true})
                                          : seen.status();
    status.ok() ? response.set_content(std::move(text), "application/json")
                : Refuse(status, response);
  });
}

// For each connection, so that a new certificate counts at once.
int LoadCertificate(SSL* ssl, void* argument) {
  const auto& credentials = *static_cast<const Credentials*>(argument);
  return static_cast<int>(SSL_use_certificate_chain_file(
                              ssl, credentials.path(Credentials::kCertificate).c_str()) == 1 &&
                          SSL_use_PrivateKey_file(ssl, credentials.path(Credentials::kKey).c_str(),
                                                  SSL_FILETYPE_PEM) == 1);
}

}  // namespace

absl::Status ServeHttp(const std::string& address, const Credentials& credentials, Node& node) {
  ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  const auto with_tls = [&](void* context) {
    SSL_CTX_set_cert_cb(static_cast<SSL_CTX*>(context), LoadCertificate,
                        const_cast<Credentials*>(&credentials));
    return SSL_CTX_set_min_proto_version(static_cast<SSL_CTX*>(context), TLS1_2_VERSION) == 1;
  };
  const std::shared_ptr<httplib::Server> server =
      credentials.has_certificate()
          ? std::make_shared<httplib::SSLServer>(httplib::tls::ContextSetupCallback(with_tls))
          : std::make_shared<httplib::Server>();
  server->new_task_queue = [] { return new httplib::ThreadPool(2, 8, 64); };
  server->set_keep_alive_max_count(1).set_payload_max_length(0);
  // The library's default would let a second daemon share the port.
  server->set_socket_options(
      [](int socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
  server->set_default_headers(
      {{"Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Cache-Control", "no-store"}});
  if (IsLoopback(parsed.host) && !credentials.has_tokens()) {
    server->set_pre_routing_handler([](const Request& request, Response& response) {
      if (NamesLoopback(request)) return httplib::Server::HandlerResponse::Unhandled;
      Refuse(absl::PermissionDeniedError("without tokens, this page answers only to localhost"),
             response);
      return httplib::Server::HandlerResponse::Handled;
    });
  }
  AddRoutes(*server, node);
  if (!server->bind_to_port(parsed.host, parsed.port)) return CannotListen(address);
  Detach([server] { server->listen_after_bind(); });
  return absl::OkStatus();
}

}  // namespace paramd
