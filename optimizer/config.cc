#include "optimizer/config.h"

#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/util/message_differencer.h"
#include "proto/optimizer.pb.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

bool Contains(std::string_view interval, double value) {
  const std::pair<std::string_view, std::string_view> ends =
      absl::StrSplit(interval.substr(1, interval.size() - 2), ',');
  double low = 0;
  double high = 0;
  CHECK(absl::SimpleAtod(ends.first, &low) && absl::SimpleAtod(ends.second, &high)) << interval;
  return (interval.front() == '[' ? value >= low : value > low) &&
         (interval.back() == ']' ? value <= high : value < high);
}

absl::Status CheckMessage(const Message& message, const std::string& prefix) {
  const Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s%d is no field of %s, or holds a value that the field does not have",
                        prefix, unknown.field(0).number(), message.GetTypeName()));
  }
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    const std::string path = absl::StrCat(prefix, field->name());
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      const std::string_view range =
          field->options().HasExtension(v1::range)
              ? std::string_view(field->options().GetExtension(v1::range))
              : "(-inf, inf)";
      RETURN_IF_ERROR(CheckRange(path, reflection.GetDouble(message, field), range));
    }
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
    if (field->is_repeated()) {
      for (int j = 0; j < reflection.FieldSize(message, field); ++j) {
        RETURN_IF_ERROR(CheckMessage(reflection.GetRepeatedMessage(message, field, j),
                                     absl::StrCat(path, "[", j, "].")));
      }
    } else if (reflection.HasField(message, field)) {
      RETURN_IF_ERROR(CheckMessage(reflection.GetMessage(message, field), path + "."));
    }
  }
  return absl::OkStatus();
}

void FillScalar(Message& message, const FieldDescriptor* field) {
  const Reflection& reflection = *message.GetReflection();
  bool zero = false;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_DOUBLE:
      reflection.SetDouble(&message, field, reflection.GetDouble(message, field));
      zero = reflection.GetDouble(message, field) == 0 && field->default_value_double() == 0;
      break;
    case FieldDescriptor::CPPTYPE_BOOL:
      reflection.SetBool(&message, field, reflection.GetBool(message, field));
      zero = !reflection.GetBool(message, field) && !field->default_value_bool();
      break;
    case FieldDescriptor::CPPTYPE_ENUM:
      zero = reflection.GetEnumValue(message, field) == 0;
      break;
    case FieldDescriptor::CPPTYPE_UINT64:
      zero = reflection.GetUInt64(message, field) == 0;
      break;
    default:
      break;
  }
  if (zero) reflection.ClearField(&message, field);
}

}  // namespace

absl::Status CheckRange(std::string_view field, double value, std::string_view range) {
  if (Contains(range, value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %g; it must be in %s", field, value, range));
}

absl::Status CheckRanges(const Message& config) { return CheckMessage(config, ""); }

void FillDefaults(Message& config) {
  const Reflection& reflection = *config.GetReflection();
  for (int i = 0; i < config.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = config.GetDescriptor()->field(i);
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
      if (field->is_repeated()) {
        for (int j = 0; j < reflection.FieldSize(config, field); ++j) {
          FillDefaults(*reflection.MutableRepeatedMessage(&config, field, j));
        }
      } else if (reflection.HasField(config, field)) {
        FillDefaults(*reflection.MutableMessage(&config, field));
      }
    } else if (!field->is_repeated() && field->has_presence()) {
      FillScalar(config, field);
    }
  }
}

std::string Differences(const Message& before, const Message& after) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(before, after);
  }
  return absl::StrJoin(absl::StrSplit(report, '\n', absl::SkipEmpty()), "; ");
}

absl::Status ParseText(std::string_view text, Message& message,
                       google::protobuf::TextFormat::ParseInfoTree* locations) {
  using google::protobuf::io::Tokenizer;
  struct FirstError final : google::protobuf::io::ErrorCollector {
    void RecordError(int line, int column, std::string_view what) override {
      status.Update(absl::InvalidArgumentError(
          absl::StrFormat("line %d, column %d: %s", line + 1, column + 1, what)));
    }
    absl::Status status;
  } errors;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&errors);
  parser.WriteLocationsTo(locations);
  parser.ParseFromString(text, &message);
  // The text format takes 010 for eight, which nobody means in a config.
  google::protobuf::io::ArrayInputStream bytes(text.data(), static_cast<int>(text.size()));
  Tokenizer tokens(&bytes, &errors);
  tokens.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
  tokens.set_allow_f_after_float(true);
  tokens.set_require_space_after_number(false);
  while (errors.status.ok() && tokens.Next()) {
    const Tokenizer::Token& token = tokens.current();
    if (token.type == Tokenizer::TYPE_INTEGER && token.text.size() > 1 && token.text[0] == '0' &&
        absl::ascii_isdigit(token.text[1]))
      errors.RecordError(token.line, token.column, "write " + token.text + " without a leading 0");
  }
  return errors.status;
}

std::string OneLine(const Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  printer.PrintToString(message, &text);
  absl::StripTrailingAsciiWhitespace(&text);
  return text;
}

}  // namespace paramd
