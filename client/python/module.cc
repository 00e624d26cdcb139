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

#include "absl/strings/ascii.h"
#include "client/admin.h"
#include "client/python/call.h"
#include "client/python/errors.h"
#include "optimizer/distinct_ids.h"

namespace paramd::python {
namespace {

using Log = std::function<void(std::string_view)>;
using Text = const std::string&;

// A call keeps the client alive, so that another thread can close it meanwhile.
class Connection {
 public:
  Connection(Text address, const nb::dict& settings, std::optional<Log> log)
      : address_(address), options_(OptionsOf(settings)) {
    if (log) {
      options_.log = [log = *std::move(log)](std::string_view line) {
        const nb::gil_scoped_acquire acquire;
        const nb::error_scope pending;
        try {
          log(line);
        } catch (nb::python_error& error) {
          error.discard_as_unraisable("paramd's log");
        }
      };
    }
    client_ = {new Client(Unlocked([&] { return Client::Connect(address, options_); })),
               [](Client* client) {
                 const nb::gil_scoped_release release;
                 delete client;
               }};
  }

  std::shared_ptr<Client> client() const {
    if (client_ == nullptr) Check(absl::FailedPreconditionError("the client is closed"));
    return client_;
  }

  // Runs a method of Client or of Admin.
  template <typename Work>
  auto Run(const Work& work) const {
    const std::shared_ptr<Client> kept = client();
    return Unlocked([&] {
      if constexpr (std::invocable<Work, Client&>) {
        return work(*kept);
      } else {
        return work(Admin(*kept));
      }
    });
  }

  std::vector<v1::ShardStatus> Status() const {
    return Unlocked([&] { return Admin::GetStatus(address_, options_); });
  }

  void Close() { client_.reset(); }

 private:
  static ClientOptions OptionsOf(const nb::dict& settings) {
    ClientOptions options;
    const auto take = [&]<typename T>(const char* name, T& field) {
      if (settings[name].is_none()) return;
      if constexpr (std::is_same_v<T, absl::Duration>) {
        field = absl::Seconds(nb::cast<double>(settings[name]));
      } else if (!nb::try_cast(settings[name], field)) {
        Check(absl::InvalidArgumentError(
            absl::StrCat(name, " cannot be ", nb::repr(settings[name]).c_str())));
      }
    };
    take("job", options.job);
    take("name", options.name);
    take("credentials", options.credentials);
    take("rank", options.rank);
    take("trainers", options.trainers);
    take("timeout", options.timeout);
    take("connect_timeout", options.connect_timeout);
    int transport = 0;
    take("transport", transport);
    options.transport = static_cast<Transport>(transport);
    for (const auto& [name, field] : {std::pair("gradient_encoding", &options.gradient_encoding),
                                      std::pair("weight_encoding", &options.weight_encoding)}) {
      std::string text = "plain";
      take(name, text);
      if (!v1::Encoding_Parse(absl::AsciiStrToUpper(text), field))
        Check(absl::InvalidArgumentError(absl::StrCat(name, " cannot be ", Quoted(text))));
    }
    options.interrupted = Interrupted;
    return options;
  }

  const std::string address_;
  ClientOptions options_;
  std::shared_ptr<Client> client_;
};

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
    const Call call(self.client(), {}, outputs);
    self.Run([&](Client& client) {
      return client.PullState(call.outputs.at(0).name, call.outputs[0].values);
    });
  });
  type.def("assign_state", [](C self, const nb::dict& inputs, uint64_t step) {
    const Call call(self.client(), inputs, {});
    self.Run([&](Client& client) {
      return client.AssignState(call.inputs.at(0).name, call.inputs[0].values, step);
    });
  });
  type.def("state_size", [](C self, Text name) {
    return self.Run([&](Client& client) { return client.StateSize(name); });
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
  type.def("save_snapshot", [](C self, Text name) {
    return ToJson(self.Run([&](Admin&& admin) { return admin.SaveSnapshot(name); }));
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
  nb::object found = nb::none();
  shape = {static_cast<intptr_t>(distinct.ids().size())};
  std::ranges::copy(AsBytes(distinct.ids()), arrays.Write(found, v1::INT64, shape).bytes.begin());
  return nb::make_tuple(found, places);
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
  module.def("distinct", Distinct);
  module.def("verify_directory", [](Text directory) {
    return ToJson(Unlocked([&] { return Admin::VerifyDirectory(directory); }));
  });
  nb::class_<Call>(module, "Call").def("done", &Call::Done).def("wait", &Call::Await);
  nb::class_<Connection> connection(module, "Connection");
  connection.def(nb::init<Text, const nb::dict&, std::optional<Log>>(), nb::arg(), nb::arg(),
                 nb::arg().none());
  AddTraining(connection);
  AddAdmin(connection);
}

}  // namespace
}  // namespace paramd::python

NB_MODULE(_native, module) {
  paramd::python::Define(module);
}  // NOLINT(performance-unnecessary-value-param)
