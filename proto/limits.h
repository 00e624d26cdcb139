// Versions, limits and the rules for names. docs/limits.md lists them for users.

#ifndef PARAMD_PROTO_LIMITS_H_
#define PARAMD_PROTO_LIMITS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace paramd {

inline constexpr std::string_view kVersion = "0.1.0";
inline constexpr uint32_t kProtocolVersion = 1;

inline constexpr std::string_view kDefaultAddress = "127.0.0.1:7400";
inline constexpr std::string_view kDefaultJob = "default";

inline constexpr size_t kMaxMessageBytes = size_t{64} << 20;
// A shard reads a message of up to this size without taking room for it: a stream has one at most.
inline constexpr size_t kFreeMessageBytes = size_t{64} << 10;
inline constexpr size_t kMaxPartChunkBytes = size_t{4} << 20;
inline constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 40;
inline constexpr int kMaxRank = 32;
inline constexpr uint32_t kMaxDim = 65'536;
inline constexpr size_t kMaxNameBytes = 512;
inline constexpr size_t kMaxDefinitionBytes = size_t{64} << 10;
inline constexpr int kMaxTensors = 50'000;
inline constexpr size_t kMaxCatalogBytes = size_t{32} << 20;
inline constexpr size_t kMaxShards = 1024;
inline constexpr uint32_t kMaxRanks = 4096;
inline constexpr size_t kMaxRecordsInJob = size_t{2} * kMaxRanks;
// As ScanRequest describes them.
inline constexpr uint64_t kScanPositions = uint64_t{1} << 38;
inline constexpr size_t kMaxScanIds = 2'000'000;
inline constexpr int kMaxAttendedTensors = 128;
inline constexpr size_t kMaxRecordBytes = size_t{8} << 10;

// What a shard counts for remembering one tensor of a push, and for keeping one piece for a round.
inline constexpr size_t kStepOverheadBytes = 512;
inline constexpr size_t kPieceOverheadBytes = 512;

// Accepts any UTF-8 text of a sensible length without control characters.
absl::Status CheckTensorName(std::string_view name);

// Accepts only names that are safe as a file name. `what` is "job" or "snapshot".
absl::Status CheckPlainName(std::string_view what, std::string_view name);

// Accepts our own protocol version, and 0 from a caller that states none.
absl::Status CheckProtocol(uint32_t theirs);

absl::Status CheckRank(uint32_t rank);
absl::Status CheckRecord(std::string_view record);

// The DATA_LOSS for a crash, from its Loss.description.
absl::Status LossError(std::string_view description);

}  // namespace paramd

#endif  // PARAMD_PROTO_LIMITS_H_
