#ifndef PARAMD_SERVER_SHARD_LEDGER_COPY_H_
#define PARAMD_SERVER_SHARD_LEDGER_COPY_H_

#include <cstdint>

#include "absl/status/status.h"
#include "proto/base/mutex.h"
#include "proto/status_macros.h"
#include "proto/storage/file_system.h"
#include "server/checkpoint/ledger_file.h"
#include "server/runtime/options.h"

namespace paramd {

// The newest ledger that a shard has heard of, and its file. Thread-safe.
class LedgerCopy {
 public:
  LedgerCopy(FileSystem& fs, const NodeOptions& options) : file_(fs, options) {}

  absl::Status Load() {
    ASSIGN_OR_RETURN(v1::Ledger stored, file_.Read());
    Update(stored, /*addition=*/false);
    return absl::OkStatus();
  }

  // In memory only.
  void Update(const v1::Ledger& ledger, bool addition) {
    const MutexLock lock(mu_);
    if (!addition) ledger_.Clear();
    ledger_.MergeFrom(ledger);
  }

  // Returns what `read` makes of the ledger. It must not block.
  template <typename Reader>
  auto Read(const Reader& read) const {
    const ReaderMutexLock lock(mu_);
    return std::invoke(read, ledger_);
  }
  v1::Ledger Copy() const { return Read(std::identity()); }
  uint64_t version() const { return Read(&v1::Ledger::version); }

  // The leader writes each decision here before any shard hears of it, even its own.
  LedgerFile& file() { return file_; }

 private:
  LedgerFile file_;
  mutable Mutex mu_;
  v1::Ledger ledger_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_LEDGER_COPY_H_
