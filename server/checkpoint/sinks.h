// The two ends that a capture can run into: a file, or a hash.

#ifndef PARAMD_SERVER_CHECKPOINT_SINKS_H_
#define PARAMD_SERVER_CHECKPOINT_SINKS_H_

#include "absl/numeric/int128.h"
#include "absl/status/statusor.h"
#include "proto/storage/file_system.h"
#include "proto/storage/records.h"
#include "proto/storage/snapshot_files.h"
#include "server/checkpoint/capture.h"

namespace paramd {

// Writes the state stream. The file appears whole and durable, or not at all.
absl::StatusOr<FileSum> WriteStream(Capture& capture, FileSystem& fs, const Path& path,
                                    const OnBytes& on_bytes);

// The sum of a hash of each block and each row. Sums of shards add up to the same on any placement.
absl::StatusOr<absl::uint128> DigestPages(Capture& capture, const OnBytes& on_bytes);

// What a tensor's name and counts add to a digest.
absl::uint128 DigestCounts(const v1::TensorInfo& info);

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_SINKS_H_
