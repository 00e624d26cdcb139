#include <algorithm>
#include <set>
#include <utility>

#include "client/client.h"
#include "client/internal/calls/worker.h"
#include "client/updater/backend.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

class RemoteBackend final : public Backend {
 public:
  explicit RemoteBackend(Client& client) : client_(client) {}

  absl::Status Start(absl::Span<const Declared> tensors) override {
    std::vector<NewTensor> created;
    dense_.clear();
    trained_.clear();
    for (const Declared& tensor : tensors) {
      const auto& [spec, weights] = tensor;
      created.push_back(tensor.ToCreate());
      if (spec.has_team()) teams_.insert(spec.name());
      if (weights.bytes.empty()) continue;
      dense_.emplace_back(spec.name(), weights);
      if (spec.optimizer.trainable()) trained_.push_back(dense_.back());
    }
    RETURN_IF_ERROR(client_.Create(created));
    return client_.Pull(dense_);
  }

  absl::Status Lookup(const Output& rows) override { return client_.Pull({rows}); }

  // Only the push: the backward pass may still be reading the weights.
  bool SendEarly(const std::vector<Input>& gradients) override {
    // Trainers need not have the same buckets, so a round's gradients go together.
    if (std::ranges::any_of(gradients,
                            [&](const Input& gradient) { return teams_.contains(gradient.name); }))
      return false;
    sent_early_ = true;
    worker_.Submit(Worker::Call([this, gradients] {
      if (BatchGoesOn()) early_.Update(client_.Push(gradients));
      return absl::OkStatus();
    }));
    return true;
  }

  void AwaitEarly() override { worker_.Drain(); }

  absl::Status Finish(absl::Span<const Input> gradients, uint64_t samples) override {
    AwaitEarly();
    std::vector<Input> all(gradients.begin(), gradients.end());
    if (std::exchange(sent_early_, false) || !all.empty()) {
      // Beside a gradient of the same tensor, this has no effect.
      for (const std::string& name : teams_) all.push_back(Input::Absent(name));
    }
    if (BatchGoesOn()) early_.Update(client_.PushPull(all, trained_, {.samples = samples}));
    absl::Status status = std::exchange(early_, absl::OkStatus());
    if (absl::IsAborted(status) || absl::IsDataLoss(status)) RETURN_IF_ERROR(client_.Pull(dense_));
    return status;
  }

  absl::Status Pause() override { return client_.Pause(); }

 private:
  // After a refused bucket, the rest of the batch is not sent.
  bool BatchGoesOn() const {
    return early_.ok() || (absl::IsResourceExhausted(early_) && Client::WasApplied(early_));
  }

  Client& client_;
  // The SYNC and BOUNDED tensors.
  std::set<std::string> teams_;
  bool sent_early_ = false;
  std::vector<Output> dense_;
  std::vector<Output> trained_;
  // The first error of the batch. The worker has it until it is drained.
  absl::Status early_;
  Worker worker_;
};

}  // namespace

std::unique_ptr<Backend> MakeRemoteBackend(Client& client) {
  return std::make_unique<RemoteBackend>(client);
}

}  // namespace paramd::internal
