#ifndef PARAMD_SERVER_RUNTIME_RUNTIME_H_
#define PARAMD_SERVER_RUNTIME_RUNTIME_H_

#include "server/runtime/disk.h"
#include "server/runtime/options.h"
#include "server/runtime/problems.h"
#include "server/store/memory.h"

namespace paramd {

// What a process has once, whichever shards it holds in turn. Thread-safe.
struct Runtime {
  Runtime(const NodeOptions& options, FileSystem& fs)
      : data(fs, options.data_dir, options.disk_timeout),
        backup(fs, options.backup_dir, options.disk_timeout),
        memory(options.max_memory_bytes, options.quotas, options.max_load_bytes) {}

  // Probes the data directory now, for a caller that is about to rely on it and cannot wait long.
  absl::Status CheckDisk() const { return data.Hurried(absl::Milliseconds(1500)).Probe(); }

  Problems problems;
  Disk data;
  Disk backup;
  MemoryBudget memory;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_RUNTIME_H_
