#ifndef PARAMD_SERVER_API_RPC_EXCHANGE_STREAM_H_
#define PARAMD_SERVER_API_RPC_EXCHANGE_STREAM_H_

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/base/cords.h"
#include "server/api/node.h"
#include "server/api/rpc/capacity.h"

namespace paramd {

// One gRPC stream of the method Exchange.
class ExchangeStream {
 public:
  using Messages = grpc::ServerReaderWriter<v1::Values, grpc::ByteBuffer>;

  ExchangeStream(Node& node, Capacity& capacity, Call call, grpc::ServerContext& context,
                 Messages& messages)
      : node_(node),
        capacity_(capacity),
        call_(std::move(call)),
        context_(context),
        messages_(messages) {}

  // Answers requests until the stream ends, or one is refused. The client may send `window_bytes`
  // ahead.
  absl::Status Run(uint64_t window_bytes);

 private:
  // Whether there was a request to read.
  bool Read(grpc::ByteBuffer& bytes);
  absl::Status Answer(grpc::ByteBuffer& bytes);
  absl::Status TakeRoom(const v1::ExchangeRequest::Room& wanted);
  void GiveRoomBack();

  Node& node_;
  Capacity& capacity_;
  Call call_;
  grpc::ServerContext& context_;
  Messages& messages_;
  const Buffer block_{size_t{128} << 10};
  // For the request that has been announced, and for its reply.
  Throttle::Lease room_;
  uint64_t room_bytes_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_API_RPC_EXCHANGE_STREAM_H_
