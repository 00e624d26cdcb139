#include "server/job/trainer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "server/log/change_log.h"

namespace paramd {

Trainer Trainer::FromProto(const v1::TrainerProgress& progress) {
  Trainer trainer{.name = progress.name(),
                  .begun = progress.begun(),
                  .whole = progress.whole(),
                  .parts_done = progress.parts_done(),
                  .rows_skipped = progress.rows_skipped(),
                  .overdue = progress.overdue(),
                  .outdated = progress.outdated(),
                  .teams = {progress.teams().begin(), progress.teams().end()},
                  .outcomes = {progress.outcomes().begin(), progress.outcomes().end()},
                  .settled = progress.settled(),
                  .cut_short = progress.cut_short(),
                  .missed = progress.missed(),
                  .round = progress.round()};
  if (progress.has_rank()) trainer.rank = progress.rank();
  trainer.heard = absl::InfinitePast();
  if (!progress.has_push()) {
    trainer.whole = trainer.begun;
    return trainer;
  }
  OpenPush& push = trainer.push.emplace();
  push.kind = progress.push().kind();
  push.samples = std::max<uint64_t>(progress.push().samples(), 1);
  push.rank = trainer.rank;
  push.trainers = progress.push().trainers();
  push.record = progress.push().record();
  push.record_holder = progress.push().record_holder();
  push.probe = progress.push().probe();
  push.veto = progress.push().veto();
  for (const v1::TrainerProgress::StepParams& params : progress.push().params()) {
    push.steps[params.generation()] = {LoadStepParams(params, push.samples), params.skipped()};
  }
  return trainer;
}

void Trainer::ToProto(v1::TrainerProgress& progress) const {
  progress.set_name(name);
  progress.set_begun(begun);
  progress.set_whole(whole);
  progress.set_parts_done(parts_done);
  progress.set_rows_skipped(rows_skipped);
  progress.set_overdue(overdue);
  progress.set_outdated(outdated);
  if (rank) progress.set_rank(*rank);
  progress.mutable_teams()->Assign(teams.begin(), teams.end());
  progress.mutable_outcomes()->Assign(outcomes.begin(), outcomes.end());
  progress.set_settled(settled);
  progress.set_cut_short(cut_short);
  progress.set_missed(missed);
  if (round.ByteSizeLong() > 0) *progress.mutable_round() = round;
  if (push) push->ToProto(*progress.mutable_push());
}

void OpenPush::ToProto(v1::TrainerProgress::Push& out) const {
  out.set_trainers(trainers);
  out.set_record(record);
  out.set_record_holder(record_holder);
  out.set_probe(probe);
  out.set_veto(veto);
  out.set_kind(kind);
  out.set_samples(samples);
  for (const auto& [generation, step] : steps) {
    v1::TrainerProgress::StepParams& saved = *out.add_params();
    SaveStepParams(step.params, saved);
    saved.set_generation(generation);
    saved.set_skipped(step.skipped);
  }
  std::ranges::sort(*out.mutable_params(), {}, &v1::TrainerProgress::StepParams::generation);
}

Trainer::Position Trainer::Locate(const v1::PushRequest& request) const {
  if (request.sequence() > begun) return Position::kNew;
  return request.sequence() == begun && is_open() && request.part() >= parts_done
             ? Position::kBegun
             : Position::kRepeat;
}

absl::Status Trainer::CheckOrder(const v1::PushRequest& request) const {
  if (cut_short && request.sequence() == begun) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "push %d was applied only in part: the trainer fell silent during it, and the cluster has "
        "been resized since",
        begun));
  }
  const Position position = Locate(request);
  const uint32_t next_part = position == Position::kNew ? 0 : parts_done;
  if (position != Position::kRepeat && request.part() != next_part) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "push %d has part %d next, not part %d", request.sequence(), next_part, request.part()));
  }
  // A trainer that the shard has never heard of may have been refused any number of times.
  if (position == Position::kNew && begun != 0 && !outdated &&
      request.sequence() - 1 - whole > request.skipped()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("push %d is out of order: the last whole one on this shard is %d",
                        request.sequence(), whole));
  }
  return absl::OkStatus();
}

void Trainer::Begin(uint64_t sequence, OpenPush opened) {
  begun = sequence;
  parts_done = 0;
  rows_skipped = buffered_bytes = 0;
  began = Now();
  rank = opened.rank;
  staleness = opened.staleness;
  outcomes = std::move(opened.outcomes);
  teams.clear();
  round.Clear();
  wish = v1::HeartbeatRequest::STAY;
  push = std::move(opened);
  overdue = settled = cut_short = missed = false;
  outdated = false;
}

void Trainer::FinishPart(bool last, uint64_t more_rows_skipped) {
  ++parts_done;
  rows_skipped += more_rows_skipped;
  if (last) whole = begun;
}

void Trainer::Discard(uint64_t generation) {
  if (!WasDiscarded(generation)) outcomes.emplace_back().set_generation(generation);
}

bool Trainer::WasDiscarded(uint64_t generation) const {
  return std::ranges::count(outcomes, generation, &v1::Outcome::generation) > 0;
}

void Trainer::Report(v1::Values& reply) const {
  reply.set_rows_skipped(rows_skipped);
  reply.set_missed(missed);
  if (round.ByteSizeLong() > 0) *reply.mutable_round() = round;
  if (!outcomes.empty()) reply.mutable_outcomes()->Assign(outcomes.begin(), outcomes.end());
}

std::string Trainer::Label(uint64_t id) const {
  return absl::StrFormat("trainer %s%s", name.empty() ? absl::StrFormat("%016x", id) : Quoted(name),
                         rank ? absl::StrFormat(" (rank %d)", *rank) : "");
}

}  // namespace paramd
