// Dense parameters step in the trainer, and meet the cluster every few batches. Tables are too
// large to copy, and step on the shards as usual.

#include <algorithm>
#include <set>

#include "client/updater/backend.h"
#include "optimizer/gradient.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

class LocalStepsBackend final : public Backend {
 public:
  LocalStepsBackend(Client& client, v1::UpdaterConfig::LocalSteps config)
      : client_(client), config_(std::move(config)) {}

  absl::Status Start(absl::Span<const Declared> tensors) override {
    std::vector<Declared> dense;
    std::vector<Declared> tables;
    std::vector<NewTensor> created;
    copies_.clear();
    for (const Declared& tensor : tensors) {
      const Spec& spec = tensor.spec;
      (spec.definition.has_dim() ? tables : dense).push_back(tensor);
      if (spec.definition.has_dim()) continue;
      dense_names_.insert(spec.name());
      created.push_back(tensor.ToCreate());
      if (!tensor.weights.bytes.empty())
        copies_.push_back({spec.name(), tensor.weights, spec.optimizer.trainable()});
    }
    RETURN_IF_ERROR(client_.Create(created));
    RETURN_IF_ERROR(tables_->Start(tables));
    RETURN_IF_ERROR(local_->Start(dense));
    return TakeClustersWeights();
  }

  absl::Status Lookup(const Output& rows) override { return tables_->Lookup(rows); }
  bool SendEarly(const std::vector<Input>& /*gradients*/) override { return false; }
  void AwaitEarly() override {}

  absl::Status Finish(absl::Span<const Input> gradients, uint64_t samples) override {
    std::vector<Input> dense;
    std::vector<Input> rows;
    for (const Input& gradient : gradients) {
      const bool is_dense = dense_names_.contains(gradient.name);
      // A batch is refused whole.
      if (is_dense)
        RETURN_IF_ERROR(CheckGradient(gradient.name, gradient.values.type, gradient.values.bytes));
      (is_dense ? dense : rows).push_back(gradient);
    }
    absl::Status status = tables_->Finish(rows, samples);
    if (status.ok() || absl::IsResourceExhausted(status)) {
      RETURN_IF_ERROR(local_->Finish(dense, samples));
      if (!dense.empty() && ++steps_ >= config_.every()) status.Update(Meet());
    }
    return Recover(status);
  }

  absl::Status Pause() override {
    if (steps_ > 0) RETURN_IF_ERROR(Recover(Meet()));
    return tables_->Pause();
  }

 private:
  struct Copy {
    MutableArray View(std::vector<std::byte>& bytes) const {
      bytes.resize(weights.bytes.size());
      return {weights.type, absl::MakeSpan(bytes)};
    }

    std::string name;
    MutableArray weights;
    bool trainable = false;
    // The cluster's weights, as last seen, and what is to be added to them.
    std::vector<std::byte> center;
    std::vector<std::byte> change;
  };

  absl::Status PullCenters() {
    std::vector<Output> centers;
    centers.reserve(copies_.size());
    for (Copy& copy : copies_) centers.emplace_back(copy.name, copy.View(copy.change));
    RETURN_IF_ERROR(client_.Pull(centers));  // A failure can leave its outputs half written.
    for (Copy& copy : copies_) copy.center.swap(copy.change);
    return absl::OkStatus();
  }

  absl::Status TakeClustersWeights() {
    RETURN_IF_ERROR(PullCenters());
    for (Copy& copy : copies_) std::ranges::copy(copy.center, copy.weights.bytes.begin());
    steps_ = 0;
    return absl::OkStatus();
  }

  absl::Status Recover(absl::Status status) {
    if (absl::IsAborted(status) || absl::IsDataLoss(status)) RETURN_IF_ERROR(TakeClustersWeights());
    return status;
  }

  absl::Status Meet() {
    const bool elastic = config_.elastic() > 0;
    const double share = elastic ? config_.elastic() : 1;
    if (elastic) RETURN_IF_ERROR(PullCenters());
    std::vector<Input> changes;
    for (Copy& copy : copies_) {
      if (!copy.trainable) continue;
      const v1::ElementType type = copy.weights.type;
      std::vector<std::byte> difference(copy.weights.bytes.begin(), copy.weights.bytes.end());
      AddScaled(type, -1, copy.center, difference.data());
      RETURN_IF_ERROR(CheckGradient(copy.name, type, difference));
      copy.change.assign(difference.size(), std::byte{0});
      AddScaled(type, share, difference, copy.change.data());
      changes.emplace_back(copy.name, Array(type, copy.change));
    }
    absl::Status status = client_.Add(changes);
    // A push that has timed out is kept by the client, and must not be counted again.
    if (!status.ok() && !Client::IsKept(status)) return status;
    for (Copy& copy : copies_) {
      if (copy.trainable)
        AddScaled(copy.weights.type, elastic ? -1 : 1, copy.change,
                  elastic ? copy.weights.bytes.data() : copy.center.data());
    }
    steps_ = 0;
    return elastic || !status.ok() ? status : TakeClustersWeights();
  }

  Client& client_;
  const v1::UpdaterConfig::LocalSteps config_;
  const std::unique_ptr<Backend> local_ = MakeLocalBackend();
  const std::unique_ptr<Backend> tables_ = MakeRemoteBackend(client_);
  std::set<std::string> dense_names_;
  std::vector<Copy> copies_;
  // Since it last met the cluster.
  uint64_t steps_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeLocalStepsBackend(Client& client,
                                               const v1::UpdaterConfig::LocalSteps& config) {
  return std::make_unique<LocalStepsBackend>(client, config);
}

}  // namespace paramd::internal
