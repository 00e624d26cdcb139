#ifndef PARAMD_CLIENT_OPTIONS_H_
#define PARAMD_CLIENT_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "proto/limits.h"
#include "proto/paramd.pb.h"

namespace paramd {

namespace internal {
class Dialer;
}

// How pushes and pulls travel. Everything else goes by gRPC.
enum class Transport : uint8_t {
  kAuto,  // Shared memory to a shard on this host, and else as kTcp.
  kTcp,   // A bare TCP connection. Under TLS, or through a proxy that knows only gRPC, as kGrpc.
  kGrpc,
};

struct ClientOptions {
  std::string job{kDefaultJob};
  // Names this trainer in errors, logs and snapshots. By default "HOST:PID".
  std::string name;
  // A directory with ca.crt for TLS, a token, and tls.crt and tls.key for mutual TLS. By default
  // the one that PARAMD_CREDENTIALS names, if any.
  std::optional<std::string> credentials;

  // Which of the job's trainers this is. Rounds sum gradients in the order of their ranks, which
  // makes a run reproducible, and records are kept by rank.
  std::optional<uint32_t> rank;
  // How many trainers the first round waits for, if a tensor's mode does not say.
  uint32_t trainers = 1;

  // How long a call tries, through restarts, broken connections and waits for other trainers,
  // before DEADLINE_EXCEEDED.
  absl::Duration timeout = absl::Minutes(10);
  // How long Connect waits for the cluster to come up.
  absl::Duration connect_timeout = absl::Seconds(30);
  Transport transport = Transport::kAuto;
  // What the gradients and the weights of trainable float32 tensors travel as. The shards keep
  // float32. Under INT8, what rounding leaves out goes with the next push, and tables use BFLOAT16.
  v1::Encoding gradient_encoding = v1::PLAIN;
  v1::Encoding weight_encoding = v1::PLAIN;

  // Gets the client's few log lines. By default they go to standard error.
  std::function<void(std::string_view line)> log;
  // Is asked every 50 ms or so while a call waits, on the thread that waits. If it returns true,
  // the call ends as at its deadline.
  std::function<bool()> interrupted;
  // For paramd's own simulation, which puts its network in the place of the real one.
  internal::Dialer* dialer = nullptr;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_OPTIONS_H_
