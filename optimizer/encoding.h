// float32 in fewer bytes, for the network. proto/paramd.proto gives each encoding's bytes.

#ifndef PARAMD_OPTIMIZER_ENCODING_H_
#define PARAMD_OPTIMIZER_ENCODING_H_

#include <cstddef>

#include "absl/status/status.h"
#include "proto/base/bytes.h"
#include "proto/paramd.pb.h"

namespace paramd {

// The elements that share one scale under INT8.
inline constexpr size_t kScaleGroup = 256;

// The size of `bytes` of plain elements once they are encoded.
size_t EncodedBytes(v1::Encoding encoding, size_t bytes);

// Rounds to nearest. False if a value is too large to be a gradient in this encoding, or is NaN.
// Under INT8, `residual` is added first, and then gets what the rounding has left out.
bool Encode(v1::Encoding encoding, Bytes plain, std::byte* out, std::byte* residual = nullptr);

// Reads each byte of `encoded` once. Returns whether `plain` is a safe gradient of `type`.
bool Decode(v1::Encoding encoding, v1::ElementType type, const std::byte* encoded,
            MutableBytes plain);

}  // namespace paramd

#endif  // PARAMD_OPTIMIZER_ENCODING_H_
