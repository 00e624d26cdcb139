#include "server/api/rpc/parse.h"

#include <cstddef>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/impl/proto_utils.h"

namespace paramd {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr size_t kMaxFields = 4'000'000;

// Counts fields at any depth, until they are past the limit or the bytes make no sense. No message
// of the protocol holds itself, so the depth is bounded.
bool CountFields(google::protobuf::io::CodedInputStream& input,
                 const google::protobuf::Descriptor& type, size_t& count) {
  while (const uint32_t tag = input.ReadTag()) {
    if (++count > kMaxFields) return false;
    const auto* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    const WireFormatLite::WireType wire = WireFormatLite::GetTagWireType(tag);
    if (field == nullptr || field->message_type() == nullptr ||
        wire != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (wire == WireFormatLite::WIRETYPE_START_GROUP || !WireFormatLite::SkipField(&input, tag))
        return false;
      continue;
    }
    const auto limit = input.ReadLengthAndPushLimit();
    if (!CountFields(input, *field->message_type(), count)) return false;
    input.PopLimit(limit);
  }
  return true;
}

}  // namespace

absl::Status ParseRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& request) {
  bool readable = true;
  // A field takes two bytes at least.
  if (bytes.Length() > 2 * kMaxFields) {
    grpc::ProtoBufferReader reader(&bytes);
    google::protobuf::io::CodedInputStream input(&reader);
    size_t count = 0;
    readable = CountFields(input, *request.GetDescriptor(), count);
    if (count > kMaxFields)
      return absl::InvalidArgumentError(
          absl::StrCat("a request may have ", kMaxFields, " fields at most"));
  }
  if (readable &&
      grpc::SerializationTraits<google::protobuf::Message>::Deserialize(&bytes, &request).ok())
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the request is not a well-formed ", request.GetTypeName()));
}

}  // namespace paramd
