// A job's weights as a safetensors file. A dense parameter is one tensor. A table is two: NAME, its
// stored rows, and NAME.ids. The metadata holds each definition under "paramd:NAME". A second
// name has a copy of its tensor.

#ifndef PARAMD_CLIENT_INTERNAL_FILES_WEIGHTS_FILE_H_
#define PARAMD_CLIENT_INTERNAL_FILES_WEIGHTS_FILE_H_

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/admin.h"
#include "client/client.h"
#include "client/internal/files/safetensors.h"
#include "proto/storage/file_system.h"
#include "proto/storage/snapshot_files.h"

namespace paramd::internal {

inline constexpr std::string_view kIdsSuffix = ".ids";
inline constexpr std::string_view kDefinitionPrefix = "paramd:";

absl::Status ExportWeights(const v1::Manifest& snapshot,
                           const std::vector<std::unique_ptr<Source>>& parts, AtomicFile& out,
                           const OnBytes& on_bytes);

absl::StatusOr<int> ImportWeights(Client& client, const Safetensors& file,
                                  const ImportOptions& options, const OnBytes& on_bytes);

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_FILES_WEIGHTS_FILE_H_
