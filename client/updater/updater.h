// One interface for a training loop, whether the optimizer runs in its own process or on the
// shards. The config's `endpoint` chooses, and one trainer gets the same bits either way.
//
//   ASSIGN_OR_RETURN(Updater updater, Updater::Open(config));
//   RETURN_IF_ERROR(updater.AddParameter("w", {10}, weights));
//   RETURN_IF_ERROR(updater.Start());
//   for (...) {
//     RETURN_IF_ERROR(updater.Update("w", gradient));
//     RETURN_IF_ERROR(updater.FinishBatch(batch_size));  // `weights` now holds the new values.
//   }

#ifndef PARAMD_CLIENT_UPDATER_UPDATER_H_
#define PARAMD_CLIENT_UPDATER_UPDATER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/optimizers.h"
#include "client/tensors.h"
#include "client/updater/config.h"

namespace paramd {

// Not thread-safe. Errors are those of Client.
class Updater {
 public:
  static absl::StatusOr<Updater> Open(const v1::UpdaterConfig& config);

  Updater(Updater&& other) noexcept;
  Updater& operator=(Updater&& other) noexcept;
  ~Updater();

  // Declare every tensor, then Start.

  // The updater keeps `weights` up to date, so they must outlive it, and only it may write them.
  // They are the first values, unless there is an initializer or the cluster has the parameter.
  absl::Status AddParameter(const std::string& name, const std::vector<uint64_t>& shape,
                            MutableArray weights,
                            std::optional<v1::Initializer> init = std::nullopt);
  absl::Status AddTable(const std::string& name, uint32_t dim,
                        std::optional<v1::Initializer> init = std::nullopt,
                        v1::ElementType type = v1::FLOAT32);
  // Gives a declared tensor a second name. Gradients under both are summed.
  absl::Status Share(const std::string& name, const std::string& target);
  absl::Status Start();

  // False for a tensor that the config freezes, which refuses gradients.
  bool IsTrainable(const std::string& name) const;

  absl::Status Lookup(std::string table, Ids ids, MutableArray rows);

  // Hands over a gradient, once for each name and batch. Its memory must stay as it is until
  // FinishBatch or DropBatch returns. No weights change before then.
  absl::Status Update(std::string name, Array gradient) {
    return Take({std::move(name), gradient});
  }
  absl::Status Update(std::string name, Ids ids, Array gradients) {
    return Take({std::move(name), ids, gradients});
  }
  template <typename T>
  absl::Status Update(std::string name, std::vector<T>&& temporary) = delete;
  template <typename T>
  absl::Status Update(std::string name, Ids ids, std::vector<T>&& temporary) = delete;

  // Steps the tensors that have a gradient. The batch is over even if this fails. After ABORTED or
  // DATA_LOSS the weights are the cluster's present ones, and the loop can go on.
  absl::Status FinishBatch(uint64_t samples = 1);

  // Ends the batch without the gradients that have not yet been sent.
  absl::Status DropBatch();

  // Between batches, before an evaluation and at the end: hands over any local steps, and lets
  // other trainers go on without this one until its next batch.
  absl::Status Pause();

  // Puts the running average in place of the dense weights, for evaluation, and back. Between the
  // two, gradients are refused.
  absl::Status SwapInAverage();
  absl::Status SwapBack();

 private:
  struct State;

  explicit Updater(std::unique_ptr<State> state);
  absl::Status Take(Input gradient);
  absl::Status Queue(Input gradient);

  std::unique_ptr<State> state_;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_UPDATER_UPDATER_H_
