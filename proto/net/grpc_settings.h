// The gRPC settings that both ends share, and the one place where statuses are converted.

#ifndef PARAMD_PROTO_NET_GRPC_SETTINGS_H_
#define PARAMD_PROTO_NET_GRPC_SETTINGS_H_

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpc/impl/channel_arg_names.h"
#include "grpc/support/time.h"
#include "grpcpp/support/channel_arguments.h"
#include "grpcpp/support/status.h"

namespace paramd {

inline constexpr std::string_view kMethodPrefix = "/paramd.v1.";
inline constexpr std::string_view kTokenHeader = "authorization";
inline constexpr std::string_view kTokenPrefix = "Bearer ";

// Large frames and a fixed, wide window keep a stream of 1 MiB messages flowing.
constexpr auto FlowControl(int window_bytes = 8 << 20) {
  return std::to_array<std::pair<const char*, int>>({
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (16 << 20) - 1},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, window_bytes},
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
  });
}

// For a channel to a shard.
grpc::ChannelArguments ChannelSettings();

// A deadline on gRPC's monotonic clock. Its other overloads would go by the wall clock.
gpr_timespec ToGrpc(absl::Time deadline);

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// A call that was cut off, as when a server shuts down, comes back as UNAVAILABLE: daemons never
// answer with the other codes that gRPC gives such a call.
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace paramd

#endif  // PARAMD_PROTO_NET_GRPC_SETTINGS_H_
