#include "client/admin.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/internal/cluster/session.h"
#include "client/internal/cluster/survey.h"
#include "client/internal/files/model_files.h"
#include "client/internal/files/parts.h"
#include "client/internal/files/weights_file.h"
#include "proto/base/environment.h"
#include "proto/base/executor.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "proto/storage/snapshot_files.h"

namespace paramd {
namespace {

using internal::Session;

v1::SnapshotRequest About(const std::string& name, uint64_t id = 0) {
  v1::SnapshotRequest request;
  request.set_name(name);
  request.set_id(id);
  return request;
}

// Makes a long call of the leader, and meanwhile reports how far the shards are.
template <typename Response, typename Request>
absl::StatusOr<Response> Watch(Session& session, std::string_view method, const Request& request,
                               std::string_view activity, const OnProgress& on_progress) {
  const auto call = [&] {
    return session.Call<Response>(kLeader, method, request, session.Deadline(), /*lengthy=*/true);
  };
  if (!on_progress) return call();
  const Future result(call);
  while (!result.WaitFor(absl::Milliseconds(200))) {
    uint64_t done = 0;
    uint64_t total = 0;
    for (uint32_t shard = 0; shard < session.map()->shards(); ++shard) {
      const auto status = session.Call<v1::ShardStatus>(
          shard, "Admin/GetStatus", v1::StatusRequest(), Now() + internal::kStatusTimeout);
      done += status.ok() ? status->work_done() : 0;
      total += status.ok() ? status->work_total() : 0;
    }
    if (total > 0) on_progress(activity, done, total);
  }
  return result.Get();
}

absl::StatusOr<std::unique_ptr<Source>> OpenPart(const Path& directory, uint32_t part) {
  auto source = FileSystem::Local().OpenToRead(PartPath(directory, part));
  return absl::IsNotFound(source.status()) ? absl::DataLossError(source.status().message())
                                           : std::move(source);
}

}  // namespace

absl::StatusOr<std::vector<v1::ShardStatus>> Admin::GetStatus(std::string_view address,
                                                              ClientOptions options) {
  ASSIGN_OR_RETURN(const std::vector<Address> given, internal::ParseAddresses(address));
  v1::StatusRequest request;
  ASSIGN_OR_RETURN(*request.mutable_caller(), Session::MakeCaller(options));
  ASSIGN_OR_RETURN(const Credentials credentials, Session::OpenCredentials(options));
  internal::Directory directory(options.dialer->network(), credentials, request.caller(), given);
  v1::ShardStatus first;
  RETURN_IF_ERROR(
      Session::CallAny(given, directory, "Admin/GetStatus", request, options, first).status());
  if (first.shards().empty()) return absl::UnavailableError(first.detail());
  return internal::Survey(std::move(first), request, directory);
}

absl::StatusOr<uint64_t> Admin::SetLearningRate(const std::string& name, double lr) {
  Session& session = client_.session();
  ASSIGN_OR_RETURN(const internal::Handles handles, session.Resolve({name}, session.Deadline()));
  v1::SetRequest request;
  request.set_name(handles[0]->spec.name());
  request.set_lr(lr);
  request.set_id(RandomId());
  ASSIGN_OR_RETURN(const auto response, session.Call<v1::SetResponse>(kLeader, "Admin/Set", request,
                                                                      session.Deadline()));
  return response.step();
}

absl::StatusOr<std::string> Admin::Digest(uint32_t* standbys) {
  ASSIGN_OR_RETURN(const auto response,
                   Watch<v1::DigestResponse>(client_.session(), "Admin/Digest", v1::DigestRequest(),
                                             "hashing", on_progress_));
  if (standbys != nullptr) *standbys = response.standbys();
  return response.digest();
}

absl::StatusOr<v1::ResizePlan> Admin::PlanResize(uint32_t shards) {
  v1::ResizeRequest request;
  request.set_shards(shards);
  request.set_dry_run(true);
  return Watch<v1::ResizePlan>(client_.session(), "Admin/Resize", request, "", {});
}

absl::Status Admin::Resize(uint32_t shards) {
  v1::ResizeRequest request;
  request.set_shards(shards);
  RETURN_IF_ERROR(
      Watch<v1::ResizePlan>(client_.session(), "Admin/Resize", request, "moving", on_progress_)
          .status());
  client_.session().directory().Refresh(absl::ZeroDuration());
  return absl::OkStatus();
}

absl::StatusOr<v1::Manifest> Admin::SaveSnapshot(const std::string& name, bool replace) {
  v1::SnapshotRequest request;
  request.set_replace(replace);
  return Save(name, request);
}

absl::StatusOr<v1::Manifest> Admin::Save(const std::string& name, v1::SnapshotRequest request) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  RETURN_IF_ERROR(
      client_.FinishPushes());  // A trainer expects its own pushes to be in its checkpoint.
  request.MergeFrom(About(name, RandomId()));
  return Watch<v1::Manifest>(client_.session(), "Admin/SaveSnapshot", request, "saving",
                             on_progress_);
}

absl::StatusOr<std::vector<v1::Manifest>> Admin::ListSnapshots() {
  Session& session = client_.session();
  ASSIGN_OR_RETURN(const auto list, session.Call<v1::SnapshotList>(kLeader, "Admin/ListSnapshots",
                                                                   About(""), session.Deadline()));
  return std::vector(list.snapshots().begin(), list.snapshots().end());
}

absl::StatusOr<v1::Manifest> Admin::FindSnapshot(const std::string& name) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  ASSIGN_OR_RETURN(const std::vector<v1::Manifest> snapshots, ListSnapshots());
  const auto found = std::ranges::find(snapshots, name, &v1::Manifest::name);
  if (found != snapshots.end()) return *found;
  return absl::NotFoundError(absl::StrCat("job ", Quoted(client_.session().options().job),
                                          " has no snapshot ", Quoted(name)));
}

absl::Status Admin::RemoveSnapshot(const std::string& name) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, FindSnapshot(name));
  return Watch<v1::Manifest>(client_.session(), "Admin/RemoveSnapshot", About(name, manifest.id()),
                             "", {})
      .status();
}

absl::Status Admin::CheckCopyTarget(const std::filesystem::path& directory) {
  if (directory.empty()) return absl::InvalidArgumentError("the directory's name is empty");
  ASSIGN_OR_RETURN(const bool taken, FileSystem::Local().Exists(directory / kManifestFile));
  if (!taken) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(directory.string(), " holds a snapshot already"));
}

absl::Status Admin::CopySnapshot(const v1::Manifest& snapshot,
                                 const std::filesystem::path& directory) {
  RETURN_IF_ERROR(CheckCopyTarget(directory));
  Session& session = client_.session();
  RETURN_IF_ERROR(CheckManifest(snapshot));
  session.directory().Refresh(absl::ZeroDuration());
  const OnBytes on_bytes = internal::CountBytes("copying", TotalBytes(snapshot), on_progress_);
  for (int part = 0; part < snapshot.parts_size(); ++part) {
    RETURN_IF_ERROR(CopyPart(*internal::OpenRemotePart(session, snapshot, part),
                             snapshot.parts(part), FileSystem::Local(), PartPath(directory, part),
                             on_bytes));
  }
  return WriteManifest(FileSystem::Local(), directory,
                       snapshot);  // Last: it makes the directory a snapshot.
}

absl::StatusOr<v1::Manifest> Admin::VerifySnapshot(const std::string& name) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  return Watch<v1::Manifest>(client_.session(), "Admin/VerifySnapshot", About(name), "verifying",
                             on_progress_);
}

absl::StatusOr<v1::Manifest> Admin::ReadDirectory(const std::filesystem::path& directory) {
  ASSIGN_OR_RETURN(const bool exists, FileSystem::Local().Exists(directory / kManifestFile));
  if (exists) return ReadManifest(FileSystem::Local(), directory);
  return absl::NotFoundError(
      absl::StrCat(directory.string(), " is no snapshot: it has no file named ", kManifestFile));
}

absl::StatusOr<v1::Manifest> Admin::VerifyDirectory(const std::filesystem::path& directory,
                                                    const OnProgress& on_progress) {
  ASSIGN_OR_RETURN(v1::Manifest manifest, ReadDirectory(directory));
  const OnBytes on_bytes = internal::CountBytes("verifying", TotalBytes(manifest), on_progress);
  for (int part = 0; part < manifest.parts_size(); ++part) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, OpenPart(directory, part));
    RETURN_IF_ERROR(VerifyPart(*source, manifest.parts(part), on_bytes).status());
  }
  return manifest;
}

absl::Status Admin::SendRestore(v1::RestoreRequest request, const RestoreOptions& options) {
  if (!options.prefix.empty())
    RETURN_IF_ERROR(Within("the prefix", CheckTensorName(options.prefix)));
  RETURN_IF_ERROR(
      client_.FinishPushes());  // Its earlier pushes must not land on the restored state.
  request.set_prefix(options.prefix);
  if (options.shard) request.set_shard(*options.shard);
  RETURN_IF_ERROR(Watch<v1::RestoreResponse>(client_.session(), "Admin/Restore", request,
                                             "restoring", on_progress_)
                      .status());
  client_.session().ForgetAll();  // This client knows of the restore, and need not be told.
  return absl::OkStatus();
}

absl::Status Admin::Restore(const std::string& name, const RestoreOptions& options) {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  v1::RestoreRequest request;
  request.set_id(RandomId());
  request.set_name(name);
  return SendRestore(std::move(request), options);
}

absl::Status Admin::RestoreFrom(const std::filesystem::path& directory,
                                const RestoreOptions& options) {
  Session& session = client_.session();
  v1::RestoreRequest request;
  request.set_id(RandomId());
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadDirectory(directory));
  *request.mutable_uploaded() = manifest;

  session.directory().Refresh(absl::ZeroDuration());
  const internal::MapPtr map = session.map();
  std::map<int, std::set<uint32_t>> shards_of_part;
  uint64_t bytes = 0;
  for (int part = 0; part < manifest.parts_size(); ++part) {
    const SlotSet slots = SlotsOf(manifest.parts(part));
    for (uint32_t slot = 0; slot < kSlots; ++slot) {
      const uint32_t shard = map->shard_of_slot[slot];
      if (slots[slot] && options.shard.value_or(shard) == shard &&
          shards_of_part[part].insert(shard).second)
        bytes += manifest.parts(part).bytes();
    }
  }
  const OnBytes on_bytes = internal::CountBytes("uploading", bytes, on_progress_);
  for (const auto& [part, shards] : shards_of_part) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, OpenPart(directory, part));
    // Checked here too, so that an error names the operator's own file.
    RETURN_IF_ERROR(VerifyPart(*source, manifest.parts(part), {}).status());
    for (const uint32_t shard : shards)
      RETURN_IF_ERROR(internal::UploadPart(session, *source, request.id(), part, shard, on_bytes));
  }
  return SendRestore(std::move(request), options);
}

absl::Status Admin::Export(const std::filesystem::path& file) {
  std::error_code ignored;
  if (std::filesystem::exists(file, ignored) &&
      !std::filesystem::is_regular_file(std::filesystem::symlink_status(file, ignored))) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " exists, and is not a regular file"));
  }
  // Opened first, so that a bad path fails before the save.
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> out,
                   AtomicFile::Create(FileSystem::Local(), file));
  // Automatic, so that it is pruned in time if this process dies.
  v1::SnapshotRequest temporary;
  temporary.set_automatic(true);
  ASSIGN_OR_RETURN(const v1::Manifest snapshot,
                   Save(absl::StrCat("export-", absl::Hex(RandomId())), temporary));
  client_.session().directory().Refresh(absl::ZeroDuration());
  std::vector<std::unique_ptr<Source>> parts;
  parts.reserve(snapshot.parts_size());
  for (int part = 0; part < snapshot.parts_size(); ++part) {
    parts.push_back(internal::OpenRemotePart(client_.session(), snapshot, part));
  }
  absl::Status status = internal::ExportWeights(
      snapshot, parts, *out, internal::CountBytes("exporting", TotalBytes(snapshot), on_progress_));
  if (status.ok()) status = out->Commit();
  status.Update(RemoveSnapshot(snapshot.name()));
  return status;
}

absl::StatusOr<int> Admin::Import(const std::filesystem::path& file, const ImportOptions& options) {
  ASSIGN_OR_RETURN(const internal::ModelFiles model, internal::ModelFiles::Open(file));
  return internal::ImportWeights(client_, model.contents, options,
                                 internal::CountBytes("importing", model.bytes(), on_progress_));
}

}  // namespace paramd
