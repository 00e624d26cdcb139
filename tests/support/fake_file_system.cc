#include "tests/support/fake_file_system.h"

#include <algorithm>
#include <utility>

#include "proto/status_macros.h"

namespace paramd::testing {
namespace {

absl::Status Missing(const Path& path) {
  return absl::NotFoundError("there is no " + path.string());
}

}  // namespace

class FakeFileSystem::File final : public WritableFile {
 public:
  File(FakeFileSystem& fs, std::shared_ptr<Inode> inode) : fs_(fs), inode_(std::move(inode)) {}

  absl::Status WriteAt(uint64_t offset, Bytes bytes) override {
    const std::scoped_lock lock(fs_.mu_);
    RETURN_IF_ERROR(fs_.Change());
    inode_->bytes.resize(std::max(inode_->bytes.size(), offset + bytes.size()));
    inode_->bytes.replace(offset, bytes.size(), AsText(bytes));
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    const std::scoped_lock lock(fs_.mu_);
    RETURN_IF_ERROR(fs_.Change());
    if (!fs_.ignore_syncs_) inode_->durable_bytes = inode_->bytes;
    return absl::OkStatus();
  }

 private:
  FakeFileSystem& fs_;
  const std::shared_ptr<Inode> inode_;
};

void FakeFileSystem::FailAfter(int changes, absl::Status error) {
  const std::scoped_lock lock(mu_);
  changes_left_ = changes;
  error_ = std::move(error);
  failed_ = false;
}

bool FakeFileSystem::failed() const {
  const std::scoped_lock lock(mu_);
  return failed_;
}

void FakeFileSystem::Mend() { FailAfter(-1); }

void FakeFileSystem::IgnoreSyncs() {
  const std::scoped_lock lock(mu_);
  ignore_syncs_ = true;
}

void FakeFileSystem::Revert(Inode& inode, Survivors survivors) {
  if (survivors != Survivors::kEverything) inode.bytes = inode.durable_bytes;
  if (survivors == Survivors::kNothing) inode.names = inode.durable_names;
  inode.durable_bytes = inode.bytes;
  inode.durable_names = inode.names;
  for (const auto& [name, child] : inode.names) Revert(*child, survivors);
}

void FakeFileSystem::Reboot(Survivors survivors) {
  Mend();
  const std::scoped_lock lock(mu_);
  Revert(*root_, survivors);
}

std::string FakeFileSystem::Contents(const Path& path) {
  const std::scoped_lock lock(mu_);
  return Find(path)->bytes;
}

void FakeFileSystem::Overwrite(const Path& path, const std::string& contents) {
  const std::scoped_lock lock(mu_);
  Find(path)->durable_bytes = Find(path)->bytes = contents;
}

std::shared_ptr<FakeFileSystem::Inode> FakeFileSystem::Find(const Path& path) const {
  std::shared_ptr<Inode> inode = root_;
  for (const Path& name : path.relative_path()) {
    const auto child = inode->names.find(name);
    if (child == inode->names.end()) return nullptr;
    inode = child->second;
  }
  return inode;
}

absl::Status FakeFileSystem::Change() {
  if (changes_left_ > 0)
    --changes_left_;
  else if (changes_left_ == 0)
    failed_ = true;
  return failed_ ? error_ : absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<FakeFileSystem::Inode>> FakeFileSystem::ChangeIn(const Path& path) {
  RETURN_IF_ERROR(Change());
  std::shared_ptr<Inode> directory = Find(path.parent_path());
  if (directory == nullptr) return Missing(path.parent_path());
  return directory;
}

absl::StatusOr<std::unique_ptr<Source>> FakeFileSystem::OpenToRead(const Path& path) {
  const std::scoped_lock lock(mu_);
  const std::shared_ptr<Inode> inode = Find(path);
  if (inode == nullptr) return Missing(path);
  return std::make_unique<StringSource>(path, inode->bytes);
}

absl::StatusOr<std::unique_ptr<WritableFile>> FakeFileSystem::OpenToWrite(const Path& path) {
  RETURN_IF_ERROR(MakeDirectory(path));  // An inode serves as either.
  const std::scoped_lock lock(mu_);
  std::shared_ptr<Inode> inode = Find(path);
  if (inode == nullptr) return Missing(path);
  return std::make_unique<File>(*this, std::move(inode));
}

absl::Status FakeFileSystem::Rename(const Path& from, const Path& to) {
  const std::scoped_lock lock(mu_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Inode> directory, ChangeIn(to));
  const std::shared_ptr<Inode> inode = Find(from);
  if (inode == nullptr) return Missing(from);
  Find(from.parent_path())->names.erase(from.filename());
  directory->names[to.filename()] = inode;
  return absl::OkStatus();
}

absl::Status FakeFileSystem::Remove(const Path& path) {
  // One name at a time, as the real thing does, so that the power can fail in between.
  ASSIGN_OR_RETURN(const std::vector<std::string> names, List(path));
  for (const std::string& name : names) RETURN_IF_ERROR(Remove(path / name));
  const std::scoped_lock lock(mu_);
  if (Find(path) == nullptr) return absl::OkStatus();
  // A full disk can still delete.
  if (!absl::IsResourceExhausted(error_)) RETURN_IF_ERROR(Change());
  Find(path.parent_path())->names.erase(path.filename());
  return absl::OkStatus();
}

absl::Status FakeFileSystem::MakeDirectory(const Path& path) {
  const std::scoped_lock lock(mu_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Inode> directory, ChangeIn(path));
  directory->names.try_emplace(path.filename(), std::make_shared<Inode>());
  return absl::OkStatus();
}

absl::Status FakeFileSystem::SyncDirectory(const Path& path) {
  const std::scoped_lock lock(mu_);
  ASSIGN_OR_RETURN(const std::shared_ptr<Inode> directory, ChangeIn(path / "."));
  directory->durable_names = directory->names;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> FakeFileSystem::List(const Path& path) {
  const std::scoped_lock lock(mu_);
  std::vector<std::string> names;
  if (const std::shared_ptr<Inode> directory = Find(path)) {
    for (const auto& [name, inode] : directory->names) names.push_back(name);
  }
  return names;
}

absl::StatusOr<bool> FakeFileSystem::Exists(const Path& path) {
  const std::scoped_lock lock(mu_);
  return Find(path) != nullptr;
}

absl::Status StringSource::ReadAt(uint64_t offset, MutableBytes out) const {
  if (offset > bytes_.size() || out.size() > bytes_.size() - offset)
    return absl::DataLossError(name_ + " ends early");
  std::ranges::copy(AsBytes(bytes_).subspan(offset, out.size()), out.begin());
  return absl::OkStatus();
}

}  // namespace paramd::testing
