#include "server/log/change_log.h"

#include "proto/base/cords.h"

namespace paramd {
namespace {

absl::Cord Join(absl::Span<const Bytes> pieces) {
  size_t bytes = 0;
  for (const Bytes piece : pieces) bytes += piece.size();
  Buffer joined(bytes);
  std::byte* out = joined.data();
  for (const Bytes piece : pieces) out = std::ranges::copy(piece, out).out;
  return std::move(joined).ToCord();
}

v1::Event WriteEvent(const Write& write, absl::Span<const uint64_t> ids,
                     absl::Span<const Bytes> values) {
  v1::Event event;
  v1::Event::Write& out = *event.mutable_write();
  out.set_generation(write.generation);
  out.set_kind(write.change.kind);
  if (write.change.is_step()) {
    SaveStepParams(write.params, *out.mutable_params());
    out.set_samples(write.params.samples);
    out.set_gradient_scale(write.change.step.gradient_scale);
    out.set_clip_value(write.change.step.clip_value);
  }
  out.set_block(write.selection.block);
  out.set_steps(write.selection.steps);
  out.set_watermark(write.tensor.watermark());
  out.mutable_ids()->Assign(ids.begin(), ids.end());
  out.set_values(Join(values));
  return event;
}

}  // namespace

void SaveStepParams(const StepParams& params, v1::TrainerProgress::StepParams& saved) {
  saved.set_step(params.step);
  saved.set_samples_before(params.samples_before);
  if (params.lr) saved.set_lr(*params.lr);
  saved.set_l2_norm(params.norms.l2);
  saved.set_l1_norm(params.norms.l1);
  if (params.damping != 1) saved.set_damping(params.damping);
  if (params.momentum) saved.set_momentum(*params.momentum);
}

StepParams LoadStepParams(const v1::TrainerProgress::StepParams& saved, uint64_t samples) {
  return {.step = saved.step(),
          .samples_before = saved.samples_before(),
          .samples = samples,
          .lr = saved.has_lr() ? std::optional(saved.lr()) : std::nullopt,
          .norms = {saved.l2_norm(), saved.l1_norm()},
          .damping = saved.has_damping() ? saved.damping() : 1,
          .momentum = saved.has_momentum() ? std::optional(saved.momentum()) : std::nullopt};
}

v1::Event PageEvent(uint64_t generation, uint32_t block, Bytes page, v1::Event::Page::Kind kind) {
  v1::Event event;
  event.mutable_page()->set_kind(kind);
  event.mutable_page()->set_generation(generation);
  event.mutable_page()->set_block(block);
  event.mutable_page()->set_data(Join({page}));
  return event;
}

ChangeLog::Transaction::Transaction(ChangeLog& log, bool alone) ABSL_NO_THREAD_SAFETY_ANALYSIS
    : log_(&log),
      alone_(alone) {
  if (!alone_) {
    log.order_.lock_shared();
    if (log.sinks_.empty()) return;
    log.order_.unlock_shared();
    alone_ = true;
  }
  log.order_.lock();
  std::erase_if(log.sinks_, [&](const std::shared_ptr<LogSink>& sink) {
    const bool closed = sink->closed();
    if (closed && sink.get() == log.standby_) log.standby_ = nullptr;
    return closed;
  });
}

void ChangeLog::Transaction::End() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  ChangeLog* const log = std::exchange(log_, nullptr);
  if (log == nullptr) return;
  if (!alone_) {
    log->order_.unlock_shared();
    return;
  }
  if (log->uncommitted_) log->Append([](v1::Event& event) { event.set_commit(true); });
  log->uncommitted_ = false;
  log->order_.unlock();
}

void ChangeLog::Attach(std::shared_ptr<LogSink> sink) {
  if (!sink->slots()) standby_ = sink.get();
  sinks_.push_back(std::move(sink));
}

void ChangeLog::Append(absl::FunctionRef<void(v1::Event&)> fill) {
  if (standby_ == nullptr) return;
  v1::Event event;
  fill(event);
  event.set_job(job_);
  uncommitted_ = true;
  standby_->Append(std::move(event));
}

void ChangeLog::AppendRewind(uint64_t generation, uint64_t steps) {
  for (const std::shared_ptr<LogSink>& sink : sinks_) {
    if (!sink->slots()) continue;
    v1::Event event;
    event.set_job(job_);
    event.mutable_expire()->set_generation(generation);
    event.mutable_expire()->set_steps(steps);
    const std::vector<uint32_t> runs = RunsOf(*sink->slots());
    event.mutable_expire()->mutable_slot_runs()->Assign(runs.begin(), runs.end());
    sink->Append(std::move(event));
  }
}

void ChangeLog::Send(LogSink& sink, v1::Event event) {
  event.set_job(job_);
  if (&sink == standby_) uncommitted_ = true;
  sink.AwaitRoom();
  sink.Append(std::move(event));
}

void ChangeLog::SendWrite(LogSink& sink, const Write& write, absl::Span<const uint8_t> skipped) {
  const Layout& layout = write.tensor.spec().layout;
  const auto wants = [&](uint32_t slot) { return !sink.slots() || (*sink.slots())[slot]; };
  if (!layout.is_table()) {
    if (wants(BlockSlot(layout.name_hash, write.selection.block)))
      Send(sink, WriteEvent(write, {}, write.segments));
    return;
  }
  std::vector<uint64_t> ids;
  std::vector<Bytes> rows;
  const auto flush = [&] {
    if (!ids.empty()) Send(sink, WriteEvent(write, ids, rows));
    ids.clear();
    rows.clear();
  };
  const size_t row_bytes =
      write.change.deletes() ? 0 : write.tensor.spec().RowBytes(write.selection.with_state);
  absl::Span<const Bytes> later = write.segments;
  Bytes segment;
  for (size_t position = 0; position < write.selection.ids.size(); ++position) {
    for (; segment.size() < row_bytes; later.remove_prefix(1)) segment = later.front();
    const Bytes row = segment.first(row_bytes);
    segment.remove_prefix(row_bytes);
    const uint64_t id = write.selection.ids[position];
    if (skipped[position] != 0 || !wants(RowSlot(id))) continue;
    ids.push_back(id);
    rows.push_back(row);
    if (ids.size() * (sizeof id + row_bytes) >= kBlockBytes) flush();
  }
  flush();
}

uint64_t ChangeLog::Apply(Write write, std::byte* copy) {
  if (sinks_.empty())
    return write.tensor.Apply(write.change, write.selection, write.segments, copy);
  // What did not fit here must not be applied elsewhere.
  std::vector<uint8_t> skipped(write.selection.ids.size());
  write.selection.skipped = skipped.data();
  const uint64_t count = write.tensor.Apply(write.change, write.selection, write.segments, copy);
  for (const std::shared_ptr<LogSink>& sink : sinks_) SendWrite(*sink, write, skipped);
  return count;
}

}  // namespace paramd
