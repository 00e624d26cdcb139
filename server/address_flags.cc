#include "server/address_flags.h"

#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "proto/base/messages.h"
#include "proto/net/address.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// Of several, it prefers IPv4.
absl::StatusOr<Address> Numeric(const Address& address) {
  ASSIGN_OR_RETURN(const Address::Resolved resolved, address.Resolve());
  const addrinfo* chosen = resolved.get();
  for (const addrinfo* info = chosen; info != nullptr && chosen->ai_family != AF_INET;
       info = info->ai_next) {
    if (info->ai_family == AF_INET) chosen = info;
  }
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(chosen->ai_addr, chosen->ai_addrlen, host.data(), host.size(), nullptr, 0,
              NI_NUMERICHOST);
  return Address{host.data(), address.port};
}

absl::Status CheckCredentials(const ServerOptions& server, bool alone) {
  const Credentials& credentials = server.credentials;
  if (!credentials.has_certificate() && (credentials.has_tls() || server.mutual_tls)) {
    return absl::InvalidArgumentError("TLS needs --credentials with ca.crt, tls.crt and tls.key");
  }
  ASSIGN_OR_RETURN(const std::string token, credentials.Token());
  if (!token.empty() && !credentials.has_tokens()) {
    return absl::InvalidArgumentError(
        absl::StrCat(credentials.path(Credentials::kTokens).string(),
                     " is missing: --credentials or PARAMD_CREDENTIALS names a client's "
                     "credentials, not a shard's"));
  }
  if (token.empty() && credentials.has_tokens() && !alone) {
    return absl::InvalidArgumentError(absl::StrCat(credentials.path(Credentials::kToken).string(),
                                                   " is missing: a shard shows it to its peers"));
  }
  return absl::OkStatus();
}

// An endpoint can be a URL, as etcd itself prints it.
absl::StatusOr<std::string> EtcdEndpoint(const std::string& text, const Places& places,
                                         const Credentials& credentials) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  std::string_view rest = absl::StripSuffix(lower, "/");
  const bool secure = absl::ConsumePrefix(&rest, "https://");
  const bool plain = absl::ConsumePrefix(&rest, "http://");
  if (credentials.has_tls() ? plain : secure) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(text), plain ? " has no TLS, but --etcd-credentials asks for it"
                            : " needs --etcd-credentials, with the ca.crt of etcd's authority"));
  }
  ASSIGN_OR_RETURN(const Address address, Address::Parse(rest));
  if (credentials.has_tls() || places.insecure || address.host == "localhost" ||
      IsLoopback(address.host))
    return address.ToString();
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(text),
      " is not a loopback address, so it needs --etcd-credentials, or else --insecure"));
}

absl::Status PlaceInPool(const Places& places, Settings& settings) {
  for (const std::string& text : places.etcd) {
    ASSIGN_OR_RETURN(std::string endpoint, EtcdEndpoint(text, places, settings.etcd.credentials));
    settings.etcd.endpoints.push_back(std::move(endpoint));
  }
  PoolOptions& pool = settings.node.pool;
  if (pool.address.starts_with("0.0.0.0:") || pool.address.starts_with("[::]:")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "others cannot reach this process at ", pool.address, "; give its address in --advertise"));
  }
  if (pool.host.empty()) {
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), HOST_NAME_MAX);
    pool.host = host.data();
  }
  settings.etcd.prefix = std::string(absl::StripSuffix(settings.etcd.prefix, "/"));
  return Within("--machine", CheckTensorName(pool.host));
}

}  // namespace

absl::Status Place(const Places& places, Settings& settings) {
  RETURN_IF_ERROR(
      CheckCredentials(settings.server, places.peers.size() <= 1 && places.etcd.empty()));
  const Credentials& credentials = settings.server.credentials;
  const auto check_reach = [&](const std::string& text, const Address& address) {
    if (places.insecure || (credentials.has_certificate() && credentials.has_tokens()) ||
        IsLoopback(address.host))
      return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(text),
                     " is not a loopback address, so it needs --credentials with a certificate and "
                     "tokens, which `paramctl credentials DIR` makes, or else --insecure"));
  };
  const auto bound = [&](const std::string& text, bool shows_data) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const Address address, Address::Parse(text));
    ASSIGN_OR_RETURN(const Address numeric, Numeric(address));
    if (shows_data) RETURN_IF_ERROR(check_reach(text, numeric));
    return numeric.ToString();
  };
  // A peer's name stays a name: its certificate has it, and it may not resolve until the peer is
  // up.
  const auto named = [&](const std::string& text) -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(Address address, Address::Parse(text));
    if (address.host == "localhost") address.host = "127.0.0.1";
    RETURN_IF_ERROR(check_reach(text, address));
    return address.ToString();
  };
  ASSIGN_OR_RETURN(settings.server.address, bound(places.listen, true));
  if (!places.http.empty()) {
    ASSIGN_OR_RETURN(settings.http, bound(places.http, true));
  }
  if (!places.health.empty()) {
    ASSIGN_OR_RETURN(settings.server.health_address, bound(places.health, false));
  }

  if (places.peers.size() > kMaxShards)
    return absl::InvalidArgumentError(
        absl::StrCat("--peers may list ", kMaxShards, " shards at most"));
  ASSIGN_OR_RETURN(const std::string own,
                   named(places.advertise.empty() ? places.listen : places.advertise));
  if (!places.etcd.empty()) {
    settings.node.pool.address = own;
    if (!places.replaces.empty()) {
      ASSIGN_OR_RETURN(settings.node.pool.replaces, named(places.replaces));
    }
    return PlaceInPool(places, settings);
  }
  std::vector<std::string>& shards = settings.node.peers;
  for (const std::string& peer : places.peers.empty() ? std::vector{own} : places.peers) {
    ASSIGN_OR_RETURN(const std::string name, named(peer));
    if (std::ranges::count(shards, name) > 0)
      return absl::InvalidArgumentError(absl::StrCat("--peers lists ", name, " twice"));
    shards.push_back(name);
  }
  settings.node.shard = std::ranges::find(shards, own) - shards.begin();
  if (settings.node.shard < shards.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("--peers lists all shards, this one included, but %s is not among %s; "
                      "--advertise says which it is",
                      own, absl::StrJoin(shards, ",")));
}

}  // namespace paramd
