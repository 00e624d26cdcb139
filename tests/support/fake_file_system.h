#ifndef PARAMD_TESTS_SUPPORT_FAKE_FILE_SYSTEM_H_
#define PARAMD_TESTS_SUPPORT_FAKE_FILE_SYSTEM_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "proto/storage/file_system.h"

namespace paramd::testing {

// A disk in memory that can lose power. It keeps only what POSIX promises: a file's bytes as of its
// last Sync, and a directory's names as of its last SyncDirectory. Thread-safe.
class FakeFileSystem final : public FileSystem {
 public:
  // What else outlives a power loss.
  enum class Survivors : uint8_t { kNothing, kNames, kEverything };

  // After so many more changes, every further one fails with `error`.
  void FailAfter(int changes, absl::Status error = absl::InternalError("the power is out"));
  // Whether one has.
  bool failed() const;
  // Ends the failures, and keeps everything.
  void Mend();
  // Ends the failures, and drops what was not durable.
  void Reboot(Survivors survivors);
  // Plants a bug: Sync does nothing.
  void IgnoreSyncs();

  std::string Contents(const Path& path);
  void Overwrite(const Path& path, const std::string& contents);

  absl::StatusOr<std::unique_ptr<Source>> OpenToRead(const Path& path) override;
  absl::StatusOr<std::unique_ptr<WritableFile>> OpenToWrite(const Path& path) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Remove(const Path& path) override;
  absl::Status MakeDirectory(const Path& path) override;
  absl::Status SyncDirectory(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const Path& path) override;
  absl::StatusOr<bool> Exists(const Path& path) override;
  absl::StatusOr<uint64_t> FreeBytes(const Path& /*path*/) override { return uint64_t{1} << 40; }

 private:
  struct Inode {
    std::string bytes, durable_bytes;
    std::map<std::string, std::shared_ptr<Inode>> names, durable_names;
  };
  class File;

  // These need the lock.
  std::shared_ptr<Inode> Find(const Path& path) const;
  absl::Status Change();
  // Counts a change in the directory that holds `path`, and returns that.
  absl::StatusOr<std::shared_ptr<Inode>> ChangeIn(const Path& path);
  static void Revert(Inode& inode, Survivors survivors);

  mutable std::mutex mu_;
  const std::shared_ptr<Inode> root_ = std::make_shared<Inode>();
  int changes_left_ = -1;
  absl::Status error_;
  bool failed_ = false;
  bool ignore_syncs_ = false;
};

// Bytes in memory.
class StringSource final : public Source {
 public:
  StringSource(std::string name, std::string bytes)
      : name_(std::move(name)), bytes_(std::move(bytes)) {}

  std::string name() const override { return name_; }
  uint64_t size() const override { return bytes_.size(); }
  absl::Status ReadAt(uint64_t offset, MutableBytes out) const override;

 private:
  const std::string name_;
  const std::string bytes_;
};

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_FAKE_FILE_SYSTEM_H_
