// A pipe carries the messages of Exchange on a bare socket, which spares gRPC's copies and thread
// hand-offs. gRPC opens and authorises it. docs/protocol.md gives the bytes.

#ifndef PARAMD_PROTO_NET_FRAMES_H_
#define PARAMD_PROTO_NET_FRAMES_H_

#include <poll.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "proto/base/bytes.h"
#include "proto/base/descriptor.h"

namespace paramd {

// The first bytes on a pipe, in each direction. No HTTP/2 or TLS connection starts with the magic.
struct Hello {
  bool operator==(const Hello&) const = default;

  std::array<char, 8> magic = {'\x89', 'p', 'i', 'p', 'e', '\x01', '\r', '\n'};
  std::array<char, 16> secret{};
};

// Stands before `inputs` and `outputs` extents, a message, and then its `values` unless they are in
// shared memory.
struct Frame {
  // Of a reply. If it is not OK, the message is the status's text, and the pipe ends.
  uint32_t code = 0;
  uint32_t message_bytes = 0;
  uint32_t value_bytes = 0;
  // Of a request: the most values that its reply may have.
  uint32_t reply_bytes = 0;
  uint16_t inputs = 0;
  uint16_t outputs = 0;
};

// Some bytes of a region of shared memory. Regions are numbered in the order in which their
// descriptors were sent.
struct Extent {
  uint32_t region = 0;
  uint32_t size = 0;
  uint64_t offset = 0;
};

// Of a request's message, and of its values or its reply's.
inline constexpr size_t kMaxFrameBytes = size_t{6} << 20;
inline constexpr size_t kMaxRegions = 8;

template <typename T>
MutableBytes BytesOfObject(T& object) {
  return AsMutableBytes(absl::MakeSpan(&object, 1));
}

// Memory that is still to be sent, or filled.
class Transfer {
 public:
  void Add(Bytes bytes);
  bool done() const { return next_ == parts_.size(); }

  // Sends what the socket takes at once, and returns whether that was anything. `descriptors` go
  // with the first byte, and are then cleared. UNAVAILABLE if the connection has ended.
  absl::StatusOr<bool> Send(int socket, std::vector<int>& descriptors);

 private:
  friend class Inbox;

  void Consume(size_t bytes);

  std::vector<iovec> parts_;
  size_t next_ = 0;
};

// Reads a socket a little ahead, so that a small frame takes one call.
class Inbox {
 public:
  // As Transfer::Send. It does not block either.
  absl::StatusOr<bool> Receive(int socket, Transfer& into);

  // Those that have come with the bytes.
  std::vector<Descriptor> descriptors;

 private:
  std::vector<std::byte> buffer_ = std::vector<std::byte>(size_t{8} << 10);
  Bytes ahead_;
};

// Returns once a socket is ready, or at `until`. It first spins briefly, because waking a thread
// takes longer than a small call.
void AwaitSockets(absl::Span<pollfd> sockets, absl::Time until);

// These block until the transfer is done. They fail with UNAVAILABLE at the deadline, or once no
// byte has moved for as long as `stall`.
absl::Status SendAll(int socket, Transfer& transfer, absl::Time deadline = absl::InfiniteFuture(),
                     absl::Duration stall = absl::InfiniteDuration());
absl::Status ReceiveAll(int socket, Inbox& inbox, Transfer& transfer,
                        absl::Time deadline = absl::InfiniteFuture(),
                        absl::Duration stall = absl::InfiniteDuration());

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_FRAMES_H_
