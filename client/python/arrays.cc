#include "client/python/arrays.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <numpy/arrayobject.h>

namespace paramd::python {
namespace {

// In the order of v1::ElementType.
constexpr std::array kNumpyTypes = {NPY_FLOAT32, NPY_FLOAT64, NPY_INT32,
                                    NPY_UINT32,  NPY_INT64,   NPY_UINT64};

PyArrayObject* AsArray(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

bool Fits(nb::handle given, v1::ElementType type, int flags) {
  return PyArray_Check(given.ptr()) && PyArray_TYPE(AsArray(given)) == kNumpyTypes[type] &&
         PyArray_CHKFLAGS(AsArray(given), flags) && PyArray_ISNOTSWAPPED(AsArray(given));
}

MutableBytes BytesOf(nb::handle array, Shape& shape) {
  shape.assign(PyArray_DIMS(AsArray(array)),
               PyArray_DIMS(AsArray(array)) + PyArray_NDIM(AsArray(array)));
  size_t bytes = PyArray_ITEMSIZE(AsArray(array));
  for (const intptr_t extent : shape) bytes *= extent;
  return {static_cast<std::byte*>(PyArray_DATA(AsArray(array))), bytes};
}

nb::object Helper(const char* name) {
  static const nb::handle kModule = nb::module_::import_("paramd._arrays").release();
  return kModule.attr(name);
}

}  // namespace

void ImportNumpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

Array Arrays::Read(nb::handle given, v1::ElementType type, Shape& shape) {
  kept_.push_back(Fits(given, type, NPY_ARRAY_CARRAY_RO) ? nb::borrow(given)
                                                         : Helper("values")(given, TypeName(type)));
  return {type, BytesOf(kept_.back(), shape)};
}

Ids Arrays::ReadIds(nb::handle given, Shape& shape) {
  const bool fits =
      Fits(given, v1::INT64, NPY_ARRAY_CARRAY_RO) || Fits(given, v1::UINT64, NPY_ARRAY_CARRAY_RO);
  kept_.push_back(fits ? nb::borrow(given) : Helper("ids")(given));
  const Bytes bytes = BytesOf(kept_.back(), shape);
  return {reinterpret_cast<const uint64_t*>(bytes.data()), bytes.size() / sizeof(uint64_t)};
}

MutableArray Arrays::Write(nb::object& given, v1::ElementType type, Shape& shape) {
  if (given.is_none())
    given = nb::steal(
        PyArray_SimpleNew(static_cast<int>(shape.size()), shape.data(), kNumpyTypes[type]));
  if (!given.is_valid()) throw nb::python_error();
  if (Fits(given, type, NPY_ARRAY_CARRAY)) {
    kept_.push_back(given);
  } else {
    const auto [array, in_place] =
        nb::cast<std::pair<nb::object, bool>>(Helper("writable")(given, TypeName(type)));
    kept_.push_back(array);
    if (!in_place) staged_.emplace_back(array, given);
  }
  return {type, BytesOf(kept_.back(), shape)};
}

void Arrays::Store() {
  for (const auto& [array, given] : std::exchange(staged_, {})) Helper("store")(array, given);
}

}  // namespace paramd::python
