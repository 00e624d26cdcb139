#include "proto/net/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/base/executor.h"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/limits.h"

namespace paramd {
namespace {

absl::StatusOr<Address::Resolved> LookUp(const Address& address, int flags) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &list);
  if (error == 0) return Address::Resolved(list, freeaddrinfo);
  return absl::UnavailableError(
      absl::StrCat("cannot resolve ", address.host, ": ", gai_strerror(error)));
}

// getaddrinfo has no deadline, so each look-up gets a thread. One that its caller has given up
// stays here for the next try, which lets a slow name server succeed, and keeps the threads few.
class Lookups {
 public:
  using Answer = Future<absl::StatusOr<Address::Resolved>>;

  static Lookups& Get() {
    static absl::NoDestructor<Lookups> lookups;
    return *lookups;
  }

  Answer Start(const Address& address) {
    const MutexLock lock(mu_);
    Answer& answer = started_[address.ToString()];
    if (!answer.valid()) answer = Answer([address] { return LookUp(address, 0); });
    return answer;
  }

  // Another caller may have started a new look-up meanwhile, which must not be waited for.
  void Forget(const Address& address) {
    const MutexLock lock(mu_);
    const auto found = started_.find(address.ToString());
    if (found != started_.end() && found->second.WaitFor(absl::ZeroDuration()))
      started_.erase(found);
  }

 private:
  Mutex mu_;
  std::map<std::string, Answer> started_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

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

absl::StatusOr<Address::Resolved> Address::Resolve(absl::Time deadline,
                                                   const std::function<bool()>& interrupted) const {
  if (absl::StatusOr<Resolved> numeric = LookUp(*this, AI_NUMERICHOST); numeric.ok())
    return numeric;
  const Lookups::Answer answer = Lookups::Get().Start(*this);
  while (!answer.WaitFor(kInterruptPeriod)) {
    if (Now() >= deadline || (interrupted && interrupted()))
      return absl::UnavailableError(
          absl::StrCat("cannot resolve ", host, ": no name server has answered"));
  }
  Lookups::Get().Forget(*this);
  return answer.Get();
}

}  // namespace paramd
