#ifndef PARAMD_SERVER_LOGGING_H_
#define PARAMD_SERVER_LOGGING_H_

#include <functional>
#include <string>

#include "absl/status/status.h"

namespace paramd {

// Sends the daemon's log, and gRPC's, to standard error: as text, or as one JSON object a line.
// Returns a check of whether the log takes lines.
std::function<absl::Status()> StartLogging(const std::string& level, bool json);

}  // namespace paramd

#endif  // PARAMD_SERVER_LOGGING_H_
