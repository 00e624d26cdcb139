// paramctl's verbs. Each prints its result, as text or as one JSON value, and returns its error.

#ifndef PARAMD_CLIENT_CTL_COMMANDS_H_
#define PARAMD_CLIENT_CTL_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/admin.h"
#include "client/client.h"
#include "client/ctl/terminal.h"

namespace paramd::ctl {

// The command line, and what the verbs share.
class Context {
 public:
  // Connects on first use.
  absl::StatusOr<Client*> client();
  absl::StatusOr<Admin> admin();
  OnProgress on_progress() { return bar_.callback(); }
  void ClearProgress() { bar_.Clear(); }

  // Asks, unless --yes was given.
  absl::Status Confirm(std::string_view question);
  absl::Status Print(const std::string& text, const Json& value);

  std::string endpoint{kDefaultAddress};
  ClientOptions options;
  bool json = false;
  bool yes = false;

  std::string name;
  std::vector<std::string> names;
  bool all = false;
  std::string path;
  std::vector<uint64_t> ids;
  std::optional<double> missing;
  bool with_state = false;
  std::optional<uint64_t> step;
  std::optional<double> lr;
  std::string optimizer;
  std::string mode;
  std::optional<uint64_t> expire_after;
  bool replace = false;
  RestoreOptions restore;
  std::vector<std::string> hosts;
  std::vector<std::string> jobs;
  int days = 365;
  uint32_t shards = 0;

  // Set by `status`: every shard serves, but some process has a problem.
  bool needs_attention = false;

 private:
  std::optional<Client> client_;
  ProgressBar bar_;
};

absl::Status ShowStatus(Context& context);
absl::Status Resize(Context& context);

absl::Status ListTensors(Context& context);
absl::Status ShowTensor(Context& context);
absl::Status RemoveTensors(Context& context);
absl::Status SetDefinition(Context& context);
absl::Status ShowDigest(Context& context);
absl::Status Export(Context& context);
absl::Status Import(Context& context);
absl::Status MakeCredentials(Context& context);

absl::Status GetValues(Context& context);
absl::Status ShowPresence(Context& context);
absl::Status ScanRows(Context& context);
absl::Status LoadRows(Context& context);
absl::Status DeleteRows(Context& context);

absl::Status SaveSnapshot(Context& context);
absl::Status CopySnapshot(Context& context);
absl::Status ListSnapshots(Context& context);
absl::Status VerifySnapshot(Context& context);
absl::Status RemoveSnapshot(Context& context);
absl::Status RestoreSnapshot(Context& context);

}  // namespace paramd::ctl

#endif  // PARAMD_CLIENT_CTL_COMMANDS_H_
