// Statuses as Python exceptions, messages as JSON, and waiting without the GIL.

#ifndef PARAMD_CLIENT_PYTHON_ERRORS_H_
#define PARAMD_CLIENT_PYTHON_ERRORS_H_

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

namespace paramd::python {

namespace nb = nanobind;

// Throws what a signal handler has raised meanwhile, or else the status, unless it is OK.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs `work` without the GIL, and checks its result.
template <typename Work>
auto Unlocked(const Work& work) {
  return Check([&] {
    const nb::gil_scoped_release release;
    return work();
  }());
}

// Runs signal handlers, if this is the main thread. True once one has raised. Needs no GIL.
bool Interrupted();
void NoteMainThread();

void FromJson(std::string_view text, google::protobuf::Message& message);
std::string ToJson(const google::protobuf::Message& message);

}  // namespace paramd::python

#endif  // PARAMD_CLIENT_PYTHON_ERRORS_H_
