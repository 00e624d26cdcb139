#include "client/internal/files/parts.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/admin.pb.h"
#include "proto/base/cords.h"
#include "proto/status_macros.h"
#include "proto/storage/chunked_source.h"

namespace paramd::internal {

std::unique_ptr<Source> OpenRemotePart(Session& session, const v1::Manifest& manifest,
                                       uint32_t part) {
  const v1::Manifest::Part& wanted = manifest.parts(static_cast<int>(part));
  const auto holder = [&session, slot = wanted.first_slot() % kSlots] {
    return session.map()->shard_of_slot[slot];
  };
  const auto fetch = [&session, holder, part, id = manifest.id()](
                         uint64_t offset, uint32_t bytes) -> absl::StatusOr<absl::Cord> {
    v1::ReadPartRequest request;
    request.set_snapshot(id);
    request.set_part(part);
    request.set_offset(offset);
    request.set_bytes(bytes);
    ASSIGN_OR_RETURN(const auto chunk, session.Call<v1::PartChunk>(holder(), "Admin/ReadPart",
                                                                   request, session.Deadline()));
    return chunk.data();
  };
  return OpenChunked(absl::StrCat("the snapshot's part on ", session.map()->Label(holder())),
                     wanted.bytes(), fetch);
}

absl::Status UploadPart(Session& session, const Source& source, uint64_t restore, uint32_t part,
                        uint32_t shard, const OnBytes& on_bytes) {
  for (uint64_t offset = 0; offset < source.size(); offset += kMaxPartChunkBytes) {
    Buffer buffer(std::min<uint64_t>(kMaxPartChunkBytes, source.size() - offset));
    RETURN_IF_ERROR(source.ReadAt(offset, {buffer.data(), buffer.size()}));
    v1::PartChunk chunk;
    chunk.set_restore(restore);
    chunk.set_part(part);
    chunk.set_offset(offset);
    chunk.set_data(std::move(buffer).ToCord());
    RETURN_IF_ERROR(Within(
        session.map()->Label(shard),
        session.Call<v1::WritePartResponse>(shard, "Admin/WritePart", chunk, session.Deadline())
            .status()));
    RETURN_IF_ERROR(on_bytes(chunk.data().size()));
  }
  return absl::OkStatus();
}

OnBytes CountBytes(std::string_view activity, uint64_t total,
                   const std::function<void(std::string_view, uint64_t, uint64_t)>& report) {
  struct Count {
    Mutex mu;
    uint64_t done ABSL_GUARDED_BY(mu) = 0;
  };
  return [=, count = std::make_shared<Count>()](uint64_t bytes) {
    Count& shared = *count;
    const MutexLock lock(shared.mu);
    shared.done += bytes;
    if (report) report(activity, std::min(shared.done, total), total);
    return absl::OkStatus();
  };
}

}  // namespace paramd::internal
