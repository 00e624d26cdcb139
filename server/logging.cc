#include "server/logging.h"

#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/escaping.h"
#include "absl/time/time.h"
#include "server/runtime/bounded_calls.h"
#include "spdlog/details/log_msg_buffer.h"
#include "spdlog/sinks/stdout_color_sinks.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const spdlog::string_view_t level = spdlog::level::to_string_view(message.level);
    const nlohmann::ordered_json line = {
        {"time",
         absl::FormatTime("%FT%H:%M:%E3SZ", absl::FromChrono(message.time), absl::UTCTimeZone())},
        {"level", std::string(level.begin(), level.end())},
        {"message", std::string(message.payload.begin(), message.payload.end())}};
    out.append(line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

// Standard error can be a pipe that nobody reads, or a file on a disk that hangs. Lines are then
// dropped, because threads log while they hold locks.
class BoundedSink final : public spdlog::sinks::sink {
 public:
  void log(const spdlog::details::log_msg& message) override {
    Write([line = spdlog::details::log_msg_buffer(message)](spdlog::sinks::sink& out) {
      out.log(line);
    }).IgnoreError();
  }
  // Each line has been flushed already.
  void flush() override {}
  void set_pattern(const std::string& pattern) override { out_->set_pattern(pattern); }
  void set_formatter(std::unique_ptr<spdlog::formatter> formatter) override {
    out_->set_formatter(std::move(formatter));
  }

  template <typename Writer>
  absl::Status Write(Writer write) {
    return calls_.Run("a write", [out = out_, write = std::move(write)] {
      write(*out);
      return absl::OkStatus();
    });
  }

 private:
  const spdlog::sink_ptr out_ = std::make_shared<spdlog::sinks::stderr_color_sink_mt>();
  BoundedCalls calls_{"standard error", absl::Milliseconds(500)};
};

// gRPC logs every failed handshake, with text that the other end has chosen.
class GrpcSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::debug, spdlog::level::warn,
                                    spdlog::level::critical};
    spdlog::log(kLevels[static_cast<int>(entry.log_severity())], "{}: {}", entry.source_basename(),
                absl::CHexEscape(entry.text_message()));
  }
};

}  // namespace

std::function<absl::Status()> StartLogging(const std::string& level, bool json) {
  const auto out = std::make_shared<BoundedSink>();
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("", out));
  spdlog::set_level(spdlog::level::from_str(level));
  if (json) spdlog::set_formatter(std::make_unique<JsonFormatter>());
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  static absl::NoDestructor<GrpcSink> sink;
  absl::AddLogSink(sink.get());
  return [out] { return out->Write([](spdlog::sinks::sink& /*out*/) {}); };
}

}  // namespace paramd
