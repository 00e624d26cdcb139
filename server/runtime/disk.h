// A directory's file system, on which no call waits for ever.

#ifndef PARAMD_SERVER_RUNTIME_DISK_H_
#define PARAMD_SERVER_RUNTIME_DISK_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "proto/storage/file_system.h"
#include "server/runtime/bounded_calls.h"

namespace paramd {

// A disk that hangs, is read-only or gives I/O errors is UNAVAILABLE: callers try again, because it
// may be mended, or another process may take this one's place. Thread-safe.
class Disk final : public FileSystem {
 public:
  // `base` must outlive any call that hangs in it.
  Disk(FileSystem& base, Path directory, absl::Duration timeout);

  // The same disk, for a caller that can wait only so long.
  Disk Hurried(absl::Duration most) const { return {*this, most}; }

  // Writes a file and syncs it, which is the only way to know that the disk would take a snapshot.
  absl::Status Probe();

  const Path& directory() const { return directory_; }
  BoundedCalls& calls() { return *calls_; }

  absl::StatusOr<std::unique_ptr<Source>> OpenToRead(const Path& path) override;
  absl::StatusOr<std::unique_ptr<WritableFile>> OpenToWrite(const Path& path) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Remove(const Path& path) override;
  absl::Status MakeDirectory(const Path& path) override;
  absl::Status SyncDirectory(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const Path& path) override;
  absl::StatusOr<bool> IsEmpty(const Path& path) override;
  absl::StatusOr<bool> Exists(const Path& path) override;
  absl::StatusOr<uint64_t> FreeBytes(const Path& path) override;

 private:
  class Reader;
  class Writer;

  Disk(const Disk& whole, absl::Duration most)
      : base_(whole.base_), directory_(whole.directory_), calls_(whole.calls_), most_(most) {}

  template <typename Call>
  auto Run(std::string_view action, Call call) const;

  FileSystem* const base_;
  const Path directory_;
  const std::shared_ptr<BoundedCalls> calls_;
  const absl::Duration most_ = absl::InfiniteDuration();
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_DISK_H_
