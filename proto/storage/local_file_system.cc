// The operating system's files. They are read with pread, not mapped: a mapped file that fails or
// shrinks kills the process.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "proto/base/descriptor.h"
#include "proto/status_macros.h"
#include "proto/storage/file_system.h"

namespace paramd {
namespace {

absl::Status Outcome(int error, std::string_view action, const Path& path) {
  if (error == 0) return absl::OkStatus();
  const absl::Status status =
      absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
  // Abseil maps EIO to UNAVAILABLE, which would have clients try again.
  return absl::IsUnavailable(status) || absl::IsUnknown(status)
             ? absl::FailedPreconditionError(status.message())
             : status;
}

absl::Status Checked(int64_t result, std::string_view action, const Path& path) {
  return Outcome(result < 0 ? errno : 0, action, path);
}

absl::StatusOr<Descriptor> Open(const Path& path, int flags) {
  Descriptor fd(open(path.c_str(), flags | O_CLOEXEC, 0666));
  RETURN_IF_ERROR(Checked(fd.get(), "open", path));
  return fd;
}

class LocalSource final : public Source {
 public:
  LocalSource(Descriptor fd, Path path, uint64_t size)
      : fd_(std::move(fd)), path_(std::move(path)), size_(size) {}

  std::string name() const override { return path_.string(); }
  uint64_t size() const override { return size_; }

  absl::Status ReadAt(uint64_t offset, MutableBytes out) const override {
    while (!out.empty()) {
      const ssize_t got =
          TEMP_FAILURE_RETRY(pread(fd_.get(), out.data(), out.size(), static_cast<off_t>(offset)));
      // A bad sector is damage, for which there may be another copy.
      if (got < 0) return absl::DataLossError(Checked(got, "read", path_).message());
      if (got == 0) return absl::DataLossError(absl::StrCat(name(), " ends early"));
      out.remove_prefix(got);
      offset += got;
    }
    return absl::OkStatus();
  }

  size_t ReadCached(uint64_t offset, MutableBytes out) const override {
    const iovec into{out.data(), out.size()};
    return std::max<ssize_t>(preadv2(fd_.get(), &into, 1, static_cast<off_t>(offset), RWF_NOWAIT),
                             0);
  }

 private:
  const Descriptor fd_;
  const Path path_;
  const uint64_t size_;
};

class LocalWritableFile final : public WritableFile {
 public:
  LocalWritableFile(Descriptor fd, Path path) : fd_(std::move(fd)), path_(std::move(path)) {}

  absl::Status WriteAt(uint64_t offset, Bytes bytes) override {
    unflushed_ += bytes.size();
    while (!bytes.empty()) {
      const ssize_t written = TEMP_FAILURE_RETRY(
          pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
      RETURN_IF_ERROR(Checked(written, "write", path_));
      bytes.remove_prefix(written);
      offset += written;
    }
    return unflushed_ < kFlushBytes ? absl::OkStatus() : Flush(offset);
  }

  absl::Status Sync() override { return Checked(fsync(fd_.get()), "sync", path_); }

 private:
  static constexpr size_t kFlushBytes = size_t{16} << 20;
  static constexpr uint64_t kBacklogBytes = 4 * kFlushBytes;

  // Lets the disk work while more is written, and waits for what lies far behind `end`. Otherwise
  // Sync could find gigabytes to write, and a slow disk would look like one that hangs.
  absl::Status Flush(uint64_t end) {
    unflushed_ = 0;
    sync_file_range(fd_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    if (end <= kBacklogBytes) return absl::OkStatus();
    const int result = sync_file_range(fd_.get(), 0, static_cast<off_t>(end - kBacklogBytes),
                                       SYNC_FILE_RANGE_WAIT_BEFORE);
    // The kernel reports a failed write once, so Sync would not see it again.
    return result < 0 && errno == ENOSYS ? absl::OkStatus() : Checked(result, "write", path_);
  }

  const Descriptor fd_;
  const Path path_;
  size_t unflushed_ = 0;
};

class LocalFileSystem final : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<Source>> OpenToRead(const Path& path) override {
    // O_NONBLOCK keeps a FIFO from blocking the open, and means nothing to a regular file.
    ASSIGN_OR_RETURN(Descriptor fd, Open(path, O_RDONLY | O_NONBLOCK));
    struct stat status{};
    RETURN_IF_ERROR(Checked(fstat(fd.get(), &status), "inspect", path));
    if (!S_ISREG(status.st_mode)) {
      return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not a regular file"));
    }
    return std::make_unique<LocalSource>(std::move(fd), path, status.st_size);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> OpenToWrite(const Path& path) override {
    ASSIGN_OR_RETURN(Descriptor fd, Open(path, O_WRONLY | O_CREAT));
    return std::make_unique<LocalWritableFile>(std::move(fd), path);
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    return Checked(rename(from.c_str(), to.c_str()), "rename a file to", to);
  }

  absl::Status Remove(const Path& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return Outcome(error.value(), "remove", path);
  }

  absl::Status MakeDirectory(const Path& path) override {
    std::error_code error;
    std::filesystem::create_directory(path, error);
    return Outcome(error.value(), "create", path);
  }

  absl::Status SyncDirectory(const Path& path) override {
    ASSIGN_OR_RETURN(const Descriptor fd, Open(path, O_RDONLY | O_DIRECTORY));
    return Checked(fsync(fd.get()), "sync", path);
  }

  absl::StatusOr<std::vector<std::string>> List(const Path& path) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(path, error), end; entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error.value() != ENOENT) RETURN_IF_ERROR(Outcome(error.value(), "list", path));
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<bool> IsEmpty(const Path& path) override {
    std::error_code error;
    const bool empty = std::filesystem::is_empty(path, error);
    RETURN_IF_ERROR(Outcome(error.value(), "list", path));
    return empty;
  }

  absl::StatusOr<bool> Exists(const Path& path) override {
    if (access(path.c_str(), F_OK) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR) return false;
    return Outcome(errno, "look for", path);
  }

  absl::StatusOr<uint64_t> FreeBytes(const Path& path) override {
    std::error_code error;
    const std::filesystem::space_info space = std::filesystem::space(path, error);
    RETURN_IF_ERROR(Outcome(error.value(), "measure", path));
    return space.available;
  }
};

}  // namespace

FileSystem& FileSystem::Local() {
  static absl::NoDestructor<LocalFileSystem> local;
  return *local;
}

}  // namespace paramd
