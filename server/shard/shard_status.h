#ifndef PARAMD_SERVER_SHARD_SHARD_STATUS_H_
#define PARAMD_SERVER_SHARD_SHARD_STATUS_H_

#include <string>

#include "absl/status/status.h"
#include "server/shard/shard_core.h"

namespace paramd {

// What a shard says of itself. None of these takes a turn, or waits long for a disk.

v1::ShardStatus StatusOf(const ShardCore& shard, const std::string& job);

// For the leader: all but the fields that are about cuts.
void Report(const ShardCore& shard, const v1::PeerRequest::Report& report, v1::ReportReply& reply);

// RESOURCE_EXHAUSTED if the disk could not take the state that a stop writes.
absl::Status CheckRoomForStop(const ShardCore& shard);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SHARD_STATUS_H_
