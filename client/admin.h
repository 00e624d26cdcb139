// What operators do, and what a trainer needs to checkpoint:
//
//   RETURN_IF_ERROR(Admin(client).SaveSnapshot("epoch-3").status());
//
// Everything acts on the client's job. A save, a check or a restore that is under way may outlast
// the client's timeout.

#ifndef PARAMD_CLIENT_ADMIN_H_
#define PARAMD_CLIENT_ADMIN_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/client.h"
#include "proto/admin.pb.h"

namespace paramd {

// Is told now and then how many bytes of long work are done, by one thread at a time.
using OnProgress = std::function<void(std::string_view activity, uint64_t done, uint64_t total)>;

struct RestoreOptions {
  // Only names that start with this are replaced, added or removed.
  std::string prefix;
  // Only this shard goes back. The others keep their state.
  std::optional<uint32_t> shard;
};

struct ImportOptions {
  // For the tensors that are new. By default, that of their definition in the file, or else SGD.
  std::optional<v1::OptimizerConfig> optimizer;
  // Is asked before any tensor that exists is overwritten. An error ends the import.
  std::function<absl::Status(const std::vector<std::string>& existing)> confirm;
};

class Admin {
 public:
  // The client must outlive this object.
  explicit Admin(Client& client, OnProgress on_progress = {})
      : client_(client), on_progress_(std::move(on_progress)) {}

  // Asks each shard for its state. It works while the cluster has not formed, as long as the shard
  // at `address` answers within the connect_timeout. A shard's problems include its standby's, and
  // the leader's those of the spares.
  static absl::StatusOr<std::vector<v1::ShardStatus>> GetStatus(std::string_view address,
                                                                ClientOptions options);

  // Changes a tensor's rate on all shards at once. Returns the last step taken at the old rate.
  absl::StatusOr<uint64_t> SetLearningRate(const std::string& name, double lr);

  // One hash of all weights, optimizer state and step counts, the same on any number of shards.
  // Each standby hashes its own copy too. It is an error if one differs, and `standbys` gets how
  // many agree.
  absl::StatusOr<std::string> Digest(uint32_t* standbys = nullptr);

  // Changes the number of shards of a cluster with etcd, for all jobs, while training goes on.
  // After an error, the cluster has the old number or, after DEADLINE_EXCEEDED, perhaps the new
  // one.
  absl::Status Resize(uint32_t shards);
  absl::StatusOr<v1::ResizePlan> PlanResize(uint32_t shards);

  // Saves one cut of the job while training goes on, and returns once it is durable on every shard.
  // With `replace` it then takes the place of any snapshot of that name.
  absl::StatusOr<v1::Manifest> SaveSnapshot(const std::string& name, bool replace = false);
  // Oldest first.
  absl::StatusOr<std::vector<v1::Manifest>> ListSnapshots();
  absl::StatusOr<v1::Manifest> FindSnapshot(const std::string& name);
  absl::Status RemoveSnapshot(const std::string& name);

  // Copies a snapshot from the shards into a directory of this machine that does not hold one yet.
  absl::Status CopySnapshot(const v1::Manifest& snapshot, const std::filesystem::path& directory);
  // Tells beforehand whether CopySnapshot would take the directory.
  static absl::Status CheckCopyTarget(const std::filesystem::path& directory);

  // Reads only the manifest.
  static absl::StatusOr<v1::Manifest> ReadDirectory(const std::filesystem::path& directory);
  // Reads every byte. DATA_LOSS names the file that is damaged or missing.
  absl::StatusOr<v1::Manifest> VerifySnapshot(const std::string& name);
  static absl::StatusOr<v1::Manifest> VerifyDirectory(const std::filesystem::path& directory,
                                                      const OnProgress& on_progress = {});

  // Replaces the job's state. After an error it has its old state or, after DEADLINE_EXCEEDED,
  // perhaps the new one. A directory may come from a cluster of any size.
  absl::Status Restore(const std::string& name, const RestoreOptions& options = {});
  absl::Status RestoreFrom(const std::filesystem::path& directory,
                           const RestoreOptions& options = {});

  // Writes the weights of one cut as safetensors. A table becomes NAME and NAME.ids.
  absl::Status Export(const std::filesystem::path& file);
  // Assigns the file's tensors, and creates those that are new. Returns their number. Nothing
  // changes unless all types and shapes fit. A later failure says that the import stopped part way.
  // A model of several files is named by its *.index.json, or by its directory.
  absl::StatusOr<int> Import(const std::filesystem::path& file, const ImportOptions& options = {});

 private:
  absl::StatusOr<v1::Manifest> Save(const std::string& name, v1::SnapshotRequest request);
  absl::Status SendRestore(v1::RestoreRequest request, const RestoreOptions& options);

  Client& client_;
  const OnProgress on_progress_;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_ADMIN_H_
