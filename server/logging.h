#ifndef PARAMD_SERVER_LOGGING_H_
#define PARAMD_SERVER_LOGGING_H_

#include <string>

namespace paramd {

// Sends the daemon's log, and gRPC's, to standard error: as text, or as one JSON object a line.
void StartLogging(const std::string& level, bool json);

}  // namespace paramd

#endif  // PARAMD_SERVER_LOGGING_H_
