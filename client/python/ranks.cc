// paramd._native: what paramd.torch and paramd.run need beyond the public client.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <vector>

#include "client/python/call.h"
#include "client/python/connection.h"
#include "optimizer/spec.h"
#include "proto/base/parallel.h"
#include "proto/limits.h"
#include "proto/placement.h"
#include "proto/storage/records.h"

namespace paramd::python {
namespace {

using C = const Connection&;
using View = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;

// A hash of each array's bytes. It is how a change is noticed that PyTorch has not counted.
std::vector<uint64_t> Checksums(const std::vector<View>& arrays) {
  std::vector<std::pair<size_t, Bytes>> blocks;
  size_t total = 0;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Bytes bytes(static_cast<const std::byte*>(arrays[i].data()), arrays[i].nbytes());
    for (size_t offset = 0; offset < bytes.size(); offset += kBlockBytes)
      blocks.emplace_back(i, bytes.subspan(offset, kBlockBytes));
    total += bytes.size();
  }
  const nb::gil_scoped_release release;
  std::vector<uint64_t> hashes(blocks.size());
  ParallelFor(blocks.size(), total, [&](size_t i) { hashes[i] = HashBytes(blocks[i].second); });
  std::vector<uint64_t> sums(arrays.size());
  for (size_t i = 0; i < blocks.size(); ++i)
    sums[blocks[i].first] = Mix(sums[blocks[i].first]) ^ hashes[i];
  return sums;
}

// A push with all its options. Returns the stale gradients, and the fields of its RoundReport.
nb::tuple Step(C self, const nb::dict& inputs, const nb::dict& outputs, const nb::dict& rates,
               const std::map<std::string, double>& momenta, uint64_t samples, nb::handle record,
               bool probe, bool veto) {
  const std::shared_ptr<Client> client = self.client();
  Call call(client, inputs, outputs);
  call.SetOptions(rates, samples, record);
  for (Input& input : call.inputs) {
    if (const auto found = momenta.find(input.name); found != momenta.end())
      input.momentum = found->second;
  }
  v1::RoundReport round;
  call.options.probe = probe;
  call.options.veto = veto;
  call.options.round = &round;
  const absl::Status status = [&] {
    const nb::gil_scoped_release release;
    return client->PushPull(call.inputs, call.outputs, call.options);
  }();
  const nb::tuple result = call.Finish(status);
  return nb::make_tuple(result[1], round.joined(), round.squared_norm(), round.vetoed());
}

// Checks a definition, and returns it as the cluster would keep it.
std::string CompleteDefinition(Text text) {
  v1::Definition definition;
  FromJson(text, definition);
  return ToJson(Check(Spec::Create(definition)).definition);
}

}  // namespace

void AddRanks(nb::module_& module, nb::class_<Connection>& type) {
  module.def("checksums", Checksums);
  module.def("complete_definition", CompleteDefinition);
  type.def("step", Step, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg());
  type.def("attend",
           [](C self, uint64_t id, Text run, const std::vector<std::string>& tensors, bool ready) {
             nb::list attendees;
             for (const v1::Attendee& attendee :
                  self.Run([&](Ranks&& ranks) { return ranks.Attend(id, run, tensors, ready); }))
               attendees.append(ToJson(attendee));
             return attendees;
           });
  type.def("leave",
           [](C self, uint64_t id) { self.Run([&](Ranks&& ranks) { return ranks.Leave(id); }); });
  type.def("report_dead", [](C self, Text name) {
    self.Run([&](Ranks&& ranks) { return ranks.ReportDead(name); });
  });
  type.def("claim_edits", [](C self, Text round_of, const std::vector<std::string>& edited,
                             uint64_t occasion) {
    return self.Run([&](Ranks&& ranks) { return ranks.ClaimEdits(round_of, edited, occasion); });
  });
  type.def("records", [](C self, Text name) {
    nb::dict records;
    for (const auto& [rank, record] : self.Run([&](Ranks&& ranks) { return ranks.Records(name); }))
      records[nb::int_(rank)] = nb::bytes(record.data(), record.size());
    return records;
  });
  type.def("set_record", [](C self, Text name, const nb::bytes& given) {
    const std::string record(given.c_str(), given.size());
    self.Run([&](Ranks&& ranks) { return ranks.SetRecord(name, record); });
  });
  type.def("job", [](C self) { return self.job(); });
}

}  // namespace paramd::python
