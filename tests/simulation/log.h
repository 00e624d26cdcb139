#ifndef PARAMD_TESTS_SIMULATION_LOG_H_
#define PARAMD_TESTS_SIMULATION_LOG_H_

#include <string>

#include "tests/simulation/scheduler.h"

namespace paramd::sim {

// Has the daemons' and clients' log go to standard output, with the virtual time and the process.
// `level` is one of spdlog's, such as "off", "info" or "debug".
void LogTo(Scheduler& scheduler, const std::string& level);

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_LOG_H_
