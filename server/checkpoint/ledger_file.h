#ifndef PARAMD_SERVER_CHECKPOINT_LEDGER_FILE_H_
#define PARAMD_SERVER_CHECKPOINT_LEDGER_FILE_H_

#include <cstdint>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "proto/state.pb.h"
#include "proto/storage/file_system.h"
#include "server/runtime/options.h"

namespace paramd {

// A shard's durable copy of the ledger: a directory with one file for each version since the last
// whole one. Creating a tensor adds a small file, so it costs the same however many there are.
//
// A reserve file holds room for it. On a full disk, shards could otherwise not rejoin, and no
// snapshot could be removed. Thread-safe.
class LedgerFile {
 public:
  LedgerFile(FileSystem& fs, const NodeOptions& options)
      : fs_(fs), options_(options), directory_(options.data_dir / "ledger") {}

  // Empty for a new data directory. Refuses one that has another place in the cluster.
  absl::StatusOr<v1::Ledger> Read();

  // Writes a whole ledger, or an addition to the previous version. Does nothing if that version is
  // already written.
  absl::Status Write(const v1::Ledger& ledger, bool addition);

  // Takes on a primary's ledger. A former leader can have a later version, which nobody else saw.
  absl::Status Replace(const v1::Ledger& ledger);

  // Whether a write that failed may have left its file, which the next start would then follow.
  bool in_doubt();

 private:
  uint32_t shard() const { return options_.pooled() ? 0 : options_.shard; }
  Path ReserveFile() const { return options_.data_dir / "reserve"; }
  void KeepReserve(size_t ledger_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  FileSystem& fs_;
  const NodeOptions& options_;
  const Path directory_;
  Mutex mu_;
  uint64_t version_ ABSL_GUARDED_BY(mu_) = 0;
  size_t reserved_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  bool in_doubt_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_LEDGER_FILE_H_
