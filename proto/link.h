#ifndef PARAMD_PROTO_LINK_H_
#define PARAMD_PROTO_LINK_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"
#include "proto/credentials.h"
#include "proto/socket.h"

namespace paramd {

// Unary calls to one shard. Thread-safe.
class Link {
 public:
  explicit Link(std::string address, Credentials credentials = {});
  ~Link();

  // Makes one call of a method such as "Paramd/Create", or with a whole path. After a failure to
  // get through, the next call connects afresh: gRPC's own back-off would grow to two minutes. A
  // call that is `interrupted` ends with DEADLINE_EXCEEDED.
  absl::Status Call(std::string_view method, const google::protobuf::MessageLite& request,
                    absl::Time deadline, google::protobuf::MessageLite& response,
                    const std::function<bool()>& interrupted = {});

  // Fails the calls under way, and all later ones.
  void Close();

 private:
  struct State;

  const std::string address_;
  const Credentials credentials_;
  const std::unique_ptr<State> state_;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_LINK_H_
