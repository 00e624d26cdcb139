// Views of raw memory. Tensor data travels as bytes, and may lie at any alignment.

#ifndef PARAMD_PROTO_BASE_BYTES_H_
#define PARAMD_PROTO_BASE_BYTES_H_

#include <bit>
#include <cstddef>
#include <cstring>
#include <string_view>

#include "absl/types/span.h"

namespace paramd {

static_assert(std::endian::native == std::endian::little,
              "the wire and the files are little-endian");

using Bytes = absl::Span<const std::byte>;
using MutableBytes = absl::Span<std::byte>;

// The memory of any contiguous container.
template <typename Container>
Bytes AsBytes(const Container& values) {
  return {reinterpret_cast<const std::byte*>(values.data()),
          values.size() * sizeof(*values.data())};
}

template <typename Container>
MutableBytes AsMutableBytes(Container&& values) {  // NOLINT(*-missing-std-forward)
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(*values.data())};
}

inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename T>
T ReadUnaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void WriteUnaligned(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_BYTES_H_
