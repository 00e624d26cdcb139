#ifndef PARAMD_PROTO_STORAGE_CHUNKED_SOURCE_H_
#define PARAMD_PROTO_STORAGE_CHUNKED_SOURCE_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/strings/cord.h"
#include "proto/storage/file_system.h"

namespace paramd {

// Returns the `bytes` from `offset` on.
using ChunkFetcher = std::function<absl::StatusOr<absl::Cord>(uint64_t offset, uint32_t bytes)>;

// A file of another process. It is quick to read from front to back.
std::unique_ptr<Source> OpenChunked(std::string name, uint64_t size, ChunkFetcher fetch);

}  // namespace paramd

#endif  // PARAMD_PROTO_STORAGE_CHUNKED_SOURCE_H_
