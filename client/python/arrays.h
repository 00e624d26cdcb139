// NumPy arrays as the client's views. Whatever is not laid out as the client needs it goes through
// paramd._arrays first.

#ifndef PARAMD_CLIENT_PYTHON_ARRAYS_H_
#define PARAMD_CLIENT_PYTHON_ARRAYS_H_

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/tensors.h"

namespace paramd::python {

namespace nb = nanobind;

using Shape = absl::InlinedVector<intptr_t, 6>;

void ImportNumpy();

// Keeps arrays alive for as long as their views are in use. Needs the GIL.
class Arrays {
 public:
  // Its shape goes to `shape`.
  Array Read(nb::handle given, v1::ElementType type, Shape& shape);
  Ids ReadIds(nb::handle given, Shape& shape);
  // If `given` is None, it becomes a new array of `shape`. Otherwise its shape goes to `shape`.
  MutableArray Write(nb::object& given, v1::ElementType type, Shape& shape);

  // Fills the outputs that could not be written in place.
  void Store();

 private:
  std::vector<nb::object> kept_;
  // An array, and the caller's own.
  std::vector<std::pair<nb::object, nb::object>> staged_;
};

}  // namespace paramd::python

#endif  // PARAMD_CLIENT_PYTHON_ARRAYS_H_
