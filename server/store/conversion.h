#ifndef PARAMD_SERVER_STORE_CONVERSION_H_
#define PARAMD_SERVER_STORE_CONVERSION_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/store/tensor.h"

namespace paramd {

// Returns the tensor under a spec that its own is alterable to, as Alteration describes it. That is
// the same tensor if the two store alike, and otherwise a copy. It has taken so many `steps`. Only
// reads may be under way.
absl::StatusOr<std::shared_ptr<Tensor>> Convert(std::shared_ptr<Tensor> tensor, Spec spec,
                                                uint64_t steps);

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_CONVERSION_H_
