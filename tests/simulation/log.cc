#include "tests/simulation/log.h"

#include "absl/strings/str_format.h"
#include "spdlog/sinks/callback_sink.h"
#include "spdlog/spdlog.h"

namespace paramd::sim {

void LogTo(Scheduler& scheduler, const std::string& level) {
  const auto print = [&scheduler](const spdlog::details::log_msg& line) {
    absl::PrintF("%11.6f %-9s %s\n", absl::ToDoubleSeconds(scheduler.elapsed()),
                 scheduler.process().name,
                 std::string_view(line.payload.data(), line.payload.size()));
  };
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "", std::make_shared<spdlog::sinks::callback_sink_st>(print)));
  spdlog::set_level(spdlog::level::from_str(level));
}

}  // namespace paramd::sim
