#include "server/job/push_message.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/base/messages.h"
#include "proto/base/parallel.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// Drops or damps a stale gradient, if the mode says so.
void Weigh(const Entry& entry, const v1::Step& step, TensorStep& tensor_step, OpenPush& push) {
  const uint64_t behind =
      entry.version - std::min(entry.version, step.has_version() ? step.version() : entry.version);
  const uint64_t staleness = step.has_staleness() ? step.staleness() : behind;
  push.staleness = std::max(push.staleness, staleness);
  const v1::Mode& mode = entry.tensor->spec().mode();
  if (mode.on_stale() == v1::Mode::APPLY || staleness <= mode.staleness()) return;
  tensor_step.skipped = mode.on_stale() == v1::Mode::DROP;
  tensor_step.params.damping = tensor_step.skipped ? 0
                                                   : (static_cast<double>(mode.staleness()) + 1) /
                                                         (static_cast<double>(staleness) + 1);
  v1::Outcome& outcome = push.outcomes.emplace_back();
  outcome.set_generation(entry.generation);
  outcome.set_staleness(staleness);
  outcome.set_damping(tensor_step.params.damping);
}

}  // namespace

bool PushMessage::AnyGone() const {
  return std::ranges::any_of(read_, [](const Target* target) { return target->tensor == nullptr; });
}

Selection PushMessage::SelectionOf(const Operand& operand) const {
  Selection selection = Selection::Of(
      *operand.piece, is_gradient() && operand.params ? operand.params->step - 1 : operand.steps);
  if (request_.kind() == v1::PushRequest::LOAD_ROWS && operand.params)
    selection.steps = operand.params->step;
  if (operand.merged) selection.ids = operand.merged->ids.ids();
  return selection;
}

OpenPush PushMessage::Open(Catalog& catalog) const {
  OpenPush push{.kind = request_.kind(),
                .samples = std::max<uint64_t>(request_.samples(), 1),
                .trainers = request_.trainers(),
                .probe = request_.probe(),
                .veto = request_.veto()};
  if (request_.has_rank()) push.rank = request_.rank();
  push.steps.reserve(steps_.size());
  for (const Stepped& stepped : steps_) {
    TensorStep& tensor_step = push.steps[stepped.generation];
    const Entry* entry = catalog.Find(stepped.generation);
    if (entry == nullptr) continue;
    const v1::Step& step = stepped.step == nullptr ? v1::Step::default_instance() : *stepped.step;
    std::optional<double> lr;
    if (step.has_lr() || request_.has_lr()) lr = step.has_lr() ? step.lr() : request_.lr();
    tensor_step = {entry->Next(push.samples, lr), step.absent()};
    tensor_step.params.norms = stepped.norms;
    if (step.has_momentum()) tensor_step.params.momentum = step.momentum();
    if (!is_gradient()) tensor_step.params.step = step.count();
    // A round takes the operator's rate as it is when it is sealed.
    if (entry->Buffers(push.kind)) tensor_step.params.lr = lr;
    if (is_gradient() && !step.absent()) Weigh(*entry, step, tensor_step, push);
    if (!step.has_record() || push.probe) continue;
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
    const auto tensor_step = push.steps.find(operand.generation);
    if (tensor_step == push.steps.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(spec.name()), " was not in the `steps` of part 0"));
    }
    if (is_gradient()) RETURN_IF_ERROR(spec.CheckTrainable());
    if (tensor_step->second.skipped) continue;
    operand.buffered = is_gradient() && spec.mode().kind() == v1::Mode::SYNC;
    if (!operand.buffered) operand.params = tensor_step->second.params;
  }
  // What it reads, it reads after its own change.
  for (Operand& operand : operands_) {
    const Entry* entry =
        operand.params && operand.piece->reply() ? catalog.Find(operand.generation) : nullptr;
    if (entry != nullptr) operand.version = std::min(entry->settled() + 1, entry->version);
  }
  for (Target& pull : pulls_) {
    const auto tensor_step = push.steps.find(pull.generation);
    const Entry* entry = catalog.Find(pull.generation);
    if (entry != nullptr) pull.steps = entry->step;
    if (entry != nullptr && tensor_step != push.steps.end() && !tensor_step->second.skipped)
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
    for (const BufferedGradient::Ptr& gradient : operand.gradients) {
      if (!log_.has_standby()) break;
      log_.SendToStandby(PageEvent(operand.generation, gradient->block(), gradient->page(),
                                   v1::Event::Page::OFFERED));
    }
    return;
  }
  const Spec& spec = operand.tensor->spec();
  Change prepared{.kind = request_.kind(), .type = spec.layout.type};
  if (is_gradient()) prepared.step = spec.optimizer.Prepare(*operand.params);
  operand.rows_skipped = log_.Apply({operand.generation, *operand.tensor, prepared, *operand.params,
                                     SelectionOf(operand), operand.segments},
                                    copy);
  operand.params.reset();
}

void PushMessage::Run(Operand& operand, bool reads) const {
  const bool wanted = reads && operand.piece->reply();
  // The kernel writes the reply in the same pass, unless its rows differ from those applied.
  if (wanted && operand.params && !operand.merged && !operand.tensor->lost()) {
    operand.status = operand.Emit([&](std::byte* copy) { Apply(operand, copy); });
    return;
  }
  if (operand.params || operand.buffered) Apply(operand, nullptr);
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
  if (suspended_ && !AnyGone()) suspended_ = !space_.Lay(read_, route_).ok();
}

void PushMessage::Run(bool reads, v1::Values& reply) {
  reads = reads && !suspended_ && !AnyGone();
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
    if (Contribution* contribution = entry->team->Unfinished(id())) {
      std::ranges::move(operand.gradients, std::back_inserter(contribution->gradients));
    } else {
      missed.push_back(operand.generation);
    }
    operand.gradients.clear();
  }
  return missed;
}

}  // namespace paramd
