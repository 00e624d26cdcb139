#ifndef PARAMD_CLIENT_INTERNAL_CALLS_COMPRESSOR_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_COMPRESSOR_H_

#include <cstdint>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "client/internal/calls/operands.h"
#include "client/internal/cluster/session.h"
#include "proto/base/mutex.h"

namespace paramd::internal {

// What a tensor's gradients, or its weights, travel as.
v1::Encoding EncodingOf(v1::Encoding wanted, const Spec& spec);

// Checks a push's gradients and, in the same pass, encodes them as the options say. Thread-safe.
class Compressor {
 public:
  explicit Compressor(v1::Encoding wanted) : wanted_(wanted) {}

  // `handles` are by input. An operand that is encoded then has its blocks one after another.
  absl::Status Process(absl::Span<Operand> operands, const Handles& handles, Scratch& scratch);

 private:
  struct Residual {
    uint64_t generation = 0;
    std::vector<std::byte> values;
  };

  const v1::Encoding wanted_;
  Mutex mu_;
  // What 8 bits have left out so far, by name. It goes with the next gradient.
  absl::node_hash_map<std::string, Residual> residuals_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_COMPRESSOR_H_
