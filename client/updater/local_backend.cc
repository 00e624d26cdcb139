#include <deque>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/internal/calls/operands.h"
#include "client/updater/backend.h"
#include "optimizer/local_tensor.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

class LocalBackend final : public Backend {
 public:
  absl::Status Start(absl::Span<const Declared> tensors) override {
    for (const auto& [spec, weights] : tensors) {
      if (spec.is_alias()) {
        LocalTensor* const target = by_name_.at(spec.definition.shares());
        by_name_[spec.name()] = target;
        continue;
      }
      if (spec.expires() || spec.counts())
        return absl::InvalidArgumentError("admit_after and expire_after need an endpoint");
      ASSIGN_OR_RETURN(LocalTensor tensor, LocalTensor::Create(spec, weights.bytes.data()));
      by_name_[spec.name()] = &tensors_.emplace_back(std::move(tensor));
    }
    return absl::OkStatus();
  }

  absl::Status Lookup(const Output& rows) override {
    by_name_.at(rows.name)->ReadRows(rows.ids.value_or(Ids()), rows.values.bytes.data());
    return absl::OkStatus();
  }

  bool SendEarly(const std::vector<Input>& /*gradients*/) override { return false; }
  void AwaitEarly() override {}

  absl::Status Finish(absl::Span<const Input> gradients, uint64_t samples) override {
    scratch_.Reset();
    std::vector<const Spec*> specs;
    specs.reserve(gradients.size());
    for (const Input& gradient : gradients) specs.push_back(&by_name_.at(gradient.name)->spec());
    ASSIGN_OR_RETURN(const std::vector<Operand> operands,
                     MakeOperands(v1::PushRequest::GRADIENT, gradients, specs, {}, scratch_));
    for (const Operand& operand : operands) {
      const Spec& spec = *specs[operand.input];
      RETURN_IF_ERROR(CheckGradient(spec.name(), spec.layout.type, operand.values));
    }
    for (const Operand& operand : operands) {
      by_name_.at(gradients[operand.input].name)
          ->Step(operand.ids == nullptr ? Ids() : operand.ids->ids(), operand.values.data(),
                 operand.norms, samples);
    }
    return absl::OkStatus();
  }

  absl::Status Pause() override { return absl::OkStatus(); }

 private:
  std::deque<LocalTensor> tensors_;
  absl::flat_hash_map<std::string, LocalTensor*> by_name_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<Backend> MakeLocalBackend() { return std::make_unique<LocalBackend>(); }

}  // namespace paramd::internal
