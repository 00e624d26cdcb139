#ifndef PARAMD_CLIENT_UPDATER_BACKEND_H_
#define PARAMD_CLIENT_UPDATER_BACKEND_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/client.h"
#include "optimizer/spec.h"
#include "proto/updater.pb.h"

namespace paramd::internal {

struct Declared {
  NewTensor ToCreate() const {
    return {spec.definition, spec.needs_values() ? Array(weights.type, weights.bytes) : Array()};
  }

  Spec spec;
  // Empty for a table and for a second name.
  MutableArray weights;
};

// Where an Updater's optimizer runs. It is given only names that are declared, and arrays that fit.
class Backend {
 public:
  virtual ~Backend() = default;

  // Afterwards the dense weights hold their first values.
  virtual absl::Status Start(absl::Span<const Declared> tensors) = 0;
  virtual absl::Status Lookup(const Output& rows) = 0;
  // Offers gradients that need not wait for the batch's end. Returns whether it has taken them.
  virtual bool SendEarly(const std::vector<Input>& gradients) = 0;
  // Waits until those that it has taken are no longer read.
  virtual void AwaitEarly() = 0;
  // Steps on the rest. Afterwards the dense weights are up to date.
  virtual absl::Status Finish(absl::Span<const Input> gradients, uint64_t samples) = 0;

  // Afterwards the cluster has all that this trainer has done, and does not wait for more.
  virtual absl::Status Pause() = 0;
};

std::unique_ptr<Backend> MakeLocalBackend();
std::unique_ptr<Backend> MakeRemoteBackend(Client& client);
std::unique_ptr<Backend> MakeLocalStepsBackend(Client& client,
                                               const v1::UpdaterConfig::LocalSteps& config);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_UPDATER_BACKEND_H_
