#include "server/snapshot/archive.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/cords.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

std::string Hex(uint64_t id) { return absl::StrFormat("%016x", id); }

// The id keeps a name that is used again apart from its earlier snapshot.
Path RelativePath(const v1::Manifest& manifest) {
  return Path(manifest.job()) / absl::StrCat(manifest.name(), ".", Hex(manifest.id()));
}

}  // namespace

const v1::Manifest* FindSnapshot(const v1::Ledger& ledger, uint64_t id) {
  for (const auto* list : {&ledger.snapshots(), &ledger.unlisted()}) {
    const auto found = std::ranges::find(*list, id, &v1::Manifest::id);
    if (found != list->end()) return &*found;
  }
  return nullptr;
}

bool IsTaken(const v1::Ledger& ledger, uint64_t id) {
  return FindSnapshot(ledger, id) != nullptr ||
         std::ranges::count(ledger.retired(), id, &v1::Manifest::id) > 0;
}

const v1::Manifest* NewestSnapshot(const v1::Ledger& ledger, std::string_view job) {
  for (const v1::Manifest& manifest : std::views::reverse(ledger.snapshots())) {
    if (manifest.job() == job) return &manifest;
  }
  return nullptr;
}

Archive::Archive(FileSystem& fs, Path data_dir, Path backup_dir, const Territory& slots,
                 Progress& progress)
    : fs_(fs),
      data_dir_(std::move(data_dir)),
      backup_dir_(std::move(backup_dir)),
      slots_(slots),
      progress_(progress) {}

Path Archive::Directory(const v1::Manifest& manifest) const {
  return data_dir_ / "snapshots" / RelativePath(manifest);
}

std::vector<Path> Archive::Copies(const v1::Manifest& manifest) const {
  std::vector<Path> copies = {Directory(manifest)};
  if (!backup_dir_.empty()) copies.push_back(backup_dir_ / RelativePath(manifest));
  return copies;
}

std::vector<uint32_t> Archive::PartsHere(const v1::Manifest& manifest) const {
  const SlotSet held = slots_.held();
  std::vector<uint32_t> parts;
  for (int i = 0; i < manifest.parts_size(); ++i) {
    if ((SlotsOf(manifest.parts(i)) & held).any()) parts.push_back(i);
  }
  return parts;
}

absl::StatusOr<bool> Archive::HasState() const {
  ASSIGN_OR_RETURN(const std::vector<std::string> jobs, fs_.List(data_dir_ / "snapshots"));
  return !jobs.empty() || fs_.Exists(ShutdownFile()) || fs_.Exists(UsedShutdownFile());
}

absl::Status Archive::Copy(const v1::Manifest& manifest, uint32_t part, const Path& from,
                           const Path& to) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, fs_.OpenToRead(PartPath(from, part)));
  Progress::Scope work(progress_, source->size(), /*interruptible=*/true);
  return CopyPart(*source, manifest.parts(static_cast<int>(part)), fs_, PartPath(to, part),
                  work.on_bytes());
}

absl::StatusOr<absl::Cord> Archive::ReadChunk(const v1::Manifest& manifest, uint32_t part,
                                              uint64_t offset, uint32_t bytes) const {
  if (bytes > kMaxPartChunkBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a chunk is ", HumanBytes(kMaxPartChunkBytes), " at most"));
  }
  RETURN_IF_ERROR(CheckPlainName("job", manifest.job()));
  RETURN_IF_ERROR(CheckPlainName("snapshot", manifest.name()));
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source,
                   fs_.OpenToRead(PartPath(Directory(manifest), part)));
  Buffer chunk(bytes);
  RETURN_IF_ERROR(source->ReadAt(offset, {chunk.data(), chunk.size()}));
  return std::move(chunk).ToCord();
}

absl::Status Archive::Keep(const v1::Manifest& manifest, uint32_t part,
                           const Source& source) const {
  Progress::Scope work(progress_, source.size(), /*interruptible=*/true);
  return CopyPart(source, manifest.parts(static_cast<int>(part)), fs_,
                  PartPath(Directory(manifest), part), work.on_bytes());
}

absl::StatusOr<std::vector<v1::StreamHeader>> Archive::Verify(const v1::Manifest& manifest,
                                                              bool repair) const {
  const std::vector<Path> copies = Copies(manifest);
  const auto read = [&](uint32_t part) -> absl::StatusOr<v1::StreamHeader> {
    const absl::StatusOr<std::unique_ptr<Source>> source =
        fs_.OpenToRead(PartPath(copies[0], part));
    if (!source.ok()) return absl::DataLossError(source.status().message());
    Progress::Scope work(progress_, (*source)->size(), /*interruptible=*/true);
    return VerifyPart(**source, manifest.parts(static_cast<int>(part)), work.on_bytes());
  };
  std::vector<v1::StreamHeader> headers;
  for (const uint32_t part : PartsHere(manifest)) {
    absl::StatusOr<v1::StreamHeader> header = read(part);
    if (absl::IsDataLoss(header.status()) && repair && copies.size() > 1 &&
        Copy(manifest, part, copies[1], copies[0]).ok()) {
      spdlog::warn("{}; replaced it from the backup", header.status().message());
      header = read(part);
    }
    RETURN_IF_ERROR(header.status());
    headers.push_back(*std::move(header));
  }
  return headers;
}

absl::Status Archive::Receive(const std::string& job, uint64_t upload, uint32_t part,
                              uint64_t offset, const absl::Cord& data) const {
  const Path directory = Uploads(job) / Hex(upload);
  const Path path = PartPath(directory, part);
  if (offset == 0) {
    if (!fs_.Exists(directory)) RETURN_IF_ERROR(fs_.Remove(Uploads(job)));
    RETURN_IF_ERROR(MakeDirectories(fs_, directory));
  } else if (const auto so_far = fs_.OpenToRead(path); !so_far.ok() || (*so_far)->size() < offset) {
    return absl::AbortedError(
        "the upload is gone: the shard has restarted, or another restore has begun");
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, fs_.OpenToWrite(path));
  const absl::Status written = file->WriteAt(offset, AsBytes(absl::Cord(data).Flatten()));
  if (!written.ok()) fs_.Remove(Uploads(job)).IgnoreError();
  return written;
}

absl::Status Archive::AcceptUpload(const v1::Manifest& manifest) const {
  const Path directory = Directory(manifest);
  for (const uint32_t part : PartsHere(manifest)) {
    const Path path = PartPath(Uploads(manifest.job()) / Hex(manifest.id()), part);
    if (!fs_.Exists(path)) {
      if (fs_.Exists(PartPath(directory, part))) continue;  // By an earlier try.
      return absl::AbortedError(
          absl::StrFormat("part %d has not been uploaded to this shard", part));
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, fs_.OpenToWrite(path));
    RETURN_IF_ERROR(file->Sync());
    RETURN_IF_ERROR(MakeDirectories(fs_, directory));
    RETURN_IF_ERROR(RenameDurably(fs_, path, PartPath(directory, part)));
  }
  return fs_.Remove(Uploads(manifest.job()));
}

bool Archive::IsBackedUp(const v1::Manifest& manifest) const {
  const std::vector<Path> copies = Copies(manifest);
  return copies.size() > 1 && fs_.Exists(copies[1] / kManifestFile) &&
         std::ranges::all_of(PartsHere(manifest),
                             [&](uint32_t part) { return fs_.Exists(PartPath(copies[1], part)); });
}

absl::Status Archive::BackUp(const v1::Ledger& ledger) const {
  if (backup_dir_.empty()) return absl::OkStatus();
  const auto back_up = [&](const v1::Manifest& manifest) {
    const std::vector<Path> copies = Copies(manifest);
    for (const uint32_t part : PartsHere(manifest)) {
      // A shard that has lost its disk has nothing to copy, which matters only for the newest.
      if (!fs_.Exists(PartPath(copies[0], part)) &&
          &manifest != NewestSnapshot(ledger, manifest.job()))
        return absl::OkStatus();
      RETURN_IF_ERROR(Copy(manifest, part, copies[0], copies[1]));
    }
    return WriteManifest(fs_, copies[1], manifest);
  };
  absl::Status status;
  for (const auto* list : {&ledger.snapshots(), &ledger.unlisted()}) {
    for (const v1::Manifest& manifest : std::views::reverse(*list)) {
      if (!IsBackedUp(manifest)) status.Update(back_up(manifest));
    }
  }
  return status;
}

absl::Status Archive::DropRetiredBackups(const v1::Ledger& ledger) const {
  // Shards that share the directory can get in each other's way, so the next round tries again.
  for (const v1::Manifest& manifest : ledger.retired()) {
    if (!backup_dir_.empty()) fs_.Remove(Copies(manifest)[1]).IgnoreError();
  }
  return absl::OkStatus();
}

absl::Status Archive::RemoveTemporaries(const Path& directory) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, fs_.List(directory));
  for (const std::string& name : names) {
    if (name.ends_with(AtomicFile::kTemporarySuffix)) RETURN_IF_ERROR(fs_.Remove(directory / name));
  }
  return absl::OkStatus();
}

absl::Status Archive::RemoveLeftovers() const {
  RETURN_IF_ERROR(fs_.Remove(data_dir_ / "uploads"));
  return RemoveTemporaries(data_dir_);
}

absl::Status Archive::SweepJob(const Path& directory, const v1::Ledger& ledger) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, fs_.List(directory));
  absl::Status status;
  for (const std::string& name : names) {
    const Path path = directory / name;
    uint64_t id = 0;
    const bool ours =
        absl::SimpleHexAtoi(name.substr(name.rfind('.') + 1), &id) && name.ends_with(Hex(id));
    if (!ours || fs_.Exists(path / kManifestFile)) continue;
    const v1::Manifest* manifest = FindSnapshot(ledger, id);
    if (manifest == nullptr) {
      status.Update(fs_.Remove(path));
    } else {
      status.Update(RemoveTemporaries(path));
      status.Update(WriteManifest(fs_, path, *manifest));
    }
  }
  return status;
}

absl::Status Archive::Sweep(const v1::Ledger& ledger) const {
  absl::Status status;
  for (const v1::Manifest& manifest : ledger.retired()) {
    status.Update(fs_.Remove(Directory(manifest)));
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> jobs, fs_.List(data_dir_ / "snapshots"));
  for (const std::string& job : jobs)
    status.Update(SweepJob(data_dir_ / "snapshots" / job, ledger));
  return status;
}

}  // namespace paramd
