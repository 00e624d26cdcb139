#include "server/checkpoint/archive.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/cords.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/membership/placements.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

std::string Hex(uint64_t id) { return absl::StrFormat("%016x", id); }

// The id keeps a name that is used again apart from its earlier snapshot.
Path RelativePath(const v1::Manifest& manifest) {
  return Path(manifest.job()) / absl::StrCat(manifest.name(), ".", Hex(manifest.id()));
}

Path DirectoryOn(const Disk& data, const v1::Manifest& manifest) {
  return data.directory() / "snapshots" / RelativePath(manifest);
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

Path Archive::Directory(const v1::Manifest& manifest) const { return DirectoryOn(fs_, manifest); }

std::vector<Archive::Location> Archive::Copies(const v1::Manifest& manifest) const {
  std::vector<Location> copies = {{&fs_, Directory(manifest)}};
  if (!backup_.directory().empty())
    copies.push_back({&backup_, backup_.directory() / RelativePath(manifest)});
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
  ASSIGN_OR_RETURN(const bool unused, fs_.Exists(ShutdownFile()));
  ASSIGN_OR_RETURN(const bool used, fs_.Exists(UsedShutdownFile()));
  return !jobs.empty() || unused || used;
}

uint64_t Archive::UsedShutdownBytes(absl::Duration most) const {
  const absl::StatusOr<std::unique_ptr<Source>> file =
      fs_.Hurried(most).OpenToRead(UsedShutdownFile());
  return file.ok() ? (*file)->size() : 0;
}

absl::Status Archive::Copy(const v1::Manifest& manifest, uint32_t part, const Location& from,
                           const Location& to) const {
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source,
                   from.fs->OpenToRead(PartPath(from.directory, part)));
  Progress::Scope work(progress_, source->size(), /*interruptible=*/true);
  return CopyPart(*source, manifest.parts(static_cast<int>(part)), *to.fs,
                  PartPath(to.directory, part), work.on_bytes());
}

absl::StatusOr<absl::Cord> Archive::ReadChunk(Disk& data, const v1::Manifest& manifest,
                                              uint32_t part, uint64_t offset, uint32_t bytes) {
  if (bytes > kMaxPartChunkBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a chunk is ", HumanBytes(kMaxPartChunkBytes), " at most"));
  }
  RETURN_IF_ERROR(CheckPlainName("job", manifest.job()));
  RETURN_IF_ERROR(CheckPlainName("snapshot", manifest.name()));
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source,
                   data.OpenToRead(PartPath(DirectoryOn(data, manifest), part)));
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
  const std::vector<Location> copies = Copies(manifest);
  const auto read = [&](uint32_t part) -> absl::StatusOr<v1::StreamHeader> {
    const absl::StatusOr<std::unique_ptr<Source>> source =
        fs_.OpenToRead(PartPath(Directory(manifest), part));
    // A disk that hangs has lost nothing.
    if (absl::IsUnavailable(source.status())) return source.status();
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
    ASSIGN_OR_RETURN(const bool begun, fs_.Exists(directory));
    if (!begun) RETURN_IF_ERROR(fs_.Remove(Uploads(job)));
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
    ASSIGN_OR_RETURN(const bool uploaded, fs_.Exists(path));
    if (!uploaded) {
      ASSIGN_OR_RETURN(const bool accepted_before, fs_.Exists(PartPath(directory, part)));
      if (accepted_before) continue;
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

absl::StatusOr<bool> Archive::IsBackedUp(const v1::Manifest& manifest, absl::Duration most) const {
  if (backup_.directory().empty()) return false;
  const Path directory = Copies(manifest)[1].directory;
  Disk disk = backup_.Hurried(most);
  for (const uint32_t part : PartsHere(manifest)) {
    ASSIGN_OR_RETURN(const bool exists, disk.Exists(PartPath(directory, part)));
    if (!exists) return false;
  }
  return disk.Exists(directory / kManifestFile);
}

absl::Status Archive::BackUp(const v1::Ledger& ledger, const v1::Manifest& manifest) const {
  ASSIGN_OR_RETURN(const bool done, IsBackedUp(manifest));
  if (done) return absl::OkStatus();
  const std::vector<Location> copies = Copies(manifest);
  for (const uint32_t part : PartsHere(manifest)) {
    ASSIGN_OR_RETURN(const bool here, fs_.Exists(PartPath(Directory(manifest), part)));
    // A shard that has lost its disk has nothing to copy, which matters only for the newest.
    if (!here && &manifest != NewestSnapshot(ledger, manifest.job())) return absl::OkStatus();
    RETURN_IF_ERROR(Copy(manifest, part, copies[0], copies[1]));
  }
  return WriteManifest(backup_, copies[1].directory, manifest);
}

absl::Status Archive::BackUp(const v1::Ledger& ledger) const {
  if (backup_.directory().empty()) return absl::OkStatus();
  absl::Status status;
  for (const auto* list : {&ledger.snapshots(), &ledger.unlisted()}) {
    for (const v1::Manifest& manifest : std::views::reverse(*list))
      status.Update(BackUp(ledger, manifest));
  }
  return status;
}

absl::Status Archive::DropRetiredBackups(const v1::Ledger& ledger,
                                         absl::Span<const uint64_t> ids) const {
  if (backup_.directory().empty()) return absl::OkStatus();
  const std::set<uint64_t> dropped(ids.begin(), ids.end());
  // Shards that share the directory can get in each other's way, so the next round tries again.
  for (const v1::Manifest& manifest : ledger.retired()) {
    if (dropped.contains(manifest.id()))
      backup_.Remove(Copies(manifest)[1].directory).IgnoreError();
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
    if (!ours) continue;
    ASSIGN_OR_RETURN(const bool whole, fs_.Exists(path / kManifestFile));
    if (whole) continue;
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
