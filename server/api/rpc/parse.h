#ifndef PARAMD_SERVER_API_RPC_PARSE_H_
#define PARAMD_SERVER_API_RPC_PARSE_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"

namespace paramd {

// Empties `bytes` into `request`. Left to itself, gRPC would answer a malformed request with a bare
// INTERNAL, or end its stream without a word. And it would parse 64 MiB of empty submessages into
// gigabytes.
absl::Status ParseRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& request);

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_PARSE_H_
