#ifndef PARAMD_CLIENT_PYTHON_CONNECTION_H_
#define PARAMD_CLIENT_PYTHON_CONNECTION_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/admin.h"
#include "client/python/errors.h"
#include "client/ranks.h"
#include "proto/base/messages.h"

namespace paramd::python {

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

  // Runs a method of Client, of Admin or of Ranks.
  template <typename Work>
  auto Run(const Work& work) const {
    const std::shared_ptr<Client> kept = client();
    return Unlocked([&] {
      if constexpr (std::invocable<Work, Client&>) {
        return work(*kept);
      } else if constexpr (std::invocable<Work, Admin>) {
        return work(Admin(*kept));
      } else {
        return work(Ranks(*kept));
      }
    });
  }

  std::vector<v1::ShardStatus> Status() const {
    return Unlocked([&] { return Admin::GetStatus(address_, options_); });
  }

  const std::string& job() const { return options_.job; }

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

// Add the methods for a table's rows, and those that paramd.torch needs.
void AddTables(nb::module_& module, nb::class_<Connection>& type);
void AddRanks(nb::module_& module, nb::class_<Connection>& type);

}  // namespace paramd::python

#endif  // PARAMD_CLIENT_PYTHON_CONNECTION_H_
