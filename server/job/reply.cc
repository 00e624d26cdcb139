#include "server/job/reply.h"

#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "optimizer/encoding.h"
#include "proto/base/messages.h"
#include "proto/base/parallel.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

size_t ReplyBytes(const Target& target) {
  return EncodedBytes(target.piece->reply_encoding(), target.bytes);
}

absl::Status CheckEncodings(const v1::Piece& piece, const Spec& spec) {
  if (piece.encoding() == v1::PLAIN && piece.reply_encoding() == v1::PLAIN) return absl::OkStatus();
  if (v1::Encoding_IsValid(piece.encoding()) && v1::Encoding_IsValid(piece.reply_encoding()) &&
      piece.reply_encoding() != v1::INT8 && spec.layout.type == v1::FLOAT32 &&
      !piece.with_state() && !piece.presence())
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("a piece of %s has an encoding that it cannot take: all are for float32 "
                      "without state, and INT8 is not for replies",
                      Quoted(spec.name())));
}

}  // namespace

absl::Status Target::Find(const v1::Piece& named, Catalog& catalog, bool may_be_gone) {
  piece = &named;
  const absl::StatusOr<Entry*> entry = catalog.Find(named.name(), named.generation());
  if (!entry.ok()) return may_be_gone ? absl::OkStatus() : entry.status();
  if (const Spec& spec = (*entry)->tensor->spec(); spec.is_alias()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is a second name: use %s", Quoted(spec.name()), Quoted(spec.definition.shares())));
  }
  tensor = (*entry)->tensor;
  generation = (*entry)->generation;
  version = (*entry)->settled();
  steps = (*entry)->step;
  return absl::OkStatus();
}

absl::Status Target::Measure() {
  if (tensor == nullptr) return absl::OkStatus();
  RETURN_IF_ERROR(CheckEncodings(*piece, tensor->spec()));
  ASSIGN_OR_RETURN(bytes, tensor->Measure(Selection::Of(*piece)));
  return absl::OkStatus();
}

absl::Status Target::Emit(absl::FunctionRef<void(std::byte*)> write) const {
  const v1::Encoding encoding = piece->reply_encoding();
  if (encoding == v1::PLAIN) {
    write(out);
    return absl::OkStatus();
  }
  const Buffer weights(bytes);
  write(weights.data());
  if (Encode(encoding, {weights.data(), bytes}, out)) return absl::OkStatus();
  // Encode holds values to the limit for gradients. A weight only must not turn into infinity.
  const float largest = encoding == v1::FLOAT16 ? 65504 : 0x1.FEp127F;
  for (size_t offset = 0; offset < bytes; offset += sizeof(float)) {
    const auto weight = ReadUnaligned<float>(weights.data() + offset);
    if (!std::isfinite(weight) || std::abs(weight) <= largest) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has the weight %g, and %s holds %g at most; use a wider weight_encoding",
        Quoted(tensor->spec().name()), weight, absl::AsciiStrToLower(v1::Encoding_Name(encoding)),
        largest));
  }
  return absl::OkStatus();
}

absl::Status Target::Read() const {
  absl::Status read;
  const absl::Status encoded =
      Emit([&](std::byte* weights) { read = tensor->Read(Selection::Of(*piece, steps), weights); });
  return read.ok() ? encoded : read;
}

absl::Status ReplySpace::Lay(absl::Span<Target* const> targets, const Route& route,
                             size_t other_bytes) {
  for (const Target* target : targets) bytes_ += ReplyBytes(*target);
  if (bytes_ > route.most_reply_bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the reply would be %s; the limit is %s, so ask in several messages",
                        HumanBytes(bytes_), HumanBytes(route.most_reply_bytes)));
  }
  if (route.reserve) lease_ = route.reserve(bytes_ + other_bytes);
  if (route.reserve && lease_ == nullptr)
    return absl::UnavailableError("the shard has no room for more messages just now");
  absl::Span<const MutableBytes> later = route.into;
  MutableBytes room = later.empty() ? buffer_.Reserve(bytes_) : MutableBytes();
  for (Target* target : targets) {
    const size_t bytes = ReplyBytes(*target);
    for (; room.empty() && !later.empty(); later.remove_prefix(1)) room = later.front();
    if (room.size() < bytes)
      return absl::InvalidArgumentError("the reply does not fit the memory that was given for it");
    target->out = room.data();
    room.remove_prefix(bytes);
  }
  return absl::OkStatus();
}

void ReplySpace::MoveTo(v1::Values& reply) {
  if (buffer_.size() == 0) return;
  const std::string_view values = AsText({buffer_.data(), buffer_.size()});
  reply.set_values(absl::MakeCordFromExternal(
      values, [buffer = std::move(buffer_), lease = std::move(lease_)] {}));
}

absl::Status PullMessage::Resolve(const v1::PullRequest& request, Catalog& catalog) {
  targets_.reserve(request.pieces_size());
  for (const v1::Piece& piece : request.pieces()) {
    Target& target = targets_.emplace_back();
    RETURN_IF_ERROR(target.Find(piece, catalog, /*may_be_gone=*/false));
    unchanged_ = unchanged_ && piece.has_have() &&
                 catalog.Find(target.generation)->IsStill(piece.have()) && !target.tensor->lost();
  }
  return absl::OkStatus();
}

absl::Status PullMessage::Read(const Route& route, v1::Values& reply) {
  std::vector<Target*> wanted;
  wanted.reserve(targets_.size());
  for (Target& target : targets_) {
    RETURN_IF_ERROR(target.Measure());
    reply.add_versions(unchanged_ ? target.piece->have() : target.version);
    wanted.push_back(&target);
  }
  reply.set_unchanged(unchanged_ && !targets_.empty());
  if (unchanged_) return absl::OkStatus();
  RETURN_IF_ERROR(space_.Lay(wanted, route));
  std::vector<absl::Status> statuses(targets_.size());
  ParallelFor(targets_.size(), space_.bytes(), [&](size_t i) { statuses[i] = targets_[i].Read(); });
  for (const absl::Status& status : statuses) RETURN_IF_ERROR(status);
  space_.MoveTo(reply);
  return absl::OkStatus();
}

}  // namespace paramd
