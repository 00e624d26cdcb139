#include "server/training/message.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

absl::Status Find(const v1::Piece& piece, Catalog& catalog, bool may_be_gone, Target& target) {
  target.piece = &piece;
  const absl::StatusOr<Entry*> entry = catalog.Find(piece.name(), piece.generation());
  if (!entry.ok()) return may_be_gone ? absl::OkStatus() : entry.status();
  if (const Spec& spec = (*entry)->tensor->spec(); spec.is_alias()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is a second name: use %s", Quoted(spec.name()), Quoted(spec.definition.shares())));
  }
  target.tensor = (*entry)->tensor;
  target.generation = (*entry)->generation;
  target.version = (*entry)->settled();
  return absl::OkStatus();
}

absl::Status Measure(Target& target) {
  target.bytes = target.piece->size();
  if (target.tensor == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(target.bytes, target.tensor->Measure(Selection::Of(*target.piece)));
  return absl::OkStatus();
}

absl::Status CheckReplySize(size_t bytes) {
  if (bytes <= kMaxMessageBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the reply would be %s; the limit is %s, so ask in several messages",
                      HumanBytes(bytes), HumanBytes(kMaxMessageBytes)));
}

// Drops or damps a stale gradient, if the mode says so.
void Weigh(const Entry& entry, const v1::Step& step, Share& share, OpenPush& push) {
  const uint64_t behind =
      entry.version - std::min(entry.version, step.has_version() ? step.version() : entry.version);
  const uint64_t staleness = step.has_staleness() ? step.staleness() : behind;
  push.staleness = std::max(push.staleness, staleness);
  const v1::Mode& mode = entry.tensor->spec().mode();
  if (mode.on_stale() == v1::Mode::APPLY || staleness <= mode.staleness()) return;
  share.skipped = mode.on_stale() == v1::Mode::DROP;
  share.ticket.damping = share.skipped ? 0
                                       : (static_cast<double>(mode.staleness()) + 1) /
                                             (static_cast<double>(staleness) + 1);
  v1::Outcome& outcome = push.outcomes.emplace_back();
  outcome.set_generation(entry.generation);
  outcome.set_staleness(staleness);
  outcome.set_damping(share.ticket.damping);
}

absl::Status Read(const Target& target, std::byte* out) {
  if (target.tensor == nullptr) return absl::AbortedError("the tensor is gone");
  return target.tensor->Read(Selection::Of(*target.piece), out);
}

}  // namespace

absl::Status PullMessage::Resolve(const v1::PullRequest& request, Catalog& catalog) {
  targets_.reserve(request.pieces_size());
  for (const v1::Piece& piece : request.pieces()) {
    RETURN_IF_ERROR(Find(piece, catalog, /*may_be_gone=*/false, targets_.emplace_back()));
    const Target& target = targets_.back();
    unchanged_ = unchanged_ && piece.has_have() &&
                 piece.have() == catalog.Find(target.generation)->version && !target.tensor->lost();
  }
  return absl::OkStatus();
}

absl::Status PullMessage::Read(v1::Values& reply) {
  size_t bytes = 0;
  for (Target& target : targets_) {
    RETURN_IF_ERROR(Measure(target));
    bytes += target.bytes;
  }
  RETURN_IF_ERROR(CheckReplySize(bytes));
  for (const Target& target : targets_)
    reply.add_versions(unchanged_ ? target.piece->have() : target.version);
  reply.set_unchanged(unchanged_ && !targets_.empty());
  if (unchanged_) return absl::OkStatus();
  Buffer buffer(bytes);
  std::byte* out = buffer.data();
  for (const Target& target : targets_) {
    RETURN_IF_ERROR(paramd::Read(target, out));
    out += target.bytes;
  }
  reply.set_values(std::move(buffer).ToCord());
  return absl::OkStatus();
}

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
  RETURN_IF_ERROR(CheckRank(request_.rank()));
  for (const v1::Step& step : request_.steps()) RETURN_IF_ERROR(CheckStep(step));
  if (std::ranges::count_if(request_.steps(), &v1::Step::has_record) > 1) {
    return absl::InvalidArgumentError("a push has one record at most");
  }
  return request_.has_lr() ? CheckRate(request_.lr()) : absl::OkStatus();
}

absl::Status PushMessage::CheckStep(const v1::Step& step) const {
  if (step.absent() && !is_gradient())
    return absl::InvalidArgumentError("only a gradient can be absent");
  if (step.has_lr()) RETURN_IF_ERROR(CheckRate(step.lr()));
  return step.has_record() ? CheckRecord(step.record()) : absl::OkStatus();
}

absl::Status PushMessage::AddStep(const Entry& entry, const v1::Step* step) {
  const v1::PushRequest::Kind kind = request_.kind();
  if (is_gradient()) RETURN_IF_ERROR(entry.tensor->spec().CheckTrainable());
  if (is_gradient() && entry.team != nullptr && request_.trainer() == 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(entry.name()), " is not asynchronous, so its pushes need a trainer and a sequence"));
  }
  if (kind == v1::PushRequest::INITIAL ? entry.tensor->spec().layout.is_table() : entry.draft) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(entry.name()), entry.draft ? " is not yet published" : " takes no INITIAL push"));
  }
  if (!Change{.kind = kind}.replaces() && entry.tensor->lost())
    return entry.tensor->spec().LostError();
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
    RETURN_IF_ERROR(Find(piece, catalog, begun && piece.size() != 0, operand));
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
    RETURN_IF_ERROR(Find(piece, catalog, begun || piece.generation() != 0, pulls_.emplace_back()));
  }
  return absl::OkStatus();
}

absl::Status PushMessage::CheckSizes() {
  size_t bytes = 0;
  absl::flat_hash_set<std::pair<uint64_t, uint32_t>> seen(operands_.size());
  for (Operand& operand : operands_) {
    if (operand.piece->with_state() != (request_.kind() == v1::PushRequest::LOAD)) {
      return absl::InvalidArgumentError(
          "the pieces of a LOAD, and of no other push, are with_state");
    }
    RETURN_IF_ERROR(Measure(operand));
    if (operand.tensor != nullptr &&
        !seen.emplace(operand.generation, operand.piece->block()).second) {
      return absl::InvalidArgumentError(absl::StrCat("two pieces name the same block or table of ",
                                                     Quoted(operand.tensor->spec().name())));
    }
    bytes += operand.bytes;
    if (operand.piece->reply()) reply_bytes_ += operand.bytes;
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
    RETURN_IF_ERROR(Measure(pull));
    reply_bytes_ += pull.bytes;
  }
  return CheckReplySize(reply_bytes_);
}

absl::Span<const Bytes> PushMessage::SegmentsOf(const Operand& operand) const {
  return absl::MakeConstSpan(segments_).subspan(operand.first_segment,
                                                operand.end_segment - operand.first_segment);
}

absl::Status PushMessage::ReadOperand(Operand& operand) {
  if (operand.tensor == nullptr) {
    reader_.Split(operand.bytes, 1, segments_);
    return absl::OkStatus();
  }
  const Spec& spec = operand.tensor->spec();
  const Layout& layout = spec.layout;
  operand.first_segment = segments_.size();
  if (layout.is_table() && !operand.piece->distinct()) {
    const Buffer given(operand.bytes);
    reader_.CopyTo({given.data(), given.size()});
    operand.merged = std::make_unique<Merged>();
    auto& [ids, rows] = *operand.merged;
    ids.Assign(operand.piece->ids());
    segments_.emplace_back(rows.Reserve(ids.ids().size() * layout.row_bytes()));
    if (Change{.kind = request_.kind()}.replaces()) {
      ids.KeepLast(layout.row_bytes(), given.data(), rows.data());
    } else {
      ids.Sum(layout.type, layout.dim, given.data(), rows.data());
    }
  } else {
    reader_.Split(operand.bytes, operand.tensor->segment_unit(), segments_);
  }
  operand.end_segment = segments_.size();
  if (!is_gradient()) return absl::OkStatus();
  for (const Bytes segment : SegmentsOf(operand)) {
    RETURN_IF_ERROR(CheckGradient(spec.name(), layout.type, segment));
  }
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
    for (const Bytes segment : SegmentsOf(operand))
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

absl::Status PushMessage::Check(bool alone) {
  RETURN_IF_ERROR(CheckSizes());
  for (Operand& operand : operands_) RETURN_IF_ERROR(ReadOperand(operand));
  for (Stepped& stepped : steps_) {
    if (is_gradient() && stepped.tensor->spec().optimizer.clips_by_norm() &&
        (stepped.step == nullptr || !stepped.step->absent())) {
      RETURN_IF_ERROR(FindNorms(stepped, alone));
    }
  }
  return absl::OkStatus();
}

OpenPush PushMessage::Open(Catalog& catalog) const {
  OpenPush push{.kind = request_.kind(),
                .samples = std::max<uint64_t>(request_.samples(), 1),
                .trainers = request_.trainers()};
  if (request_.has_rank()) push.rank = request_.rank();
  push.shares.reserve(steps_.size());
  for (const Stepped& stepped : steps_) {
    Share& share = push.shares[stepped.generation];
    const Entry* entry = catalog.Find(stepped.generation);
    if (entry == nullptr) continue;
    const v1::Step& step = stepped.step == nullptr ? v1::Step::default_instance() : *stepped.step;
    std::optional<double> lr;
    if (step.has_lr() || request_.has_lr()) lr = step.has_lr() ? step.lr() : request_.lr();
    share = {entry->Next(push.samples, lr), step.absent()};
    share.ticket.norms = stepped.norms;
    if (!is_gradient()) share.ticket.step = step.count();
    // A round takes the operator's rate as it is when it is sealed.
    if (entry->Buffers(push.kind)) share.ticket.lr = lr;
    if (is_gradient() && !step.absent()) Weigh(*entry, step, share, push);
    if (!step.has_record()) continue;
    push.record = step.record();
    push.record_holder = stepped.generation;
  }
  return push;
}

absl::Status PushMessage::Bind(const OpenPush& push, Catalog& catalog) {
  if (push.kind != request_.kind()) {
    return absl::InvalidArgumentError("all parts of a push must be of one kind");
  }
  for (Operand& operand : operands_) {
    if (operand.tensor == nullptr) continue;
    const Spec& spec = operand.tensor->spec();
    const auto share = push.shares.find(operand.generation);
    if (share == push.shares.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(spec.name()), " was not in the `steps` of part 0"));
    }
    if (is_gradient()) RETURN_IF_ERROR(spec.CheckTrainable());
    if (share->second.skipped) continue;
    operand.buffered = is_gradient() && spec.mode().kind() == v1::Mode::SYNC;
    if (!operand.buffered) operand.ticket = share->second.ticket;
  }
  // What it reads, it reads after its own change.
  for (Operand& operand : operands_) {
    const Entry* entry =
        operand.ticket && operand.piece->reply() ? catalog.Find(operand.generation) : nullptr;
    if (entry != nullptr) operand.version = std::min(entry->settled() + 1, entry->version);
  }
  for (Target& pull : pulls_) {
    const auto share = push.shares.find(pull.generation);
    const Entry* entry = catalog.Find(pull.generation);
    if (entry != nullptr && share != push.shares.end() && !share->second.skipped)
      pull.version = std::min(entry->settled() + 1, entry->version);
  }
  return absl::OkStatus();
}

void PushMessage::Stamp(Catalog& catalog) {
  const auto stamp = [&](Target& target) {
    const Entry* entry = catalog.Find(target.generation);
    if (entry == nullptr) target.tensor = nullptr;
    target.version = entry == nullptr ? 0 : entry->settled();
  };
  std::ranges::for_each(operands_, stamp);
  std::ranges::for_each(pulls_, stamp);
}

void PushMessage::Apply(Operand& operand, std::byte* copy, v1::Values& reply) {
  Selection selection = Selection::Of(*operand.piece);
  if (operand.merged) selection.ids = operand.merged->ids.ids();
  if (operand.buffered) {
    reply.set_bytes_unbuffered(
        reply.bytes_unbuffered() +
        Parcel::Pack(*operand.tensor, id(), selection, SegmentsOf(operand), operand.parcels));
    return;
  }
  const Spec& spec = operand.tensor->spec();
  Change change{.kind = request_.kind(), .type = spec.layout.type};
  if (is_gradient()) change.step = spec.optimizer.Prepare(*operand.ticket);
  reply.set_rows_skipped(reply.rows_skipped() +
                         operand.tensor->Apply(change, selection, SegmentsOf(operand), copy));
  operand.ticket.reset();
}

void PushMessage::Run(bool reads, v1::Values& reply) {
  Buffer buffer(reads ? reply_bytes_ : 0);
  std::byte* out = buffer.data();
  bool readable = true;
  for (Operand& operand : operands_) {
    const bool wanted = reads && operand.piece->reply();
    // The kernel writes the reply in the same pass, unless its rows differ from those applied.
    const bool fused = wanted && operand.ticket && !operand.merged && !operand.tensor->lost();
    if (operand.ticket || operand.buffered) Apply(operand, fused ? out : nullptr, reply);
    if (!wanted) continue;
    if (!fused) readable &= Read(operand, out).ok();
    reply.add_versions(operand.version);
    out += operand.bytes;
  }
  if (!reads) {
    reply.set_unread(reply_bytes_ > 0);
    return;
  }
  for (const Target& pull : pulls_) {
    readable &= Read(pull, out).ok();
    reply.add_versions(pull.version);
    out += pull.bytes;
  }
  reply.set_unread(!readable);
  if (readable) reply.set_values(std::move(buffer).ToCord());
}

std::vector<uint64_t> PushMessage::Deliver(Catalog& catalog) {
  std::vector<uint64_t> missed;
  for (Operand& operand : operands_) {
    const Entry* entry =
        std::exchange(operand.buffered, false) ? catalog.Find(operand.generation) : nullptr;
    if (entry == nullptr) continue;
    if (Offer* offer = entry->team->Unfinished(id())) {
      std::ranges::move(operand.parcels, std::back_inserter(offer->parcels));
    } else {
      missed.push_back(operand.generation);
    }
    operand.parcels.clear();
  }
  return missed;
}

}  // namespace paramd
