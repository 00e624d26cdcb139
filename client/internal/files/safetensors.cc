#include "client/internal/files/safetensors.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "proto/base/messages.h"
#include "proto/layout.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

using nlohmann::json;

constexpr uint64_t kLengthBytes = 8;
// The limit of the format's own reader.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

struct Dtype {
  std::string_view name;
  v1::ElementType type;
  size_t narrow_bytes = 0;
  Safetensors::Tensor::Widen widen = nullptr;
};

template <typename Narrow, typename Wide, int kShift = 0>
constexpr Dtype Widened(std::string_view name, v1::ElementType type) {
  return {name, type, sizeof(Narrow), [](const std::byte* from, std::byte* to) {
            const auto wide =
                static_cast<Wide>(ReadUnaligned<Narrow>(from));  // NOLINT(*-signed-char-misuse)
            WriteUnaligned(kShift == 0 ? wide : wide * (1U << kShift), to);
          }};
}

constexpr auto kDtypes = std::to_array<Dtype>({{"F32", v1::FLOAT32},
                                               {"F64", v1::FLOAT64},
                                               {"I32", v1::INT32},
                                               {"U32", v1::UINT32},
                                               {"I64", v1::INT64},
                                               {"U64", v1::UINT64},
                                               Widened<_Float16, float>("F16", v1::FLOAT32),
                                               Widened<uint16_t, uint32_t, 16>("BF16", v1::FLOAT32),
                                               Widened<int16_t, int32_t>("I16", v1::INT32),
                                               Widened<uint16_t, int32_t>("U16", v1::INT32),
                                               Widened<int8_t, int32_t>("I8", v1::INT32),
                                               Widened<uint8_t, int32_t>("U8", v1::INT32),
                                               Widened<uint8_t, int32_t>("BOOL", v1::INT32)});

size_t StoredSize(const Safetensors::Tensor& tensor) {
  return tensor.widen == nullptr ? SizeOf(tensor.type) : tensor.narrow_bytes;
}

absl::StatusOr<std::vector<uint64_t>> Counts(const json& entry, const char* key) {
  const auto found = entry.find(key);
  if (found == entry.end() || !found->is_array() ||
      !std::ranges::all_of(*found, &json::is_number_unsigned)) {
    return absl::InvalidArgumentError(absl::StrCat("its ", key, " is not a list of whole numbers"));
  }
  return found->get<std::vector<uint64_t>>();
}

// The offset is from the end of the header.
absl::StatusOr<Safetensors::Tensor> ParseTensor(const json& entry, uint64_t data_bytes) {
  const auto name = entry.find("dtype");
  if (name == entry.end() || !name->is_string())
    return absl::InvalidArgumentError("it has no dtype");
  const auto* dtype = std::ranges::find(kDtypes, name->get<std::string>(), &Dtype::name);
  if (dtype == kDtypes.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("its dtype is ", Quoted(name->get<std::string>()),
                     "; paramd takes floats of 16 bits or more, integers and BOOL"));
  }
  Safetensors::Tensor tensor{
      .type = dtype->type, .narrow_bytes = dtype->narrow_bytes, .widen = dtype->widen};
  ASSIGN_OR_RETURN(tensor.shape, Counts(entry, "shape"));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> offsets, Counts(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > data_bytes) {
    return absl::InvalidArgumentError(
        "its data_offsets are not within the file, which may be cut short");
  }
  absl::uint128 bytes = StoredSize(tensor);
  for (const uint64_t extent : tensor.shape)
    bytes = std::min<absl::uint128>(bytes * extent, UINT64_MAX);
  if (bytes != offsets[1] - offsets[0]) {
    return absl::InvalidArgumentError("its shape and dtype do not fit its data_offsets");
  }
  tensor.offset = offsets[0];
  return tensor;
}

// The format allows neither gaps nor overlaps.
absl::Status CheckTiling(const Safetensors& file, uint64_t start, uint64_t end) {
  std::vector<std::pair<uint64_t, uint64_t>> extents;
  extents.reserve(file.tensors.size());
  for (const auto& [name, tensor] : file.tensors)
    extents.emplace_back(tensor.offset, tensor.elements() * StoredSize(tensor));
  std::ranges::sort(extents);
  bool tiled = true;
  for (const auto& [offset, bytes] : extents)
    tiled &= std::exchange(start, offset + bytes) == offset;
  return tiled && start == end ? absl::OkStatus()
                               : absl::InvalidArgumentError("its tensors overlap, or leave gaps");
}

absl::StatusOr<Safetensors> ParseFile(const Source& source) {
  std::array<std::byte, kLengthBytes> prefix{};
  if (source.size() >= kLengthBytes) RETURN_IF_ERROR(source.ReadAt(0, absl::MakeSpan(prefix)));
  const auto length = ReadUnaligned<uint64_t>(prefix.data());
  if (length == 0 || length > kMaxHeaderBytes || length > source.size() - kLengthBytes) {
    return absl::InvalidArgumentError("it does not start with the length of a safetensors header");
  }
  std::string text(length, '\0');
  RETURN_IF_ERROR(source.ReadAt(kLengthBytes, AsMutableBytes(text)));
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return absl::InvalidArgumentError("its header is not a JSON object");

  Safetensors file;
  const uint64_t start = kLengthBytes + length;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) file.metadata[key] = value.get<std::string>();
      }
      continue;
    }
    absl::StatusOr<Safetensors::Tensor> tensor = ParseTensor(entry, source.size() - start);
    RETURN_IF_ERROR(Within("tensor " + Quoted(name), tensor.status()));
    tensor->offset += start;
    file.tensors[name] = *std::move(tensor);
  }
  RETURN_IF_ERROR(CheckTiling(file, start, source.size()));
  return file;
}

}  // namespace

uint64_t Safetensors::Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
}

absl::Status Safetensors::Tensor::Read(uint64_t first, MutableBytes out) const {
  const uint64_t start = offset + (first * StoredSize(*this));
  if (widen == nullptr) return source->ReadAt(start, out);
  // Read into the end, and widened from the front, which never overtakes it.
  const size_t count = out.size() / SizeOf(type);
  const MutableBytes narrow = out.last(count * narrow_bytes);
  RETURN_IF_ERROR(source->ReadAt(start, narrow));
  for (size_t i = 0; i < count; ++i) widen(&narrow[i * narrow_bytes], &out[i * SizeOf(type)]);
  return absl::OkStatus();
}

absl::StatusOr<Safetensors> Safetensors::Parse(const Source& source) {
  absl::StatusOr<Safetensors> file = ParseFile(source);
  RETURN_IF_ERROR(Within(source.name(), file.status()));
  for (auto& [name, tensor] : file->tensors) tensor.source = &source;
  return file;
}

std::string Safetensors::Lay() {
  json header = {{kMetadataKey, metadata}};
  uint64_t end = 0;
  // The wider types first, so that every tensor is aligned.
  for (const size_t size : {8, 4}) {
    for (auto& [name, tensor] : tensors) {
      if (SizeOf(tensor.type) != size) continue;
      tensor.offset = std::exchange(end, end + (tensor.elements() * size));
      header[name] = {{"dtype", std::ranges::find(kDtypes, tensor.type, &Dtype::type)->name},
                      {"shape", tensor.shape},
                      {"data_offsets", {tensor.offset, end}}};
    }
  }
  std::string text = std::string(kLengthBytes, '\0') + header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  WriteUnaligned<uint64_t>(text.size() - kLengthBytes, AsMutableBytes(text).data());
  for (auto& [name, tensor] : tensors) tensor.offset += text.size();
  return text;
}

}  // namespace paramd::internal
