// A snapshot as a directory: a manifest, and one state stream for each shard that saved it.

#ifndef PARAMD_PROTO_STORAGE_SNAPSHOT_FILES_H_
#define PARAMD_PROTO_STORAGE_SNAPSHOT_FILES_H_

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/placement.h"
#include "proto/state.pb.h"
#include "proto/storage/file_system.h"
#include "proto/storage/records.h"

namespace paramd {

inline constexpr std::string_view kManifestFile = "manifest";

Path PartPath(const Path& directory, uint32_t part);

SlotSet SlotsOf(const v1::Manifest::Part& part);
SlotSet SlotsOf(const v1::StreamHeader& header);
// `slots` are not empty.
void SetSlots(const SlotSet& slots, v1::Manifest::Part& part);

uint64_t TotalBytes(const v1::Manifest& manifest);

// Checks that the parts hold every slot once.
absl::Status CheckManifest(const v1::Manifest& manifest);

absl::StatusOr<v1::Manifest> ReadManifest(FileSystem& fs, const Path& directory);
absl::Status WriteManifest(FileSystem& fs, const Path& directory, const v1::Manifest& manifest);

// Is told of bytes as they are done, perhaps on several threads. An error stops the work.
using OnBytes = std::function<absl::Status(uint64_t bytes)>;

// Reads a page with `reader.Read`, and may use `scratch`, which has the page's size.
using PageVisitor =
    absl::FunctionRef<absl::Status(const RecordReader::Record& page, MutableBytes scratch)>;

// Visits the remaining pages on up to `threads` threads. Then, unless `expected` is null, checks
// that the file is that part.
absl::Status ForEachPage(RecordReader& reader, const v1::Manifest::Part* expected, int threads,
                         const OnBytes& on_bytes, PageVisitor visit);

// Reads all of a part and returns its header.
absl::StatusOr<v1::StreamHeader> VerifyPart(const Source& source, const v1::Manifest::Part& part,
                                            const OnBytes& on_bytes);

// Copies a part record by record, so that a damaged one is noticed and never appears at `to`.
absl::Status CopyPart(const Source& source, const v1::Manifest::Part& part, FileSystem& fs,
                      const Path& to, const OnBytes& on_bytes);

}  // namespace paramd

#endif  // PARAMD_PROTO_STORAGE_SNAPSHOT_FILES_H_
