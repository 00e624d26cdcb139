#ifndef PARAMD_CLIENT_PYTHON_CALL_H_
#define PARAMD_CLIENT_PYTHON_CALL_H_

#include <nanobind/nanobind.h>

#include <deque>
#include <future>
#include <memory>
#include <vector>

#include "client/client.h"
#include "client/python/arrays.h"

namespace paramd::python {

// The arguments of one push or pull, as the C++ client takes them. Needs the GIL.
//
// An input is an array, a pair of ids and rows, or None for an absent gradient. An output is an
// array to fill, None for a new one, or a pair of ids and either of those.
class Call {
 public:
  Call(std::shared_ptr<Client> client, const nb::dict& given_inputs, const nb::dict& given_outputs,
       bool with_state = false);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  // Waits for an asynchronous call, which still uses the arrays.
  ~Call();

  // Takes one rate, one for each of some names, or None.
  void SetOptions(nb::handle lr, uint64_t samples, nb::handle record);

  // Throws the call's error. Otherwise returns the outputs by name, and the stale gradients.
  nb::tuple Finish(const absl::Status& status);

  void Start();
  bool Done() const;
  nb::tuple Await();

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  PushOptions options;

 private:
  // False if a shape does not fit, and the definitions are not `fresh`.
  bool Bind(const nb::dict& given_inputs, const nb::dict& given_outputs, bool fresh);

  const std::shared_ptr<Client> client_;
  // The arrays have optimizer state after the weights, and those of dense parameters are flat.
  const bool with_state_;
  Arrays arrays_;
  nb::dict results_;
  std::vector<StaleGradient> stale_;
  std::shared_future<absl::Status> future_;
};

}  // namespace paramd::python

#endif  // PARAMD_CLIENT_PYTHON_CALL_H_
