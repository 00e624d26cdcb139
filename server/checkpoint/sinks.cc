#include "server/checkpoint/sinks.h"

#include <array>

#include "proto/placement.h"
#include "proto/status_macros.h"
#include "xxhash.h"

namespace paramd {
namespace {

absl::uint128 Hash(Bytes bytes, uint64_t seed) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(bytes.data(), bytes.size(), seed);
  return absl::MakeUint128(hash.high64, hash.low64);
}

}  // namespace

absl::StatusOr<FileSum> WriteStream(Capture& capture, FileSystem& fs, const Path& path,
                                    const OnBytes& on_bytes) {
  ASSIGN_OR_RETURN(RecordWriter writer,
                   RecordWriter::Create(fs, path, RecordKind::kStreamHeader, capture.header()));
  RETURN_IF_ERROR(capture.Run([&](MutableBytes batch) {
    RETURN_IF_ERROR(writer.Write(batch));
    return on_bytes ? on_bytes(batch.size()) : absl::OkStatus();
  }));
  return writer.Commit();
}

absl::StatusOr<absl::uint128> DigestPages(Capture& capture, const OnBytes& on_bytes) {
  absl::uint128 sum = 0;
  RETURN_IF_ERROR(capture.Run([&](MutableBytes batch) {
    for (Bytes rest = batch; !rest.empty();) {
      RecordHeader header;
      const Bytes page = PopRecord(rest, header);
      if (header.kind != RecordKind::kPage) continue;
      const Spec& spec = capture.tensor(header.tensor).spec();
      const uint64_t steps =
          capture.header().tensors(static_cast<int>(header.tensor)).info().step();
      const size_t unit = spec.layout.is_table() ? spec.StoredRowBytes(header.block) : page.size();
      for (size_t offset = 0; offset < page.size(); offset += unit) {
        const Bytes hashed = page.subspan(offset, unit);
        if (!spec.HasExpired(hashed, steps))
          sum += Hash(hashed, spec.layout.name_hash + header.block);
      }
    }
    return on_bytes(batch.size());
  }));
  return sum;
}

absl::uint128 DigestCounts(const v1::TensorInfo& info) {
  const std::array<uint64_t, 2> counts = {info.step(), info.samples()};
  return Hash(AsBytes(counts), ~HashName(info.definition().name()));
}

}  // namespace paramd
