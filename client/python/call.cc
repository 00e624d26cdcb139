#include "client/python/call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/python/errors.h"
#include "proto/base/messages.h"

namespace paramd::python {
namespace {

// The shape of the values that go with these ids, or of the whole parameter.
Shape ShapeFor(const v1::Definition& definition, Shape of_ids) {
  if (!definition.has_dim()) return {definition.shape().begin(), definition.shape().end()};
  of_ids.push_back(definition.dim());
  return of_ids;
}

// The C++ client counts the elements. A transposed array has as many, so the shape counts too,
// unless the array is flat, or has a row for each id.
bool Matches(const Shape& given, const Shape& wanted, bool is_table) {
  return given == wanted || given.size() <= 1 ||
         (is_table && given.size() == 2 && given[1] == wanted.back());
}

// float() would also read text, in Python's own way.
double Rate(nb::handle lr) {
  const double rate = PyFloat_AsDouble(lr.ptr());
  if (rate != -1 || PyErr_Occurred() == nullptr) return rate;
  PyErr_Clear();
  Check(absl::InvalidArgumentError(absl::StrFormat(
      "lr must be a number or a dict of numbers, not %s", nb::inst_name(lr).c_str())));
  return 0;
}

}  // namespace

Call::Call(std::shared_ptr<Client> client, const nb::dict& given_inputs,
           const nb::dict& given_outputs, bool with_state)
    : client_(std::move(client)), with_state_(with_state) {
  options.stale = &stale_;
  if (!Bind(given_inputs, given_outputs, /*fresh=*/false))
    Bind(given_inputs, given_outputs, /*fresh=*/true);
  for (Input& input : inputs) input.with_state = with_state;
  for (Output& output : outputs) output.with_state = with_state;
}

Call::~Call() {
  if (!future_.valid() || !Client::CheckProcess().ok()) return;
  const nb::gil_scoped_release release;
  future_.wait();
}

bool Call::Bind(const nb::dict& given_inputs, const nb::dict& given_outputs, bool fresh) {
  // Copies, because other threads can run meanwhile.
  std::vector<std::pair<nb::object, nb::object>> items;
  std::vector<std::string_view> names;
  items.reserve(given_inputs.size() + given_outputs.size());
  names.reserve(items.capacity());
  const size_t input_count = given_inputs.size();
  for (const nb::dict* given : {&given_inputs, &given_outputs}) {
    for (const auto [name, value] : *given) {
      if (!nb::try_cast(name, names.emplace_back()))
        throw nb::type_error("a tensor's name must be a str");
      items.emplace_back(nb::borrow(name), nb::borrow(value));
    }
  }
  const auto definitions = Unlocked([&] { return client_->Definitions(names, fresh); });
  inputs.clear();
  outputs.clear();
  inputs.reserve(input_count);
  outputs.reserve(items.size() - input_count);
  arrays_ = {};
  for (size_t i = 0; i < items.size(); ++i) {
    const v1::Definition& definition = *definitions[i];
    nb::object value = std::move(items[i].second);
    std::optional<Ids> ids;
    Shape shape;
    if (PyTuple_Check(value.ptr()) != 0) {
      if (nb::len(value) != 2) throw nb::type_error("a tuple must be a pair of ids and rows");
      ids = arrays_.ReadIds(value[0], shape);
      value = nb::object(value[1]);
    }
    if (with_state_) {
      shape.push_back(static_cast<intptr_t>(
          Unlocked([&] { return client_->StateSize(std::string(names[i])); })));
    } else {
      shape = ShapeFor(definition, shape);
    }
    const Shape wanted = shape;
    if (i >= input_count) {
      outputs.emplace_back(std::string(names[i]), arrays_.Write(value, definition.type(), shape))
          .ids = ids;
      results_[items[i].first] = value;
    } else if (value.is_none()) {
      inputs.push_back(Input::Absent(std::string(names[i])));
    } else {
      inputs.emplace_back(std::string(names[i]), arrays_.Read(value, definition.type(), shape))
          .ids = ids;
    }
    if (ids.has_value() != definition.has_dim() || Matches(shape, wanted, ids.has_value()))
      continue;
    if (!fresh) return false;
    Check(absl::InvalidArgumentError(absl::StrFormat(
        "an array of shape [%s] was given for %s, which needs [%s]", absl::StrJoin(shape, ", "),
        Quoted(names[i]), absl::StrJoin(wanted, ", "))));
  }
  return true;
}

void Call::SetOptions(nb::handle lr, uint64_t samples, nb::handle record) {
  options.samples = samples;
  if (!record.is_none()) {
    if (PyObject_CheckBuffer(record.ptr()) == 0) {
      Check(absl::InvalidArgumentError(
          absl::StrFormat("record must be bytes, not %s; text has an encode method",
                          nb::inst_name(record).c_str())));
    }
    const nb::bytes bytes(record);
    options.record.emplace(bytes.c_str(), bytes.size());
  }
  if (!nb::isinstance<nb::dict>(lr)) {
    if (!lr.is_none()) options.lr = Rate(lr);
    return;
  }
  size_t used = 0;
  for (Input& input : inputs) {
    PyObject* rate = PyDict_GetItemString(lr.ptr(), input.name.c_str());
    if (rate != nullptr) input.lr = Rate(rate);
    used += rate != nullptr ? 1 : 0;
  }
  if (used == nb::len(lr)) return;
  // One dictionary can serve pushes of different tensors, so only a name that the job lacks is
  // wrong.
  std::vector<std::string_view> names;
  const auto rates = nb::steal<nb::dict>(PyDict_Copy(lr.ptr()));
  for (const auto [name, rate] : rates) {
    if (!nb::try_cast(name, names.emplace_back()))
      throw nb::type_error("a tensor's name must be a str");
  }
  Unlocked([&] {
    const absl::Status known = client_->Definitions(names).status();
    return absl::IsNotFound(known)
               ? absl::InvalidArgumentError(absl::StrCat("lr: ", known.message()))
               : known;
  });
}

nb::tuple Call::Finish(const absl::Status& status) {
  // Such a push was applied, and its outputs were read.
  if (PyErr_Occurred() == nullptr &&
      (status.ok() || (absl::IsResourceExhausted(status) && Client::WasApplied(status))))
    arrays_.Store();
  Check(status);
  nb::list stale;
  for (const StaleGradient& gradient : stale_)
    stale.append(nb::make_tuple(gradient.name, gradient.staleness, gradient.damping));
  return nb::make_tuple(results_, stale);
}

void Call::Start() { future_ = client_->PushPullAsync(inputs, outputs, options).share(); }

bool Call::Done() const {
  return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

nb::tuple Call::Await() {
  Check(Client::CheckProcess());
  Unlocked([&] {
    while (future_.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready &&
           !Interrupted()) {
    }
    return absl::OkStatus();
  });
  return Finish(future_.get());
}

}  // namespace paramd::python
