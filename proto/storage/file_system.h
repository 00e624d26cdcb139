// The few file operations that stored state needs, behind an interface so that tests can cut the
// power between any two of them.

#ifndef PARAMD_PROTO_STORAGE_FILE_SYSTEM_H_
#define PARAMD_PROTO_STORAGE_FILE_SYSTEM_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/base/bytes.h"

namespace paramd {

using Path = std::filesystem::path;

// Bytes that can be read at any offset, by several threads at once.
class Source {
 public:
  virtual ~Source() = default;
  // Says in an error where the bytes came from.
  virtual std::string name() const = 0;
  virtual uint64_t size() const = 0;
  // Fills all of `out`, or fails.
  virtual absl::Status ReadAt(uint64_t offset, MutableBytes out) const = 0;
  // Fills as much of the front of `out` as it can without waiting for a disk, and returns how much.
  virtual size_t ReadCached(uint64_t /*offset*/, MutableBytes /*out*/) const { return 0; }
};

class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual absl::Status WriteAt(uint64_t offset, Bytes bytes) = 0;
  virtual absl::Status Sync() = 0;
};

// Errors name the path. A full disk is RESOURCE_EXHAUSTED, and a missing file NOT_FOUND.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  static FileSystem& Local();

  virtual absl::StatusOr<std::unique_ptr<Source>> OpenToRead(const Path& path) = 0;
  // Creates the file if need be, and keeps what it holds.
  virtual absl::StatusOr<std::unique_ptr<WritableFile>> OpenToWrite(const Path& path) = 0;
  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // Removes a file or a whole directory, if it exists.
  virtual absl::Status Remove(const Path& path) = 0;
  // Succeeds if it exists.
  virtual absl::Status MakeDirectory(const Path& path) = 0;
  // Makes the names in a directory durable.
  virtual absl::Status SyncDirectory(const Path& path) = 0;
  // The names in a directory, sorted. None if it does not exist.
  virtual absl::StatusOr<std::vector<std::string>> List(const Path& path) = 0;
  // Whether a directory has no names.
  virtual absl::StatusOr<bool> IsEmpty(const Path& path);
  // A disk that cannot tell gives an error, because recovery acts on a file being absent.
  virtual absl::StatusOr<bool> Exists(const Path& path) = 0;
  virtual absl::StatusOr<uint64_t> FreeBytes(const Path& path) = 0;
};

// Makes a directory and its parents, durably.
absl::Status MakeDirectories(FileSystem& fs, const Path& path);

// Readers then see the file under its new name, even after a power loss.
absl::Status RenameDurably(FileSystem& fs, const Path& from, const Path& to);

// A file that appears under its name whole and durable, or not at all.
class AtomicFile {
 public:
  static constexpr std::string_view kTemporarySuffix = ".partial";

  // Also makes the directory.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(FileSystem& fs, const Path& path);

  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  // Removes what was written, unless it was committed.
  ~AtomicFile();

  absl::Status Append(Bytes bytes);
  absl::Status WriteAt(uint64_t offset, Bytes bytes) { return file_->WriteAt(offset, bytes); }
  absl::Status Commit();

 private:
  AtomicFile(FileSystem& fs, Path path);

  FileSystem& fs_;
  const Path path_;
  const Path temporary_;
  std::unique_ptr<WritableFile> file_;
  uint64_t size_ = 0;
};

}  // namespace paramd

#endif  // PARAMD_PROTO_STORAGE_FILE_SYSTEM_H_
