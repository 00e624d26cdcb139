#include "proto/net/grpc_settings.h"

#include "grpc/grpc.h"
#include "proto/base/environment.h"

namespace paramd {

grpc::ChannelArguments ChannelSettings() {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : FlowControl()) arguments.SetInt(name, value);
  // Replies are bounded by what a request may ask for, and by the size of the catalog.
  arguments.SetMaxReceiveMessageSize(256 << 20);
  // Pings only during a call, so that a long one notices a shard that has gone silent.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

gpr_timespec ToGrpc(absl::Time deadline) {
  if (deadline == absl::InfiniteFuture()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(
      gpr_now(GPR_CLOCK_MONOTONIC),
      gpr_time_from_micros(absl::ToInt64Microseconds(deadline - Now()), GPR_TIMESPAN));
}

absl::Status FromGrpc(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  const bool cut_off = code == grpc::CANCELLED || code == grpc::UNKNOWN || code == grpc::INTERNAL;
  return {static_cast<absl::StatusCode>(cut_off ? grpc::UNAVAILABLE : code),
          status.error_message()};
}

}  // namespace paramd
