#include "client/python/errors.h"

#include <nanobind/stl/string_view.h>

#include <regex>
#include "absl/strings/ascii.h"
#include "client/client.h"
#include "google/protobuf/json/json.h"

namespace paramd::python {
namespace {

uint64_t main_thread = 0;

}  // namespace

void Check(const absl::Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status.ok()) return;
  const nb::bytes message(status.message().data(), status.message().size());
  const nb::object error =
      nb::module_::import_("paramd._errors")
          .attr("from_status")(static_cast<int>(status.code()), message, Client::IsKept(status),
                               Client::WasApplied(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void NoteMainThread() {
  main_thread =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

bool Interrupted() {
  if (PyThread_get_thread_ident() != main_thread) return false;
  const nb::gil_scoped_acquire acquire;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

void FromJson(std::string_view text, google::protobuf::Message& message) {
  const absl::Status parsed = google::protobuf::json::JsonStringToMessage(text, &message);
  if (parsed.ok()) return;
  // The cause follows an offset in JSON that the user has never seen. Its spacing is random.
  std::string cause(parsed.message());
  absl::RemoveExtraAsciiWhitespace(&cause);
  Check(absl::InvalidArgumentError(std::regex_replace(
      cause, std::regex(R"(^invalid JSON.*?\(offset \d+\): )"), "an argument is mistaken: ")));
}

std::string ToJson(const google::protobuf::Message& message) {
  std::string text;
  Check(google::protobuf::json::MessageToJsonString(
      message, &text,
      {.always_print_fields_with_no_presence = true, .preserve_proto_field_names = true}));
  return text;
}

}  // namespace paramd::python
