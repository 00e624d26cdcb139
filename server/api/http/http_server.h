#ifndef PARAMD_SERVER_API_HTTP_HTTP_SERVER_H_
#define PARAMD_SERVER_API_HTTP_HTTP_SERVER_H_

#include <string>

#include "absl/status/status.h"
#include "proto/net/credentials.h"
#include "server/api/node.h"

namespace paramd {

// Serves the status page and the metrics, until the process ends. It uses the shard's certificate,
// if there is one, and shows each caller the jobs that its token may read. `address` is numeric.
absl::Status ServeHttp(const std::string& address, const Credentials& credentials, Node& node);

}  // namespace paramd

#endif  // PARAMD_SERVER_API_HTTP_HTTP_SERVER_H_
