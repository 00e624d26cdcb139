#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_SURVEY_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_SURVEY_H_

#include <vector>

#include "client/internal/cluster/directory.h"
#include "proto/admin.pb.h"
#include "proto/net/credentials.h"

namespace paramd::internal {

// How long a process has to answer a call for its status.
inline constexpr absl::Duration kStatusTimeout = absl::Seconds(2);

// The status of each shard, starting from that of any process. In a pool, that process may have
// been cut off and replaced, so the newest map that any of them knows says who is asked.
std::vector<v1::ShardStatus> Survey(v1::ShardStatus first, const v1::StatusRequest& request,
                                    Directory& directory);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_SURVEY_H_
