#ifndef PARAMD_PROTO_BASE_PARALLEL_H_
#define PARAMD_PROTO_BASE_PARALLEL_H_

#include <cstddef>

#include "absl/functional/function_ref.h"

namespace paramd {

// Calls `work(i)` for each i below `count`. If that comes to enough `bytes`, and the process's
// helper threads are free, they take a share.
void ParallelFor(size_t count, size_t bytes, absl::FunctionRef<void(size_t)> work);

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_PARALLEL_H_
