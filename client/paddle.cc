#include "client/paddle.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "optimizer/paddle/messages.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd {

absl::Status CreateFromPaddle(Client& client, const std::string& name, std::string_view config,
                              Array weights, std::string_view state) {
  ASSIGN_OR_RETURN(v1::OptimizerConfig optimizer, FromPaddleConfig(config));
  const NewTensor tensor =
      Parameter(name, {weights.bytes.size() / SizeOf(weights.type)}, weights, std::move(optimizer));
  if (state.empty()) return client.Create(tensor);
  ASSIGN_OR_RETURN(const Spec spec, Spec::Create(tensor.definition));
  ASSIGN_OR_RETURN(const PaddleState resumed, ParsePaddleState(state, spec));
  const Bytes values = resumed.values;
  RETURN_IF_ERROR(client.Create(
      {resumed.spec.definition, {weights.type, values.subspan(0, weights.bytes.size())}}));
  return client.AssignState(name, {weights.type, values}, resumed.step);
}

absl::StatusOr<std::string> GetPaddleState(Client& client, const std::string& name) {
  ASSIGN_OR_RETURN(const v1::TensorInfo info, client.Describe(name));
  if (info.has_lr()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "an operator has set the rate of ", Quoted(name), ", which a Paddle state cannot say"));
  }
  ASSIGN_OR_RETURN(const Spec spec, Spec::Create(info.definition()));
  std::vector<std::byte> values(spec.StoredBytes(spec.layout.elements));
  RETURN_IF_ERROR(client.PullState(name, {spec.layout.type, absl::MakeSpan(values)}));
  ASSIGN_OR_RETURN(const v1::TensorInfo after, client.Describe(name));
  if (after.step() != info.step() || after.generation() != info.generation()) {
    return absl::AbortedError(
        absl::StrCat(Quoted(name), " changed while it was read; stop its trainers first"));
  }
  const size_t weight_bytes = spec.layout.elements * spec.layout.element_bytes;
  return SerializePaddleState(spec, info.step(), Bytes(values).first(weight_bytes),
                              Bytes(values).subspan(weight_bytes));
}

}  // namespace paramd
