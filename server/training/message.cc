#include "server/training/message.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/encoding.h"
#include "proto/limits.h"
#include "proto/parallel.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// Whether one of the tensors has gone since the push began.
bool AnyGone(absl::Span<Target* const> targets) {
  return std::ranges::any_of(targets,
                             [](const Target* target) { return target->tensor == nullptr; });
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

}  // namespace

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
    RETURN_IF_ERROR(operand.Find(piece, catalog, begun && piece.size() != 0));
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
    if (operand.piece->with_state() != (request_.kind() == v1::PushRequest::LOAD)) {
      return absl::InvalidArgumentError(
          "the pieces of a LOAD, and of no other push, are with_state");
    }
    RETURN_IF_ERROR(operand.Measure());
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
  return space_.Lay(AnyGone(read_) ? absl::Span<Target* const>() : read_, route_,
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
                       (operand.tensor->spec().layout.is_table() && !operand.piece->distinct());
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
    const Bytes given =
        std::exchange(operand.segments[0], rows.Reserve(ids.ids().size() * layout.row_bytes()));
    if (Change{.kind = request_.kind()}.replaces()) {
      ids.KeepLast(layout.row_bytes(), given.data(), rows.data());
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

Selection PushMessage::SelectionOf(const Operand& operand) const {
  Selection selection = Selection::Of(
      *operand.piece, is_gradient() && operand.ticket ? operand.ticket->step - 1 : operand.steps);
  if (operand.merged) selection.ids = operand.merged->ids.ids();
  return selection;
}

absl::Status PushMessage::CopyForRound(Operand& operand) const {
  if (operand.tensor == nullptr || !is_gradient() ||
      operand.tensor->spec().mode().kind() != v1::Mode::SYNC)
    return absl::OkStatus();
  return Parcel::Pack(*operand.tensor, id(), SelectionOf(operand), operand.segments,
                      MemoryBudget::Reach::kOverdraft, operand.parcels);
}

uint64_t PushMessage::buffered_bytes() const {
  uint64_t bytes = 0;
  for (const Operand& operand : operands_) {
    for (const Parcel::Ptr& parcel : operand.parcels)
      bytes += Parcel::Charge(parcel->page().size());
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
    if (entry != nullptr) pull.steps = entry->step;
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
    target.steps = entry == nullptr ? 0 : entry->step;
  };
  std::ranges::for_each(operands_, stamp);
  std::ranges::for_each(pulls_, stamp);
}

void PushMessage::Apply(Operand& operand, std::byte* copy) const {
  if (operand.buffered) {
    for (const Parcel::Ptr& parcel : operand.parcels) {
      if (!recorder_.has_standby()) break;
      recorder_.SendToStandby(
          PageEvent(operand.generation, parcel->block(), parcel->page(), v1::Event::Page::OFFERED));
    }
    return;
  }
  const Spec& spec = operand.tensor->spec();
  Change change{.kind = request_.kind(), .type = spec.layout.type};
  if (is_gradient()) change.step = spec.optimizer.Prepare(*operand.ticket);
  operand.rows_skipped = recorder_.Apply({operand.generation, *operand.tensor, change,
                                          *operand.ticket, SelectionOf(operand), operand.segments},
                                         copy);
  operand.ticket.reset();
}

void PushMessage::Run(Operand& operand, bool reads) const {
  const bool wanted = reads && operand.piece->reply();
  // The kernel writes the reply in the same pass, unless its rows differ from those applied.
  if (wanted && operand.ticket && !operand.merged && !operand.tensor->lost()) {
    operand.status = operand.Emit([&](std::byte* copy) { Apply(operand, copy); });
    return;
  }
  if (operand.ticket || operand.buffered) Apply(operand, nullptr);
  if (wanted) operand.status = operand.Read();
}

void PushMessage::Suspend() {
  if (suspended_ || !route_.release || bytes_ + space_.bytes() <= kFreeMessageBytes) return;
  suspended_ = true;
  for (Operand& operand : operands_) {
    operand.segments.clear();
    if (operand.merged) operand.merged->rows = {};
  }
  plain_ = {};
  space_ = {};
  route_.release();
}

void PushMessage::Resume() {
  if (suspended_ && !AnyGone(read_)) suspended_ = !space_.Lay(read_, route_).ok();
}

void PushMessage::Run(bool reads, v1::Values& reply) {
  reads = reads && !suspended_ && !AnyGone(read_);
  ParallelFor(operands_.size(), bytes_, [&](size_t i) { Run(operands_[i], reads); });
  for (Operand& operand : operands_) {
    reply.set_rows_skipped(reply.rows_skipped() + std::exchange(operand.rows_skipped, 0));

    reads = reads && operand.status.ok();
  }
  for (const Target& pull : pulls_) reads = reads && pull.Read().ok();
  reply.set_unread(!reads && !read_.empty());
  if (!reads) return;
  reply.mutable_versions()->Reserve(static_cast<int>(read_.size()));
  for (const Target* target : read_) reply.add_versions(target->version);
  space_.MoveTo(reply);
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
