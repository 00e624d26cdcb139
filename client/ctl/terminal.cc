#include "client/ctl/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "google/protobuf/json/json.h"
#include "indicators/progress_bar.hpp"
#include "proto/base/environment.h"
#include "proto/base/messages.h"

namespace paramd::ctl {
namespace {

void IdsToText(Json& json) {
  if (!json.is_structured()) return;
  for (const auto& [key, value] : json.items()) {
    const bool is_id = key == "id" || key == "trainer" || key == "checksum" || key == "changes";
    if (is_id && value.is_number()) value = value.dump();
    IdsToText(value);
  }
}

// In characters, of which UTF-8 has one for each byte that does not continue another.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

Json ToJson(const google::protobuf::Message& message) {
  std::string text;
  google::protobuf::json::PrintOptions options;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  google::protobuf::json::MessageToJsonString(message, &text, options).IgnoreError();
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  IdsToText(json);
  return json;
}

std::string Table(const std::vector<Row>& rows) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line.append(row[i]).append(widths[i] - Width(row[i]) + 2, ' ');
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string When(int64_t unix_micros) {
  const absl::Time time = absl::FromUnixMicros(unix_micros);
  const int64_t seconds = std::max<int64_t>(absl::ToInt64Seconds(WallTime() - time), 0);
  std::string age = absl::StrCat(seconds, " s");
  if (seconds >= 120) age = absl::StrCat(seconds / 60, " min");
  if (seconds >= 7200) age = absl::StrCat(seconds / 3600, " h");
  return absl::StrCat(absl::FormatTime("%F %T UTC", time, absl::UTCTimeZone()), " (", age, " ago)");
}

std::string Counted(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

absl::Status Confirm(std::string_view question) {
  std::cerr << question << " [y/N] " << std::flush;
  std::string answer;
  if (!std::getline(std::cin, answer) || isatty(STDIN_FILENO) == 0) std::cerr << "\n";
  answer = absl::AsciiStrToLower(absl::StripAsciiWhitespace(answer));
  if (answer == "y" || answer == "yes") return absl::OkStatus();
  return absl::CancelledError("nothing was changed; answer y, or pass --yes");
}

struct ProgressBar::Bar {
  indicators::ProgressBar drawn{indicators::option::BarWidth(30),
                                indicators::option::Stream(std::cerr)};
  absl::Time next_draw = Now() + absl::Milliseconds(150);  // Short work needs no bar.
  bool visible = false;
};

ProgressBar::ProgressBar() : bar_(std::make_unique<Bar>()) {}

ProgressBar::~ProgressBar() { Clear(); }

void ProgressBar::Clear() {
  if (std::exchange(bar_->visible, false)) std::cerr << "\r\x1b[K" << std::flush;
}

OnProgress ProgressBar::callback() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [&bar = *bar_](std::string_view activity, uint64_t done, uint64_t total) {
    if (Now() < bar.next_draw) return;
    bar.next_draw = Now() + absl::Milliseconds(100);
    bar.visible = true;
    bar.drawn.set_option(indicators::option::PrefixText(absl::StrFormat("%-10s", activity)));
    bar.drawn.set_option(
        indicators::option::PostfixText(absl::StrCat(HumanBytes(done), " of ", HumanBytes(total))));
    // At 100 the bar would end its line, and draw no more.
    bar.drawn.set_progress(std::min<uint64_t>(done * 100 / std::max<uint64_t>(total, 1), 99));
  };
}

}  // namespace paramd::ctl
