// paramd._native: the C++ client, call for call. src/paramd gives it its names and its docs.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "client/admin.h"
#include "client/python/call.h"
#include "client/python/connection.h"
#include "client/python/errors.h"

namespace paramd::python {
namespace {

template <typename Message>
std::vector<std::string> EachToJson(const std::vector<Message>& messages) {
  std::vector<std::string> texts;
  texts.reserve(messages.size());
  for (const Message& message : messages) texts.push_back(ToJson(message));
  return texts;
}

// Runs `work` on a call's arguments. If they do not fit what the client knew of a tensor, it has
// since learnt better, and a new array would have another shape.
template <typename Work>
nb::tuple RunCall(const Connection& connection, const nb::dict& inputs, const nb::dict& outputs,
                  const Work& work) {
  const std::shared_ptr<Client> client = connection.client();
  for (bool first = true;; first = false) {
    const uint64_t restores = client->restores();
    Call call(client, inputs, outputs);
    const absl::Status status = work(*client, call);
    if (!first || !inputs.empty() || client->restores() == restores || PyErr_Occurred() != nullptr)
      return call.Finish(status);
  }
}

void Create(const Connection& connection,
            const std::vector<std::pair<std::string, nb::object>>& given) {
  Arrays arrays;
  std::vector<NewTensor> tensors;
  for (const auto& [definition, values] : given) {
    NewTensor& tensor = tensors.emplace_back();
    FromJson(definition, tensor.definition);
    Shape shape;
    if (!values.is_none()) tensor.values = arrays.Read(values, tensor.definition.type(), shape);
  }
  connection.Run([&](Client& client) { return client.Create(tensors); });
}

void AddTraining(nb::class_<Connection>& type) {
  using C = const Connection&;
  type.def(
      "push_pull",
      [](C self, const nb::dict& inputs, const nb::dict& outputs, nb::handle lr, uint64_t samples,
         nb::handle record) {
        return RunCall(self, inputs, outputs, [&](Client& client, Call& call) {
          call.SetOptions(lr, samples, record);
          const nb::gil_scoped_release release;
          return client.PushPull(call.inputs, call.outputs, call.options);
        });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none());
  type.def(
      "start",
      [](C self, const nb::dict& inputs, const nb::dict& outputs, nb::handle lr, uint64_t samples,
         nb::handle record) {
        auto call = std::make_unique<Call>(self.client(), inputs, outputs);
        call->SetOptions(lr, samples, record);
        call->Start();
        return call;
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none());
  type.def(
      "pull_with",
      [](C self, const nb::dict& outputs, std::optional<double> missing, bool exact) {
        return RunCall(self, {}, outputs, [&](Client& client, Call& call) {
          for (Output& output : call.outputs) {
            output.missing = missing;
            output.exact = exact;
          }
          const nb::gil_scoped_release release;
          return client.Pull(call.outputs);
        });
      },
      nb::arg(), nb::arg().none(), nb::arg());
  type.def(
      "pull_versioned",
      [](C self, const nb::dict& outputs, uint64_t at_least,
         std::optional<std::pair<uint64_t, uint64_t>> have) {
        Version version;
        const nb::tuple result = RunCall(self, {}, outputs, [&](Client& client, Call& call) {
          Output& output = call.outputs.at(0);
          output.at_least = at_least;
          if (have) output.have = {have->first, have->second};
          output.version = &version;
          const nb::gil_scoped_release release;
          return client.Pull(call.outputs);
        });
        return nb::make_tuple(result[0], version.number, version.generation);
      },
      nb::arg(), nb::arg(), nb::arg().none());
  type.def("assign", [](C self, const nb::dict& inputs, bool reset_state) {
    const Call call(self.client(), inputs, {});
    self.Run([&](Client& client) { return client.Assign(call.inputs, reset_state); });
  });
  type.def("add", [](C self, const nb::dict& inputs) {
    const Call call(self.client(), inputs, {});
    self.Run([&](Client& client) { return client.Add(call.inputs); });
  });
  type.def("pull_state", [](C self, const nb::dict& outputs) {
    Call call(self.client(), {}, outputs, /*with_state=*/true);
    self.Run([&](Client& client) { return client.Pull(call.outputs); });
    return call.Finish(absl::OkStatus());
  });
  type.def("assign_state", [](C self, const nb::dict& inputs, uint64_t step) {
    const Call call(self.client(), inputs, {}, /*with_state=*/true);
    const Input& input = call.inputs.at(0);
    self.Run([&](Client& client) {
      return input.ids ? client.AssignState(input.name, *input.ids, input.values, step)
                       : client.AssignState(input.name, input.values, step);
    });
  });
  type.def("state_names", [](C self, Text name) {
    return self.Run([&](Client& client) { return client.StateNames(name); });
  });
  type.def("alter", [](C self, const std::vector<std::string>& texts) {
    std::vector<v1::Alteration> alterations;
    for (const std::string& text : texts) FromJson(text, alterations.emplace_back());
    self.Run([&](Client& client) { return client.Alter(alterations); });
  });
  type.def("create", Create);
  type.def("describe", [](C self, Text name) {
    return ToJson(self.Run([&](Client& client) { return client.Describe(name); }));
  });
  type.def("list", [](C self) {
    return EachToJson(self.Run([](Client& client) { return client.List(); }));
  });
  type.def("remove", [](C self, Text name) {
    self.Run([&](Client& client) { return client.Remove(name); });
  });
  type.def("accept_loss", [](C self, Text name) {
    self.Run([&](Client& client) { return client.AcceptLoss(name); });
  });
  type.def("flush", [](C self) { self.Run([](Client& client) { return client.Flush(); }); });
  type.def("pause", [](C self) { self.Run([](Client& client) { return client.Pause(); }); });
  type.def("record", [](C self, Text name) {
    const std::optional<std::string> record =
        self.Run([&](Client& client) { return client.Record(name); });
    return record ? nb::object(nb::bytes(record->data(), record->size())) : nb::none();
  });
  type.def("trainer_id", [](C self) { return self.client()->trainer_id(); });
  type.def("finish", [](C self) {
    if (Client::CheckProcess().ok()) self.Run([](Client& client) { return client.Finish(); });
  });
  type.def("close", &Connection::Close);
}

void AddAdmin(nb::class_<Connection>& type) {
  using C = const Connection&;
  using Shard = std::optional<uint32_t>;
  type.def("status", [](C self) { return EachToJson(self.Status()); });
  type.def("set_lr", [](C self, Text name, double lr) {
    return self.Run([&](Admin&& admin) { return admin.SetLearningRate(name, lr); });
  });
  type.def("digest", [](C self) { return self.Run([](Admin&& admin) { return admin.Digest(); }); });
  type.def("resize", [](C self, uint32_t shards) {
    self.Run([&](Admin&& admin) { return admin.Resize(shards); });
  });
  type.def("save_snapshot", [](C self, Text name, bool replace) {
    return ToJson(self.Run([&](Admin&& admin) { return admin.SaveSnapshot(name, replace); }));
  });
  type.def("list_snapshots", [](C self) {
    return EachToJson(self.Run([](Admin&& admin) { return admin.ListSnapshots(); }));
  });
  type.def("verify_snapshot", [](C self, Text name) {
    return ToJson(self.Run([&](Admin&& admin) { return admin.VerifySnapshot(name); }));
  });
  type.def("remove_snapshot", [](C self, Text name) {
    self.Run([&](Admin&& admin) { return admin.RemoveSnapshot(name); });
  });
  type.def("copy_snapshot", [](C self, Text name, Text directory) {
    const v1::Manifest manifest = self.Run([&](Admin&& admin) { return admin.FindSnapshot(name); });
    self.Run([&](Admin&& admin) { return admin.CopySnapshot(manifest, directory); });
  });
  type.def(
      "restore",
      [](C self, Text name, Text prefix, Shard shard) {
        self.Run([&](Admin&& admin) { return admin.Restore(name, {prefix, shard}); });
      },
      nb::arg(), nb::arg(), nb::arg().none());
  type.def(
      "restore_from",
      [](C self, Text directory, Text prefix, Shard shard) {
        self.Run([&](Admin&& admin) { return admin.RestoreFrom(directory, {prefix, shard}); });
      },
      nb::arg(), nb::arg(), nb::arg().none());
  type.def("export_weights",
           [](C self, Text file) { self.Run([&](Admin&& admin) { return admin.Export(file); }); });
  type.def("import_weights", [](C self, Text file, Text optimizer) {
    ImportOptions options;
    if (!optimizer.empty()) FromJson(optimizer, options.optimizer.emplace());
    return self.Run([&](Admin&& admin) { return admin.Import(file, options); });
  });
}

void Define(nb::module_& module) {
  // A client that is still open at exit is no leak to report.
  nb::set_leak_warnings(false);
  ImportNumpy();
  NoteMainThread();
  module.attr("VERSION") = kVersion;
  module.attr("DEFAULT_ADDRESS") = kDefaultAddress;
  module.def("shared_bytes", [](size_t size) {
    auto* buffer = new SharedBuffer(Check(SharedBuffer::Allocate(size)));
    const nb::capsule owner(buffer,
                            [](void* kept) noexcept { delete static_cast<SharedBuffer*>(kept); });
    return nb::ndarray<nb::numpy, uint8_t>(buffer->bytes().data(), {size}, owner);
  });
  module.def("verify_directory", [](Text directory) {
    return ToJson(Unlocked([&] { return Admin::VerifyDirectory(directory); }));
  });
  nb::class_<Call>(module, "Call").def("done", &Call::Done).def("wait", &Call::Await);
  nb::class_<Connection> connection(module, "Connection");
  connection.def(nb::init<Text, const nb::dict&, std::optional<Log>>(), nb::arg(), nb::arg(),
                 nb::arg().none());
  AddTraining(connection);
  AddAdmin(connection);
  AddTables(module, connection);
  AddRanks(module, connection);
}

}  // namespace
}  // namespace paramd::python

NB_MODULE(_native, module) {
  paramd::python::Define(module);
}  // NOLINT(performance-unnecessary-value-param)
