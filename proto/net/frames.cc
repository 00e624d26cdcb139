#include "proto/net/frames.h"

#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <optional>
#include <system_error>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

constexpr absl::Duration kSpin = absl::Microseconds(200);

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(kMaxRegions * sizeof(int))> bytes{};
};

// What a call that moved no byte comes to.
absl::StatusOr<bool> Stalled(ssize_t result) {
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  return absl::UnavailableError(
      result == 0 ? "the connection was closed"
                  : absl::StrCat("the connection broke: ", std::generic_category().message(errno)));
}

absl::Status Complete(pollfd socket, const Transfer& transfer, absl::Time deadline,
                      absl::Duration stall, absl::FunctionRef<absl::StatusOr<bool>()> advance) {
  for (std::optional<absl::Time> until; !transfer.done();) {
    ASSIGN_OR_RETURN(const bool moved, advance());
    if (moved) {
      until.reset();
      continue;
    }
    if (!until) until = std::min(deadline, Now() + stall);
    if (Now() >= *until) return absl::UnavailableError("it does not answer");
    AwaitSockets(absl::MakeSpan(&socket, 1), *until);
  }
  return absl::OkStatus();
}

}  // namespace

void Transfer::Add(Bytes bytes) {
  if (done()) {
    parts_.clear();
    next_ = 0;
  }
  if (bytes.empty()) return;
  if (!done() &&
      static_cast<std::byte*>(parts_.back().iov_base) + parts_.back().iov_len == bytes.data()) {
    parts_.back().iov_len += bytes.size();
  } else {
    parts_.push_back({const_cast<std::byte*>(bytes.data()), bytes.size()});
  }
}

void Transfer::Consume(size_t bytes) {
  for (; !done() && bytes >= parts_[next_].iov_len; ++next_) bytes -= parts_[next_].iov_len;
  if (done()) return;
  parts_[next_].iov_base = static_cast<std::byte*>(parts_[next_].iov_base) + bytes;
  parts_[next_].iov_len -= bytes;
}

absl::StatusOr<bool> Transfer::Send(int socket, std::vector<int>& descriptors) {
  msghdr message{.msg_iov = &parts_[next_],
                 .msg_iovlen = std::min<size_t>(parts_.size() - next_, IOV_MAX)};
  Control control;
  if (const Bytes rights = AsBytes(descriptors); !rights.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(rights.size());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {
        .cmsg_len = CMSG_LEN(rights.size()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), rights.data(), rights.size());
  }
  const ssize_t sent = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent <= 0) return Stalled(sent);
  descriptors.clear();
  Consume(sent);
  return true;
}

absl::StatusOr<bool> Inbox::Receive(int socket, Transfer& into) {
  if (!ahead_.empty()) {
    while (!ahead_.empty() && !into.done()) {
      const iovec part = into.parts_[into.next_];
      const size_t size = std::min(part.iov_len, ahead_.size());
      std::memcpy(part.iov_base, ahead_.data(), size);
      ahead_.remove_prefix(size);
      into.Consume(size);
    }
    return true;
  }
  size_t wanted = 0;
  for (const iovec& part : absl::MakeSpan(into.parts_).subspan(into.next_)) wanted += part.iov_len;
  into.parts_.push_back({buffer_.data(), buffer_.size()});
  Control control;
  msghdr message{.msg_iov = &into.parts_[into.next_],
                 .msg_iovlen = std::min<size_t>(into.parts_.size() - into.next_, IOV_MAX),
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t got = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  into.parts_.pop_back();
  if (got <= 0) return Stalled(got);
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t offset = 0; CMSG_LEN(offset) < header->cmsg_len; offset += sizeof(int)) {
      descriptors.emplace_back(
          ReadUnaligned<int>(reinterpret_cast<const std::byte*>(CMSG_DATA(header)) + offset));
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0 || descriptors.size() > kMaxRegions)
    return absl::UnavailableError("too many descriptors were sent");
  into.Consume(got);
  ahead_ = {buffer_.data(), got - std::min<size_t>(got, wanted)};
  return true;
}

void AwaitSockets(absl::Span<pollfd> sockets, absl::Time until) {
  // To yield lets the other end run, if it shares this core.
  for (const absl::Time end = std::min(until, Now() + kSpin); Now() < end;) {
    sched_yield();
    if (poll(sockets.data(), sockets.size(), 0) != 0) return;
  }
  const timespec left =
      absl::ToTimespec(std::clamp(until - Now(), absl::ZeroDuration(), absl::Hours(1)));
  ppoll(sockets.data(), sockets.size(), &left, nullptr);
}

absl::Status SendAll(int socket, Transfer& transfer, absl::Time deadline, absl::Duration stall) {
  std::vector<int> none;
  return Complete({socket, POLLOUT}, transfer, deadline, stall,
                  [&] { return transfer.Send(socket, none); });
}

absl::Status ReceiveAll(int socket, Inbox& inbox, Transfer& transfer, absl::Time deadline,
                        absl::Duration stall) {
  return Complete({socket, POLLIN}, transfer, deadline, stall,
                  [&] { return inbox.Receive(socket, transfer); });
}

}  // namespace paramd
