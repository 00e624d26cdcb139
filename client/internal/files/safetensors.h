// The header of a safetensors file: a little-endian 64-bit length, then that much JSON. The
// tensors' bytes follow it without gaps.

#ifndef PARAMD_CLIENT_INTERNAL_FILES_SAFETENSORS_H_
#define PARAMD_CLIENT_INTERNAL_FILES_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/base/bytes.h"
#include "proto/paramd.pb.h"
#include "proto/storage/file_system.h"

namespace paramd::internal {

struct Safetensors {
  struct Tensor {
    // Turns an element that is narrower than 32 bits into a float32 or an int32.
    using Widen = void (*)(const std::byte* from, std::byte* to);

    uint64_t elements() const;
    // Reads as many elements as fill `out`, from element `first` on.
    absl::Status Read(uint64_t first, MutableBytes out) const;

    v1::ElementType type = v1::FLOAT32;
    std::vector<uint64_t> shape;
    // Both unset if the elements are stored as `type`.
    size_t narrow_bytes = 0;
    Widen widen = nullptr;
    // The file that it was parsed from, which must outlive it, and its place there.
    const Source* source = nullptr;
    uint64_t offset = 0;
  };

  // Checks that every tensor lies within the file. INVALID_ARGUMENT says what is wrong with it.
  static absl::StatusOr<Safetensors> Parse(const Source& source);

  // Gives each tensor its offset, and returns the bytes that go before them.
  std::string Lay();

  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

inline constexpr std::string_view kMetadataKey = "__metadata__";

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_FILES_SAFETENSORS_H_
