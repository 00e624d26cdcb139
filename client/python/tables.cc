// paramd._native: the verbs for a table's rows.

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "client/python/arrays.h"
#include "client/python/connection.h"
#include "optimizer/distinct_ids.h"
#include "optimizer/spec.h"

namespace paramd::python {
namespace {

using C = const Connection&;

// A new NumPy array with a copy of `values`.
nb::object NewArray(v1::ElementType type, Shape shape, Bytes values) {
  nb::object array = nb::none();
  std::ranges::copy(values, Arrays().Write(array, type, shape).bytes.begin());
  return array;
}

// The distinct ids, and the index among them of each id.
nb::tuple Distinct(nb::handle given) {
  Arrays arrays;
  Shape shape;
  const Ids ids = arrays.ReadIds(given, shape);
  if (ids.size() > kMaxIds)
    Check(absl::InvalidArgumentError(absl::StrCat("a call takes ", kMaxIds, " ids at most")));
  DistinctIds distinct;
  distinct.Assign(ids);
  nb::object places = nb::none();
  std::ranges::transform(
      distinct.places(),
      reinterpret_cast<int64_t*>(arrays.Write(places, v1::INT64, shape).bytes.data()),
      [](uint32_t place) { return place & ~kFirstRow; });
  return nb::make_tuple(NewArray(v1::INT64, {std::ssize(distinct.ids())}, AsBytes(distinct.ids())),
                        places);
}

// The rows that ids have before they are written, in a table of this definition.
nb::object InitialRows(Text definition, nb::handle given) {
  v1::Definition parsed;
  FromJson(definition, parsed);
  const Spec spec = Check(Spec::Create(parsed));
  Arrays arrays;
  Shape shape;
  const Ids ids = arrays.ReadIds(given, shape);
  shape.push_back(spec.layout.dim);
  nb::object rows = nb::none();
  const MutableBytes out = arrays.Write(rows, spec.layout.type, shape).bytes;
  const size_t row_bytes = spec.layout.row_bytes();
  for (size_t i = 0; i < ids.size(); ++i)
    spec.initializer.FillRow(ids[i], out.subspan(i * row_bytes, row_bytes));
  return rows;
}

void Delete(C self, Text table, nb::handle given) {
  Arrays arrays;
  Shape shape;
  const Ids ids = arrays.ReadIds(given, shape);
  self.Run([&](Client& client) { return client.Delete(table, ids); });
}

nb::object Presence(C self, Text table, nb::handle given) {
  Arrays arrays;
  Shape shape;
  const Ids ids = arrays.ReadIds(given, shape);
  nb::object present = nb::none();
  Output output(table, ids, arrays.Write(present, v1::UINT32, shape));
  output.presence = true;
  self.Run([&](Client& client) { return client.Pull({output}); });
  return present;
}

// Returns the ids, and their rows as one flat array.
nb::tuple ScanNext(C self, Text table, ScanCursor& cursor, int content, size_t batch_rows) {
  const ScanOptions options{static_cast<ScanOptions::Content>(content), batch_rows};
  const RowBatch batch =
      self.Run([&](Client& client) { return client.ScanNext(table, cursor, options); });
  const auto elements = static_cast<intptr_t>(batch.values.size() / SizeOf(batch.type));
  return nb::make_tuple(NewArray(v1::INT64, {std::ssize(batch.ids)}, AsBytes(batch.ids)),
                        NewArray(batch.type, {elements}, batch.values));
}

}  // namespace

void AddTables(nb::module_& module, nb::class_<Connection>& type) {
  module.def("distinct", Distinct);
  module.def("initial_rows", InitialRows);
  nb::class_<ScanCursor>(module, "ScanCursor").def(nb::init<>()).def_ro("done", &ScanCursor::done);
  type.def("delete", Delete);
  type.def("presence", Presence);
  type.def("scan_next", ScanNext);
}

}  // namespace paramd::python
