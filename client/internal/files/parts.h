// Moves the parts of a snapshot between the shards and this machine.

#ifndef PARAMD_CLIENT_INTERNAL_FILES_PARTS_H_
#define PARAMD_CLIENT_INTERNAL_FILES_PARTS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "client/internal/cluster/session.h"
#include "proto/state.pb.h"
#include "proto/storage/file_system.h"
#include "proto/storage/snapshot_files.h"

namespace paramd::internal {

// A part as its shard holds it. It is quick to read from front to back.
std::unique_ptr<Source> OpenRemotePart(Session& session, const v1::Manifest& manifest,
                                       uint32_t part);

// Sends a part to one shard, for the restore with this id.
absl::Status UploadPart(Session& session, const Source& source, uint64_t restore, uint32_t part,
                        uint32_t shard, const OnBytes& on_bytes);

// Adds bytes up and reports the sum, from one thread at a time.
OnBytes CountBytes(std::string_view activity, uint64_t total,
                   const std::function<void(std::string_view, uint64_t, uint64_t)>& report);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_FILES_PARTS_H_
