// Paddle's configs and states in paramd's terms, for the C API and for the client alike.

#ifndef PARAMD_OPTIMIZER_PADDLE_MESSAGES_H_
#define PARAMD_OPTIMIZER_PADDLE_MESSAGES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "optimizer/spec.h"
#include "proto/base/bytes.h"
#include "proto/optimizer.pb.h"

namespace paramd {

// Takes a serialised paddle.OptimizerConfig. An error names Paddle's field and its range.
absl::StatusOr<v1::OptimizerConfig> FromPaddleConfig(std::string_view config);

struct PaddleState {
  // The spec that it was read for, with the state's rate policy.
  Spec spec;
  uint64_t step = 0;
  // The weights, then each array of optimizer state.
  std::vector<std::byte> values;
};

// Reads a serialised state for a dense parameter whose optimizer came from FromPaddleConfig.
absl::StatusOr<PaddleState> ParsePaddleState(std::string_view state, const Spec& spec);

// The reverse. Every number is the shortest text that reads back exactly.
absl::StatusOr<std::string> SerializePaddleState(const Spec& spec, uint64_t step, Bytes weights,
                                                 Bytes state);

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_PADDLE_MESSAGES_H_
