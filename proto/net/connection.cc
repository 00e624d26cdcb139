#include "proto/net/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel_posix.h"
#include "grpcpp/security/credentials.h"
#include "proto/base/environment.h"
#include "proto/net/grpc_settings.h"
#include "proto/net/socket.h"
#include "proto/status_macros.h"

namespace paramd {

namespace {

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsOf(const Credentials& credentials) {
  grpc::SslCredentialsOptions files;
  ASSIGN_OR_RETURN(files.pem_root_certs, credentials.Read(Credentials::kAuthority));
  // gRPC would take an empty list for the system's.
  if (files.pem_root_certs.empty())
    return absl::UnavailableError("the file of authorities is empty");
  if (credentials.has_certificate()) {
    ASSIGN_OR_RETURN(files.pem_cert_chain, credentials.Read(Credentials::kCertificate));
    ASSIGN_OR_RETURN(files.pem_private_key, credentials.Read(Credentials::kKey));
    // gRPC aborts on half a pair.
    if (files.pem_cert_chain.empty() || files.pem_private_key.empty())
      return absl::UnavailableError("the certificate or its key is empty");
  }
  return grpc::SslCredentials(files);
}

// A file can be missing for a moment while it is replaced.
absl::Status Transient(const absl::Status& status) {
  return absl::UnavailableError(absl::StrCat("cannot read the credentials: ", status.message()));
}

}  // namespace

absl::Status Connection::Sign(const Credentials& credentials, grpc::ClientContext& context) {
  const absl::StatusOr<std::string> token = credentials.Token();
  if (!token.ok()) return Transient(token.status());
  if (!token->empty())
    context.AddMetadata(std::string(kTokenHeader), absl::StrCat(kTokenPrefix, *token));
  return absl::OkStatus();
}

absl::StatusOr<Connection> Connection::Open(const Address& address, const Credentials& credentials,
                                            absl::Time deadline,
                                            const std::function<bool()>& interrupted,
                                            size_t rotation) {
  if (!credentials.has_tls() && !credentials.Token().value_or("").empty() &&
      address.host != "localhost" && !IsLoopback(address.host)) {
    return absl::FailedPreconditionError(
        absl::StrCat("a token goes to ", address.ToString(),
                     " only under TLS, and the credentials have no ", Credentials::kAuthority));
  }
  ASSIGN_OR_RETURN(
      Descriptor socket,
      ConnectSocket(address, std::min(deadline, Now() + absl::Seconds(2)), interrupted, rotation));
  Connection connection;
  connection.socket_ = Descriptor(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (!connection.socket_.valid())
    return absl::UnavailableError("the process is out of file descriptors");
  grpc::ChannelArguments settings = ChannelSettings();
  // A proxy routes by this name, and under TLS the shard's certificate must have it.
  settings.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address.ToString());
  if (!credentials.has_tls()) {
    connection.channel_ =
        grpc::CreateCustomInsecureChannelFromFd(address.ToString(), socket.Release(), settings);
    return connection;
  }
  const absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> tls = TlsOf(credentials);
  if (!tls.ok()) return Transient(tls.status());

  connection.channel_ = grpc::experimental::CreateChannelFromFd(socket.Release(), *tls, settings);
  return connection;
}

bool Connection::IsBroken() const {
  pollfd closed{.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&closed, 1, 0) > 0;
}

void Connection::Break() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace paramd
