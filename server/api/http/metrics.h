#ifndef PARAMD_SERVER_API_HTTP_METRICS_H_
#define PARAMD_SERVER_API_HTTP_METRICS_H_

#include <string>

#include "proto/admin.pb.h"

namespace paramd {

// One shard's overview in Prometheus's text format. docs/monitoring.md lists the metrics.
std::string FormatMetrics(const v1::Overview& overview);

}  // namespace paramd

#endif  // PARAMD_SERVER_API_HTTP_METRICS_H_
