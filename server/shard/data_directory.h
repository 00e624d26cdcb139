#ifndef PARAMD_SERVER_SHARD_DATA_DIRECTORY_H_
#define PARAMD_SERVER_SHARD_DATA_DIRECTORY_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "server/runtime/options.h"
#include "server/runtime/runtime.h"

namespace paramd {

// What a data directory holds.
struct DirectoryContents {
  // 0 for a new directory.
  uint64_t cluster = 0;
  std::optional<v1::StoredCopy> stored;
};

// Checks a data directory before any shard is opened on it, and tidies it.
absl::StatusOr<DirectoryContents> InspectDirectory(const NodeOptions& options, Runtime& runtime);

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_DATA_DIRECTORY_H_
