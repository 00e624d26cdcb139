#ifndef PARAMD_SERVER_RPC_GRPC_NETWORK_H_
#define PARAMD_SERVER_RPC_GRPC_NETWORK_H_

#include <memory>

#include "proto/credentials.h"
#include "server/cluster/network.h"

namespace paramd {

std::unique_ptr<Network> MakeGrpcNetwork(const Credentials& credentials);

}  // namespace paramd

#endif  // PARAMD_SERVER_RPC_GRPC_NETWORK_H_
