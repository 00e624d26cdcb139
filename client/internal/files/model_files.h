#ifndef PARAMD_CLIENT_INTERNAL_FILES_MODEL_FILES_H_
#define PARAMD_CLIENT_INTERNAL_FILES_MODEL_FILES_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/internal/files/safetensors.h"
#include "proto/storage/file_system.h"

namespace paramd::internal {

// The safetensors files of one model, as if they were one.
struct ModelFiles {
  // `path` is a safetensors file, or an index whose "weight_map" gives the file of each tensor, or
  // a directory that has one of the two under the name that Hugging Face's libraries use.
  static absl::StatusOr<ModelFiles> Open(const Path& path);

  uint64_t bytes() const;

  std::vector<std::unique_ptr<Source>> files;
  Safetensors contents;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_FILES_MODEL_FILES_H_
