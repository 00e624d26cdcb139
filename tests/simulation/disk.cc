#include "tests/simulation/disk.h"

#include "proto/status_macros.h"
#include "server/api/access.h"

namespace paramd::sim {

class SimulatedDisk::File final : public WritableFile {
 public:
  File(SimulatedDisk& disk, Path path, std::unique_ptr<WritableFile> file)
      : disk_(disk), path_(std::move(path)), file_(std::move(file)) {}

  absl::Status WriteAt(uint64_t offset, Bytes bytes) override {
    RETURN_IF_ERROR(disk_.Serve(Access::kGrow, path_));
    return file_->WriteAt(offset, bytes);
  }

  absl::Status Sync() override {
    RETURN_IF_ERROR(disk_.Serve(Access::kSync, path_));
    return file_->Sync();
  }

 private:
  SimulatedDisk& disk_;
  const Path path_;
  const std::unique_ptr<WritableFile> file_;
};

void SimulatedDisk::SetFault(Fault fault, std::string mount) {
  fault_ = fault;
  mount_ = std::move(mount);
  scheduler_.Wake(this);
}

void SimulatedDisk::LosePower() {
  using enum testing::FakeFileSystem::Survivors;
  files_.Reboot(scheduler_.OneOf({kNothing, kNames}));
}

SimulatedDisk::Fault SimulatedDisk::FaultAt(const Path& path) const {
  return path.native().starts_with(mount_) ? fault_ : Fault::kNone;
}

// The codes are those that the real file system gives for ENOSPC, EROFS and EIO.
absl::Status SimulatedDisk::Serve(Access access, const Path& path) {
  Sleep(scheduler_.Between(absl::ZeroDuration(),
                           access == Access::kSync ? sync_time_ : absl::Microseconds(100)));
  scheduler_.Await(this, [&] { return FaultAt(path) != Fault::kHung; });
  const Fault fault = access == Access::kRead ? Fault::kNone : FaultAt(path);
  if (fault == Fault::kFull && access == Access::kGrow)
    return absl::ResourceExhaustedError("No space left on device");
  if (fault == Fault::kReadOnly) return absl::PermissionDeniedError("Read-only file system");
  if (fault == Fault::kBroken && scheduler_.Chance(0.5))
    return absl::FailedPreconditionError("Input/output error");
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<WritableFile>> SimulatedDisk::OpenToWrite(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kChange, path));
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> file, files_.OpenToWrite(path));
  return std::make_unique<File>(*this, path, std::move(file));
}

absl::StatusOr<std::unique_ptr<Source>> SimulatedDisk::OpenToRead(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kRead, path));
  return files_.OpenToRead(path);
}

absl::Status SimulatedDisk::Rename(const Path& from, const Path& to) {
  RETURN_IF_ERROR(Serve(Access::kChange, to));
  return files_.Rename(from, to);
}

absl::Status SimulatedDisk::Remove(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kChange, path));
  return files_.Remove(path);
}

absl::Status SimulatedDisk::MakeDirectory(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kGrow, path));
  return files_.MakeDirectory(path);
}

absl::Status SimulatedDisk::SyncDirectory(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kSync, path));
  return files_.SyncDirectory(path);
}

absl::StatusOr<std::vector<std::string>> SimulatedDisk::List(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kRead, path));
  return files_.List(path);
}

absl::StatusOr<bool> SimulatedDisk::Exists(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kRead, path));
  return files_.Exists(path);
}

absl::StatusOr<uint64_t> SimulatedDisk::FreeBytes(const Path& path) {
  RETURN_IF_ERROR(Serve(Access::kRead, path));
  return FaultAt(path) == Fault::kFull ? 0 : files_.FreeBytes(path);
}

}  // namespace paramd::sim
