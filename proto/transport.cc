#include "proto/transport.h"

#include "grpc/grpc.h"

namespace paramd {

grpc::ChannelArguments ChannelSettings() {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kFlowControl) arguments.SetInt(name, value);
  // Replies are bounded by what a request may ask for, and by the size of the catalog.
  arguments.SetMaxReceiveMessageSize(256 << 20);
  // Pings only during a call, so that a long one notices a shard that has gone silent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

absl::Status FromGrpc(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  const bool cut_off = code == grpc::CANCELLED || code == grpc::UNKNOWN || code == grpc::INTERNAL;
  return {static_cast<absl::StatusCode>(cut_off ? grpc::UNAVAILABLE : code),
          status.error_message()};
}

}  // namespace paramd
