#include "server/runtime/disk.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/cords.h"
#include "proto/base/environment.h"
#include "proto/base/executor.h"

namespace paramd {
namespace {

absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

}  // namespace

template <typename Call>
auto Disk::Run(std::string_view action, Call call) const {
  auto result = calls_->Run(action, std::move(call), most_);
  // These are the codes of EROFS and of EIO.
  if (const absl::Status status = StatusOf(result);
      absl::IsPermissionDenied(status) || absl::IsFailedPrecondition(status))
    result = absl::UnavailableError(status.message());
  return result;
}

// A call that is abandoned must not touch the caller's memory, so the disk reads into a buffer of
// the call's own, and writes from one. To close a file can hang too, so nobody waits for that.
class Disk::Reader final : public Source {
 public:
  Reader(const Disk& disk, std::unique_ptr<Source> file) : disk_(disk), file_(std::move(file)) {}
  ~Reader() override {
    Detach([file = std::move(file_)] {});
  }

  std::string name() const override { return file_->name(); }
  uint64_t size() const override { return file_->size(); }

  absl::Status ReadAt(uint64_t offset, MutableBytes out) const override {
    const size_t cached = file_->ReadCached(offset, out);
    out.remove_prefix(cached);
    if (out.empty()) return absl::OkStatus();
    const auto buffer = std::make_shared<Buffer>(out.size());
    RETURN_IF_ERROR(disk_.Run("a read", [file = file_, start = offset + cached, buffer] {
      return file->ReadAt(start, {buffer->data(), buffer->size()});
    }));
    std::copy_n(buffer->data(), out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  const Disk disk_;
  std::shared_ptr<const Source> file_;
};

class Disk::Writer final : public WritableFile {
 public:
  Writer(const Disk& disk, std::unique_ptr<WritableFile> file)
      : disk_(disk), file_(std::move(file)) {}
  ~Writer() override {
    Detach([file = std::move(file_)] {});
  }

  absl::Status WriteAt(uint64_t offset, Bytes bytes) override {
    Buffer copy(bytes.size());
    std::ranges::copy(bytes, copy.data());
    return disk_.Run("a write", [file = file_, offset, copy = std::move(copy)] {
      return file->WriteAt(offset, {copy.data(), copy.size()});
    });
  }

  absl::Status Sync() override {
    return disk_.Run("a sync", [file = file_] { return file->Sync(); });
  }

 private:
  const Disk disk_;
  std::shared_ptr<WritableFile> file_;
};

Disk::Disk(FileSystem& base, Path directory, absl::Duration timeout)
    : base_(&base),
      directory_(std::move(directory)),
      calls_(std::make_shared<BoundedCalls>(directory_.string(), timeout)) {}

absl::Status Disk::Probe() {
  // Two probes can run at once. The next start removes a file with this suffix.
  const Path path =
      directory_ / absl::StrCat("probe.", absl::Hex(RandomId()), AtomicFile::kTemporarySuffix);
  return Run("a test write", [base = base_, path]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, base->OpenToWrite(path));
    // Anything smaller could fit in the inode of a full disk.
    absl::Status status = file->WriteAt(0, std::vector<std::byte>(4096));
    if (status.ok()) status = file->Sync();
    status.Update(base->Remove(path));
    return status;
  });
}

absl::StatusOr<std::unique_ptr<Source>> Disk::OpenToRead(const Path& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<Source> file,
                   Run("an open", [base = base_, path] { return base->OpenToRead(path); }));
  return std::make_unique<Reader>(*this, std::move(file));
}

absl::StatusOr<std::unique_ptr<WritableFile>> Disk::OpenToWrite(const Path& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> file,
                   Run("an open", [base = base_, path] { return base->OpenToWrite(path); }));
  return std::make_unique<Writer>(*this, std::move(file));
}

absl::Status Disk::Rename(const Path& from, const Path& to) {
  return Run("a rename", [base = base_, from, to] { return base->Rename(from, to); });
}

absl::Status Disk::Remove(const Path& path) {
  return Run("a removal", [base = base_, path] { return base->Remove(path); });
}

absl::Status Disk::MakeDirectory(const Path& path) {
  return Run("a mkdir", [base = base_, path] { return base->MakeDirectory(path); });
}

absl::Status Disk::SyncDirectory(const Path& path) {
  return Run("a sync", [base = base_, path] { return base->SyncDirectory(path); });
}

absl::StatusOr<std::vector<std::string>> Disk::List(const Path& path) {
  return Run("a listing", [base = base_, path] { return base->List(path); });
}

absl::StatusOr<bool> Disk::IsEmpty(const Path& path) {
  return Run("a listing", [base = base_, path] { return base->IsEmpty(path); });
}

absl::StatusOr<bool> Disk::Exists(const Path& path) {
  return Run("a look-up", [base = base_, path] { return base->Exists(path); });
}

absl::StatusOr<uint64_t> Disk::FreeBytes(const Path& path) {
  return Run("a look-up", [base = base_, path] { return base->FreeBytes(path); });
}

}  // namespace paramd
