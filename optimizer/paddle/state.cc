// The four state messages differ only in how many arrays they have, so all are read and written as
// the one with the most, AdadeltaOptimizerState.

#include <array>
#include <charconv>
#include <climits>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/unknown_field_set.h"
#include "optimizer/config.h"
#include "optimizer/paddle/messages.h"
#include "proto/base/messages.h"
#include "proto/paddle.pb.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

using google::protobuf::UnknownFieldSet;
using State = paddle::AdadeltaOptimizerState;
using Kind = paddle::OptimizerConfig;

// Not in Paddle's schema, so Paddle skips it. Without it, SGD's and Adagrad's states look alike.
constexpr int kOptimizerField = 1000;

absl::StatusOr<Kind::Optimizer> KindOf(const Spec& spec) {
  const v1::OptimizerConfig& config = spec.definition.optimizer();
  if (!config.has_paddle() || spec.layout.is_table() || config.adam().amsgrad() ||
      (config.has_lr_schedule() && !config.lr_schedule().has_linear())) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quoted(spec.name()), " is not a dense parameter with one of Paddle's configs"));
  }
  if (config.has_sgd()) return Kind::SGD;
  if (config.has_adadelta()) return Kind::Adadelta;
  return config.has_adagrad() ? Kind::Adagrad : Kind::Adam;
}

paddle::TensorProto::DataType DataTypeOf(v1::ElementType type) {
  return type == v1::FLOAT64 ? paddle::TensorProto::PADDLE_ELEMENT_TYPE_FLOAT64
                             : paddle::TensorProto::PADDLE_ELEMENT_TYPE_FLOAT32;
}

bool ParseNumber(std::string_view text, float& value) { return absl::SimpleAtof(text, &value); }
bool ParseNumber(std::string_view text, double& value) { return absl::SimpleAtod(text, &value); }

// `squares` tells that the array holds sums of squares.
template <typename T>
absl::Status ParseArray(const paddle::TensorProto& tensor, const Layout& layout, bool squares,
                        std::vector<std::byte>& out) {
  if (tensor.has_data_type() && tensor.data_type() != DataTypeOf(layout.type)) {
    return absl::InvalidArgumentError(absl::StrCat("it is not of type ", TypeName(layout.type)));
  }
  if (std::cmp_not_equal(tensor.content_size(), layout.elements)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "it has %d elements, and the parameter has %d", tensor.content_size(), layout.elements));
  }
  for (const std::string& text : tensor.content()) {
    T value = 0;
    if (!ParseNumber(text, value) || (squares ? !(value >= 0) : !std::isfinite(value))) {
      return absl::InvalidArgumentError(
          absl::StrCat("it holds ", Quoted(text), ", which is not a ",
                       squares ? "number of 0 or more" : "finite number"));
    }
    const Bytes bytes = AsBytes(absl::MakeConstSpan(&value, 1));
    out.insert(out.end(), bytes.begin(), bytes.end());
  }
  return absl::OkStatus();
}

absl::Status CheckKind(const State& state, Kind::Optimizer kind, size_t arrays) {
  UnknownFieldSet unknown;
  unknown.ParseFromString(state.unknown_fields());
  for (int i = 0; i < unknown.field_count(); ++i) {
    const google::protobuf::UnknownField& field = unknown.field(i);
    if (field.number() != kOptimizerField ||
        field.type() != google::protobuf::UnknownField::TYPE_VARINT) {
      return absl::InvalidArgumentError(
          absl::StrCat("it has an unknown field, number ", field.number()));
    }
    if (std::cmp_not_equal(field.varint(), static_cast<int>(kind))) {
      return absl::InvalidArgumentError(
          absl::StrCat("it is of another optimizer than ", Kind::Optimizer_Name(kind)));
    }
  }
  const std::array present = {state.has_accum_gradient(), state.has_accum_delta(),
                              state.has_update_delta()};
  for (size_t i = 0; i < present.size(); ++i) {
    if (present[i] == (i < arrays)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("it is of another optimizer: this %s keeps %d arrays beside the weights",
                        Kind::Optimizer_Name(kind), arrays));
  }
  return absl::OkStatus();
}

absl::StatusOr<Spec> WithPolicy(const paddle::LrPolicyState& policy, v1::Definition definition) {
  RETURN_IF_ERROR(CheckRange("lr_state.learning_rate", policy.learning_rate(), "[0, inf)"));
  v1::OptimizerConfig& config = *definition.mutable_optimizer();
  if (config.has_sgd()) config.mutable_sgd()->set_lr(policy.learning_rate());
  if (config.has_adadelta()) config.mutable_adadelta()->set_lr(policy.learning_rate());
  if (config.has_adagrad()) config.mutable_adagrad()->set_lr(policy.learning_rate());
  if (config.has_adam()) config.mutable_adam()->set_lr(policy.learning_rate());
  if (config.has_lr_schedule()) {
    RETURN_IF_ERROR(CheckRange("lr_state.lr_decay_a", policy.lr_decay_a(), "[0, inf)"));
    RETURN_IF_ERROR(CheckRange("lr_state.lr_decay_b", policy.lr_decay_b(), "[0, inf)"));
    config.mutable_lr_schedule()->mutable_linear()->set_slope(policy.lr_decay_a());
    config.mutable_lr_schedule()->mutable_linear()->set_floor(policy.lr_decay_b());
  }
  return Spec::Create(std::move(definition));
}

absl::StatusOr<PaddleState> Parse(std::string_view bytes, const Spec& spec) {
  ASSIGN_OR_RETURN(const Kind::Optimizer kind, KindOf(spec));
  State state;
  if (!state.ParseFromString(bytes))
    return absl::InvalidArgumentError("it is not a serialised optimizer state");
  const absl::Span<const Rule::State> arrays = spec.optimizer.states();
  RETURN_IF_ERROR(CheckKind(state, kind, arrays.size()));
  const double step = state.num_sample_passed();
  if (step < 0 || step > 0x1p53 || step != std::trunc(step)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("num_sample_passed is %g; it must be a whole number of 0 or more", step));
  }
  ASSIGN_OR_RETURN(Spec resumed,
                   state.has_lr_state() ? WithPolicy(state.lr_state(), spec.definition) : spec);
  PaddleState parsed{std::move(resumed), static_cast<uint64_t>(step)};
  const std::array tensors = {&state.parameter(), &state.accum_gradient(), &state.accum_delta(),
                              &state.update_delta()};
  for (size_t i = 0; i <= arrays.size(); ++i) {
    const bool squares = kind == Kind::Adam ? i == 2 : kind != Kind::SGD && (i == 1 || i == 2);
    const auto parse = spec.layout.type == v1::FLOAT64 ? ParseArray<double> : ParseArray<float>;
    RETURN_IF_ERROR(Within(absl::StrCat("the tensor in field ", i + 1),
                           parse(*tensors[i], spec.layout, squares, parsed.values)));
  }
  return parsed;
}

void AppendField(int number, std::string_view bytes, std::string& out) {
  using google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> prefix{};
  uint8_t* end = CodedOutputStream::WriteVarint32ToArray((number << 3) | 2, prefix.data());
  end = CodedOutputStream::WriteVarint64ToArray(bytes.size(), end);
  out.append(prefix.data(), end).append(bytes);
}

// Writes the bytes directly: a message would take a string object for each element. Stops once they
// are more than `limit`.
template <typename T>
std::string SerializeArray(Bytes values, size_t limit) {
  paddle::TensorProto head;
  head.set_data_type(DataTypeOf(TypeOf<T>()));
  std::string out = head.SerializeAsString();
  std::array<char, 32> text{};
  for (size_t i = 0; i < values.size() && out.size() <= limit; i += sizeof(T)) {
    const char* end = std::to_chars(text.begin(), text.end(), ReadUnaligned<T>(&values[i])).ptr;
    AppendField(paddle::TensorProto::kContentFieldNumber, {text.data(), end}, out);
  }
  return out;
}

}  // namespace

absl::StatusOr<PaddleState> ParsePaddleState(std::string_view state, const Spec& spec) {
  absl::StatusOr<PaddleState> parsed = Parse(state, spec);
  RETURN_IF_ERROR(Within("the state", parsed.status()));
  return parsed;
}

absl::StatusOr<std::string> SerializePaddleState(const Spec& spec, uint64_t step, Bytes weights,
                                                 Bytes state) {
  ASSIGN_OR_RETURN(const Kind::Optimizer kind, KindOf(spec));
  State rest;
  rest.set_num_sample_passed(static_cast<double>(step));
  rest.mutable_lr_state()->set_learning_rate(spec.optimizer.base_rate());
  if (const v1::Schedule& schedule = spec.definition.optimizer().lr_schedule();
      schedule.has_linear()) {
    rest.mutable_lr_state()->set_lr_decay_a(schedule.linear().slope());
    rest.mutable_lr_state()->set_lr_decay_b(schedule.linear().floor());
  }
  UnknownFieldSet marker;
  marker.AddVarint(kOptimizerField, kind);
  marker.SerializeToString(rest.mutable_unknown_fields());

  const size_t limit = INT_MAX - rest.ByteSizeLong();
  const auto serialize =
      spec.layout.type == v1::FLOAT64 ? SerializeArray<double> : SerializeArray<float>;
  std::string out;
  for (size_t i = 0; i <= spec.optimizer.states().size(); ++i) {
    const Bytes values = i == 0 ? weights : state.subspan((i - 1) * weights.size(), weights.size());
    const std::string tensor = serialize(values, limit - out.size());
    AppendField(static_cast<int>(i + 1), tensor, out);
    if (out.size() > limit)
      return absl::OutOfRangeError(
          "the state would be past INT_MAX bytes, which is the format's limit");
  }
  rest.AppendToString(&out);
  return out;
}

}  // namespace paramd
