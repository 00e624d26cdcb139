#ifndef PARAMD_SERVER_RPC_GRPC_NETWORK_H_
#define PARAMD_SERVER_RPC_GRPC_NETWORK_H_

#include <memory>
#include <string>
#include <vector>

#include "proto/credentials.h"
#include "server/cluster/network.h"

namespace paramd {

// Reaches the shards at these addresses.
std::unique_ptr<Network> MakeGrpcNetwork(const std::vector<std::string>& addresses,
                                         const Credentials& credentials);

}  // namespace paramd

#endif  // PARAMD_SERVER_RPC_GRPC_NETWORK_H_
