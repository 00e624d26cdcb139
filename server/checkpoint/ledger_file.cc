#include "server/checkpoint/ledger_file.h"

#include <memory>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "proto/status_macros.h"
#include "proto/storage/records.h"

namespace paramd {

absl::StatusOr<v1::Ledger> LedgerFile::Read() {
  const MutexLock lock(mu_);
  ASSIGN_OR_RETURN(const std::vector<std::string> names, fs_.List(directory_));
  // Newest first, back to the last whole ledger.
  std::vector<v1::LedgerRecord> records;
  for (const std::string& name : std::views::reverse(names)) {
    if (name.ends_with(AtomicFile::kTemporarySuffix)) continue;
    v1::LedgerRecord& record = records.emplace_back();
    RETURN_IF_ERROR(ReadMessageFile(fs_, directory_ / name, RecordKind::kLedger, record));
    if ((record.shards() == 0) != options_.pooled()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is of a cluster %s --etcd. Start it as it was, run `paramctl snapshot save NAME --to "
          "DIR`, and `paramctl snapshot restore --from DIR` on a cluster with new data directories",
          options_.data_dir.string(), options_.pooled() ? "without" : "with"));
    }
    if (record.shard() != shard() || record.shards() != options_.peers.size()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s holds shard %d of %d, but --peers makes this process shard %d of %d. Start it in its "
          "old place. To change the shard count, run `paramctl snapshot save NAME --to DIR` there, "
          "and `paramctl snapshot restore --from DIR` on a cluster with new data directories",
          options_.data_dir.string(), record.shard(), record.shards(), options_.shard,
          options_.peers.size()));
    }
    if (!record.addition()) break;
  }
  v1::Ledger ledger;
  for (const v1::LedgerRecord& record : std::views::reverse(records)) {
    if (record.addition() &&
        (ledger.version() == 0 || record.ledger().version() != ledger.version() + 1)) {
      return absl::DataLossError(absl::StrFormat("%s is damaged: version %d is missing",
                                                 directory_.string(),
                                                 record.ledger().version() - 1));
    }
    ledger.MergeFrom(record.ledger());
  }
  version_ = ledger.version();
  return ledger;
}

void LedgerFile::KeepReserve(size_t ledger_bytes) {
  constexpr size_t kLeastBytes = size_t{64} << 10;
  if (reserved_bytes_ > 2 * ledger_bytes) return;
  const std::vector<std::byte> filler(kLeastBytes + (4 * ledger_bytes));
  const absl::StatusOr<std::unique_ptr<WritableFile>> file = fs_.OpenToWrite(ReserveFile());
  if (file.ok() && (*file)->WriteAt(0, filler).ok()) reserved_bytes_ = filler.size();
}

bool LedgerFile::in_doubt() {
  const MutexLock lock(mu_);
  return in_doubt_;
}

absl::Status LedgerFile::Replace(const v1::Ledger& ledger) {
  mu_.lock();
  version_ = 0;
  mu_.unlock();
  return Write(ledger, /*addition=*/false);
}

absl::Status LedgerFile::Write(const v1::Ledger& ledger, bool addition) {
  const MutexLock lock(mu_);
  if (ledger.version() <= version_) return absl::OkStatus();
  if (addition && ledger.version() != version_ + 1) {
    return absl::FailedPreconditionError("the ledger on disk is behind");
  }
  v1::LedgerRecord record;
  record.set_shard(shard());
  record.set_shards(options_.peers.size());
  record.set_addition(addition);
  *record.mutable_ledger() = ledger;
  const std::string name = absl::StrFormat("%020d", ledger.version());
  const auto write = [&] {
    return WriteMessageFile(fs_, directory_ / name, RecordKind::kLedger, record);
  };
  // A new standby's ledger can be of the version that the disk has from an earlier tenure.
  const bool overwrites = version_ == 0 && fs_.Exists(directory_ / name).value_or(true);
  absl::Status status = write();
  if (absl::IsResourceExhausted(status) && !addition && fs_.Remove(ReserveFile()).ok()) {
    reserved_bytes_ = 0;
    status = write();
  }
  if (!status.ok()) {
    // The rename may have been done. A decision that was called off must not turn up later.
    if (!overwrites && fs_.Exists(directory_ / name).value_or(true))
      in_doubt_ = !fs_.Remove(directory_ / name).ok() || !fs_.SyncDirectory(directory_).ok();
    return status;
  }
  in_doubt_ = false;
  version_ = ledger.version();
  if (addition) return absl::OkStatus();
  // Read passes over older files, so it does no harm if they stay.
  for (const std::string& other : fs_.List(directory_).value_or(std::vector<std::string>())) {
    if (other != name) fs_.Remove(directory_ / other).IgnoreError();
  }
  KeepReserve(record.ByteSizeLong());
  return absl::OkStatus();
}

}  // namespace paramd
