// What a push message does before it changes anything: it finds its tensors, and checks its data.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/encoding.h"
#include "proto/base/messages.h"
#include "proto/base/parallel.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/job/push_message.h"

namespace paramd {

absl::Status PushMessage::CheckHeader() const {
  if (!v1::PushRequest::Kind_IsValid(request_.kind())) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no kind of push ", static_cast<int>(request_.kind())));
  }
  if ((request_.trainer() == 0) != (request_.sequence() == 0)) {
    return absl::InvalidArgumentError(
        "a numbered push needs both a trainer and a sequence above 0");
  }
  if (request_.trainer() == 0 && (request_.part() != 0 || request_.more())) {
    return absl::InvalidArgumentError("a push of several parts needs a trainer and a sequence");
  }
  if ((request_.probe() && !is_gradient()) || (request_.veto() && !request_.probe()))
    return absl::InvalidArgumentError(
        "only a gradient can be a probe, and only a probe has a veto");
  RETURN_IF_ERROR(CheckRank(request_.rank()));
  for (const v1::Piece& piece : request_.pieces()) RETURN_IF_ERROR(CheckPiece(piece));
  for (const v1::Step& step : request_.steps()) RETURN_IF_ERROR(CheckStep(step));
  if (std::ranges::count_if(request_.steps(), &v1::Step::has_record) > 1) {
    return absl::InvalidArgumentError("a push has one record at most");
  }
  return request_.has_lr() ? CheckRate(request_.lr()) : absl::OkStatus();
}

absl::Status PushMessage::CheckStep(const v1::Step& step) const {
  if (step.absent() && !is_gradient() && !step.has_record())
    return absl::InvalidArgumentError("only a gradient can be absent");
  if (step.has_lr()) RETURN_IF_ERROR(CheckRate(step.lr()));
  return step.has_record() ? CheckRecord(step.record()) : absl::OkStatus();
}

absl::Status PushMessage::CheckPiece(const v1::Piece& piece) const {
  if (piece.with_state() != change().loads())
    return absl::InvalidArgumentError(
        "the pieces of a LOAD or a LOAD_ROWS, and of no other push, are with_state");
  if (piece.has_missing() || piece.presence())
    return absl::InvalidArgumentError("missing and presence are for a piece that is pulled");
  if (piece.reply() &&
      (change().deletes() || request_.probe() || (piece.with_state() && !piece.ids().empty())))
    return absl::InvalidArgumentError(
        "a piece of a DELETE or a probe, or of rows with state, has no reply");
  return absl::OkStatus();
}

absl::Status PushMessage::CheckKind(const Spec& spec, const v1::Step* step) const {
  if (is_gradient()) RETURN_IF_ERROR(spec.CheckTrainable());
  if (step != nullptr && step->has_momentum())
    RETURN_IF_ERROR(Within(Quoted(spec.name()), spec.optimizer.CheckMomentum(step->momentum())));
  if ((change().deletes() || request_.kind() == v1::PushRequest::LOAD_ROWS) &&
      !spec.layout.is_table())
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec.name()), " is a dense parameter, and has no rows"));
  if (request_.probe() && (spec.mode().kind() != v1::Mode::SYNC || spec.mode().quorum() > 0))
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec.name()), " takes no probe, which needs SYNC without a quorum"));
  return absl::OkStatus();
}

absl::Status PushMessage::AddStep(const Entry& entry, const v1::Step* step) {
  const v1::PushRequest::Kind kind = request_.kind();
  RETURN_IF_ERROR(CheckKind(entry.tensor->spec(), step));
  if (is_gradient() && entry.team != nullptr && request_.trainer() == 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(entry.name()), " is not asynchronous, so its pushes need a trainer and a sequence"));
  }
  if (kind == v1::PushRequest::INITIAL ? entry.tensor->spec().layout.is_table() : entry.draft) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(entry.name()), entry.draft ? " is not yet published" : " takes no INITIAL push"));
  }
  if (!change().replaces() && entry.tensor->lost()) return entry.tensor->spec().LostError();
  steps_.push_back({entry.tensor, entry.generation, step});
  return absl::OkStatus();
}

absl::Status PushMessage::Resolve(Catalog& catalog, bool begun) {
  absl::flat_hash_set<uint64_t> stepped;
  if (!begun) {
    steps_.reserve(request_.steps_size());
    stepped.reserve(request_.steps_size());
    for (const v1::Step& step : request_.steps()) {
      ASSIGN_OR_RETURN(const Entry* entry, catalog.Find(step.name(), step.generation()));
      if (!stepped.insert(entry->generation).second) {
        return absl::InvalidArgumentError(
            absl::StrCat(Quoted(entry->name()), " is in `steps` twice"));
      }
      RETURN_IF_ERROR(AddStep(*entry, &step));
    }
  }
  operands_.reserve(request_.pieces_size());
  for (const v1::Piece& piece : request_.pieces()) {
    Operand& operand = operands_.emplace_back();
    RETURN_IF_ERROR(
        operand.Find(piece, catalog, begun && (piece.size() != 0 || change().deletes())));
    if (begun || !stepped.insert(operand.generation).second) continue;
    if (!request_.steps().empty()) {
      return absl::InvalidArgumentError(absl::StrCat(Quoted(operand.tensor->spec().name()),
                                                     " has a piece, but is not in `steps`"));
    }
    RETURN_IF_ERROR(AddStep(**catalog.Find({}, operand.generation), nullptr));
  }
  if (!begun && steps_.empty()) return absl::InvalidArgumentError("the push names no tensor");
  // Only this shard sees these, so they must not make it refuse a push that the others take.
  for (const v1::Piece& piece : request_.pull()) {
    RETURN_IF_ERROR(pulls_.emplace_back().Find(piece, catalog, begun || piece.generation() != 0));
  }
  return absl::OkStatus();
}

absl::Status PushMessage::CheckSizes() {
  size_t bytes = 0;
  absl::flat_hash_set<std::pair<uint64_t, uint32_t>> seen(operands_.size());
  for (Operand& operand : operands_) {
    RETURN_IF_ERROR(operand.Measure());
    if (change().deletes()) operand.bytes = 0;
    operand.sent_bytes = operand.tensor == nullptr
                             ? operand.piece->size()
                             : EncodedBytes(operand.piece->encoding(), operand.bytes);
    if (operand.tensor != nullptr &&
        !seen.emplace(operand.generation, operand.piece->block()).second) {
      return absl::InvalidArgumentError(absl::StrCat("two pieces name the same block or table of ",
                                                     Quoted(operand.tensor->spec().name())));
    }
    bytes += operand.sent_bytes;
    bytes_ += operand.bytes;
    if (operand.piece->reply()) read_.push_back(&operand);
  }
  if (bytes != request_.values().size()) {
    std::string first;
    if (!operands_.empty() && operands_[0].tensor != nullptr) {
      const v1::Definition& definition = operands_[0].tensor->spec().definition;
      first = absl::StrFormat(", starting with %s, which is %s %s", Quoted(definition.name()),
                              TypeName(definition.type()), ShapeText(definition));
    }
    return absl::InvalidArgumentError(
        absl::StrFormat("the push carries %d bytes, and its pieces need %d%s",
                        request_.values().size(), bytes, first));
  }
  for (Target& pull : pulls_) {
    RETURN_IF_ERROR(pull.Measure());
    read_.push_back(&pull);
  }
  // Decoding makes the values larger than they came.
  return space_.Lay(AnyGone() ? absl::Span<Target* const>() : read_, route_,
                    bytes_ - std::min(bytes_, bytes));
}

void PushMessage::FindData() {
  const auto is_copied = [&](const Operand& operand) {
    return operand.tensor != nullptr && (route_.shared || operand.piece->encoding() != v1::PLAIN);
  };
  size_t copied = 0;
  for (const Operand& operand : operands_)
    copied += is_copied(operand) ? RoundUp(operand.bytes, kCacheLine) : 0;
  std::byte* plain = plain_.Reserve(copied).data();
  for (Operand& operand : operands_) {
    const bool copies = is_copied(operand);
    const bool whole = operand.tensor == nullptr || copies ||
                       (operand.tensor->spec().layout.is_table() &&
                        (!operand.piece->distinct() || change().loads()));
    reader_.Split(operand.sent_bytes, whole ? operand.sent_bytes : operand.tensor->segment_unit(),
                  operand.segments);
    if (copies) operand.plain = std::exchange(plain, plain + RoundUp(operand.bytes, kCacheLine));
  }
}

absl::Status PushMessage::Prepare(Operand& operand) const {
  if (operand.tensor == nullptr || operand.segments.empty()) return absl::OkStatus();
  const Spec& spec = operand.tensor->spec();
  const Layout& layout = spec.layout;
  bool safe = false;
  if (operand.plain != nullptr) {
    safe = Decode(operand.piece->encoding(), layout.type, operand.segments[0].data(),
                  {operand.plain, operand.bytes});
    operand.segments = {Bytes(operand.plain, operand.bytes)};
  }
  if (layout.is_table() && !operand.piece->distinct()) {
    operand.merged = std::make_unique<Merged>();
    auto& [ids, rows] = *operand.merged;
    ids.Assign(operand.piece->ids());
    const size_t row_bytes = spec.RowBytes(change().loads());
    const Bytes given =
        std::exchange(operand.segments[0], rows.Reserve(ids.ids().size() * row_bytes));
    if (change().replaces()) {
      ids.KeepLast(row_bytes, given.data(), rows.data());
    } else {
      ids.Sum(layout.type, layout.dim, given.data(), rows.data());
    }
    safe = false;
  }
  if (safe || !is_gradient()) return absl::OkStatus();
  for (const Bytes segment : operand.segments)
    RETURN_IF_ERROR(CheckGradient(spec.name(), layout.type, segment));
  return absl::OkStatus();
}

absl::Status PushMessage::FindNorms(Stepped& stepped, bool alone) const {
  const Spec& spec = stepped.tensor->spec();
  const v1::OptimizerConfig& config = spec.definition.optimizer();
  if (const v1::Step* step = stepped.step; step != nullptr &&
                                           (step->has_l2_norm() || config.clip_norm() == 0) &&
                                           (step->has_l1_norm() || config.clip_l1_norm() == 0)) {
    stepped.norms = {step->l2_norm(), step->l1_norm()};
    if (stepped.norms.l2 >= 0 && stepped.norms.l1 >= 0 &&
        std::isfinite(stepped.norms.l2 + stepped.norms.l1)) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        absl::StrCat("the norms of ", Quoted(spec.name()), " must be in [0, inf)"));
  }
  std::vector<std::byte> whole;
  for (const Operand& operand : operands_) {
    if (operand.generation != stepped.generation) continue;
    for (const Bytes segment : operand.segments)
      whole.insert(whole.end(), segment.begin(), segment.end());
  }
  const size_t elements = whole.size() / spec.layout.element_bytes;
  if (spec.layout.is_table() ? !alone || request_.more() : elements != spec.layout.elements) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(spec.name()),
                     " is clipped by norm, and this message may not hold its whole gradient: ",
                     "give the norm in `steps`"));
  }
  stepped.norms = NormsOf(spec.layout.type, whole.data(), elements);
  return absl::OkStatus();
}

absl::Status PushMessage::CopyForRound(Operand& operand) const {
  if (operand.tensor == nullptr || !is_gradient() ||
      operand.tensor->spec().mode().kind() != v1::Mode::SYNC)
    return absl::OkStatus();
  return BufferedGradient::Pack(*operand.tensor, id(), SelectionOf(operand), operand.segments,
                                MemoryBudget::Reach::kOverdraft, operand.gradients);
}

uint64_t PushMessage::buffered_bytes() const {
  uint64_t bytes = 0;
  for (const Operand& operand : operands_) {
    for (const BufferedGradient::Ptr& gradient : operand.gradients)
      bytes += BufferedGradient::Charge(gradient->page().size());
  }
  return bytes;
}

absl::Status PushMessage::Check(bool alone, bool repeat) {
  RETURN_IF_ERROR(CheckSizes());
  FindData();
  ParallelFor(operands_.size(), bytes_, [&](size_t i) {
    Operand& operand = operands_[i];
    operand.status = Prepare(operand);
    if (operand.status.ok() && !repeat) operand.status = CopyForRound(operand);
  });
  for (const Operand& operand : operands_) RETURN_IF_ERROR(operand.status);
  for (Stepped& stepped : steps_) {
    if (is_gradient() && stepped.tensor->spec().optimizer.clips_by_norm() &&
        (stepped.step == nullptr || !stepped.step->absent())) {
      RETURN_IF_ERROR(FindNorms(stepped, alone));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd
