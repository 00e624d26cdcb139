#ifndef PARAMD_TESTS_SIMULATION_NETWORK_H_
#define PARAMD_TESTS_SIMULATION_NETWORK_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/internal/cluster/directory.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/dialer.h"
#include "client/internal/pipes/pipe.h"
#include "proto/net/credentials.h"
#include "proto/net/network.h"
#include "tests/simulation/wires.h"

namespace paramd::sim {

// The wires, as the daemon and the client are given them.
class SimulatedNetwork final : public Network {
 public:
  explicit SimulatedNetwork(Wires& wires) : wires_(wires) {}

  std::unique_ptr<Channel> Dial(const std::string& address, const Credentials& credentials,
                                size_t rotation) override;

 private:
  Wires& wires_;
};

// The same for a client, with its pipes.
class SimulatedDialer final : public internal::Dialer {
 public:
  explicit SimulatedDialer(Wires& wires) : wires_(wires), network_(wires) {}

  Network& network() override { return network_; }
  absl::StatusOr<std::unique_ptr<internal::Pipe>> OpenPipe(
      internal::Session& session, const std::shared_ptr<const internal::Map>& map, uint32_t shard,
      absl::Time deadline) override;
  void AwaitPipes(absl::Span<const internal::Pipe* const> pipes, absl::Time until) override;

 private:
  Wires& wires_;
  SimulatedNetwork network_;
};

inline constexpr std::string_view kExchangeMethod = "Paramd/Exchange";

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_NETWORK_H_
