#ifndef PARAMD_PROTO_LINK_H_
#define PARAMD_PROTO_LINK_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"
#include "proto/credentials.h"
#include "proto/socket.h"

namespace paramd {

// Calls to one server, which share a connection. Thread-safe.
class Link {
 public:
  // `rotation` is as in ConnectSocket.
  explicit Link(std::string address, Credentials credentials = {}, size_t rotation = 0);
  ~Link();

  // Makes one call of a method such as "Paramd/Create", or with a whole path. After a failure to
  // get through, the next call connects afresh: gRPC's own back-off would grow to two minutes. A
  // call that is `interrupted` ends with DEADLINE_EXCEEDED.
  absl::Status Call(std::string_view method, const google::protobuf::MessageLite& request,
                    absl::Time deadline, google::protobuf::MessageLite& response,
                    const std::function<bool()>& interrupted = {});

  // Sends one request on a stream that stays open, and calls `on_response` each time that
  // `response` is filled. It ends when that returns false, when it is `interrupted`, or with the
  // stream.
  absl::Status Follow(std::string_view method, const google::protobuf::MessageLite& request,
                      google::protobuf::MessageLite& response,
                      absl::FunctionRef<bool()> on_response,
                      const std::function<bool()>& interrupted);

  // Fails the calls under way, and all later ones.
  void Close();

 private:
  struct State;
  class Rpc;

  // Connects if need be, and has `talk` make the call.
  absl::Status Run(std::string_view method, absl::Time deadline,
                   const std::function<bool()>& interrupted, absl::FunctionRef<void(Rpc&)> talk);

  const std::string address_;
  const Credentials credentials_;
  const size_t rotation_;
  const std::unique_ptr<State> state_;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_LINK_H_
