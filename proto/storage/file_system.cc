#include "proto/storage/file_system.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

Path Parent(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

}  // namespace

absl::StatusOr<bool> FileSystem::IsEmpty(const Path& path) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, List(path));
  return names.empty();
}

absl::Status MakeDirectories(FileSystem& fs, const Path& path) {
  ASSIGN_OR_RETURN(const bool exists, fs.Exists(path));
  if (exists) {
    // An earlier call may have made it, and then failed or died before its name was durable.
    // Nothing has been put in such a directory. One that a user has made can be in a place that
    // takes no sync.
    const absl::StatusOr<bool> empty = fs.IsEmpty(path);
    const absl::Status status =
        empty.value_or(false) ? fs.SyncDirectory(Parent(path)) : empty.status();
    return absl::IsPermissionDenied(status) || absl::IsInvalidArgument(status) ? absl::OkStatus()
                                                                               : status;
  }
  RETURN_IF_ERROR(MakeDirectories(fs, Parent(path)));
  RETURN_IF_ERROR(fs.MakeDirectory(path));
  return fs.SyncDirectory(Parent(path));
}

absl::Status RenameDurably(FileSystem& fs, const Path& from, const Path& to) {
  RETURN_IF_ERROR(fs.Rename(from, to));
  return fs.SyncDirectory(Parent(to));
}

// The temporary name is random because shards can share a backup directory.
AtomicFile::AtomicFile(FileSystem& fs, Path path)
    : fs_(fs),
      path_(std::move(path)),
      temporary_(absl::StrCat(path_.string(), ".", absl::Hex(RandomId() >> 32), kTemporarySuffix)) {
}

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(FileSystem& fs, const Path& path) {
  RETURN_IF_ERROR(MakeDirectories(fs, Parent(path)));
  std::unique_ptr<AtomicFile> file(new AtomicFile(fs, path));
  ASSIGN_OR_RETURN(file->file_, fs.OpenToWrite(file->temporary_));
  return file;
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) fs_.Remove(temporary_).IgnoreError();
}

absl::Status AtomicFile::Append(Bytes bytes) {
  return WriteAt(std::exchange(size_, size_ + bytes.size()), bytes);
}

absl::Status AtomicFile::Commit() {
  RETURN_IF_ERROR(file_->Sync());  // Bytes first, so that the name never points at a hole.
  RETURN_IF_ERROR(RenameDurably(fs_, temporary_, path_));
  file_.reset();
  return absl::OkStatus();
}

}  // namespace paramd
