#ifndef PARAMD_PROTO_NET_NETWORK_H_
#define PARAMD_PROTO_NET_NETWORK_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"
#include "proto/net/credentials.h"

namespace paramd {

// Calls to one server, which share a connection. Thread-safe.
class Channel {
 public:
  using Message = google::protobuf::MessageLite;

  virtual ~Channel() = default;

  // Makes one call of a method such as "Paramd/Create", or with a whole path. After a failure to
  // get through, the next call connects afresh. A call that is `interrupted` ends with
  // DEADLINE_EXCEEDED.
  virtual absl::Status Call(std::string_view method, const Message& request, absl::Time deadline,
                            Message& response, const std::function<bool()>& interrupted = {}) = 0;

  // Sends one request on a stream that stays open, and calls `on_response` each time that
  // `response` is filled. It ends when that returns false, when it is `interrupted`, or with the
  // stream.
  virtual absl::Status Subscribe(std::string_view method, const Message& request, Message& response,
                                 absl::FunctionRef<bool()> on_response,
                                 const std::function<bool()>& interrupted) = 0;

  // Fails the calls under way, and all later ones.
  virtual void Close() = 0;
};

// How a process reaches the others, and etcd. Thread-safe.
class Network {
 public:
  virtual ~Network() = default;

  // The real one.
  static Network& Grpc();

  // The channel connects with its first call. If the name has several addresses, it skips
  // `rotation` of them.
  virtual std::unique_ptr<Channel> Dial(const std::string& address,
                                        const Credentials& credentials = {},
                                        size_t rotation = 0) = 0;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_NETWORK_H_
