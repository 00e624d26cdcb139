#include "proto/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/limits.h"
#include "proto/text.h"

namespace paramd {

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const std::string_view stripped = absl::StripAsciiWhitespace(text);
  const size_t colon = stripped.rfind(':');
  std::string_view host = stripped.substr(0, colon);
  const bool bracketed = host.ends_with(']') && absl::ConsumePrefix(&host, "[");
  if (bracketed) host.remove_suffix(1);
  const auto allowed = [&](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  };
  const absl::StatusOr<uint64_t> port = ParseWhole(stripped.substr(colon + 1), 1, UINT16_MAX);
  if (colon == std::string_view::npos || host.empty() || !std::ranges::all_of(host, allowed) ||
      !port.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(text), " is no address: write HOST:PORT with a port from 1 to 65535, such as ",
        kDefaultAddress));
  }
  return Address{absl::AsciiStrToLower(host), static_cast<uint16_t>(*port)};
}

bool IsLoopback(const std::string& host) {
  in_addr four{};
  return host == "::1" || (inet_pton(AF_INET, host.c_str(), &four) == 1 &&
                           ntohl(four.s_addr) >> 24 == IN_LOOPBACKNET);
}

absl::Status CannotListen(std::string_view address) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot listen on ", address,
                   ": the port is already in use, or this user or host may not use it"));
}

std::string Address::ToString() const {
  return host.find(':') == std::string::npos ? absl::StrCat(host, ":", port)
                                             : absl::StrCat("[", host, "]:", port);
}

absl::StatusOr<Address::Resolved> Address::Resolve() const {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &list);
      error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot resolve ", host, ": ", gai_strerror(error)));
  }
  return Resolved(list, freeaddrinfo);
}

}  // namespace paramd
