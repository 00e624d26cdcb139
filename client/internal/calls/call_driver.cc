#include "client/internal/calls/call_driver.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/internal/calls/operands.h"
#include "client/internal/calls/phases.h"
#include "client/internal/calls/reroute.h"
#include "client/internal/pipes/region.h"
#include "optimizer/change.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

template <typename Argument>
std::vector<std::string_view> NamesOf(absl::Span<const Argument> arguments) {
  std::vector<std::string_view> names;
  names.reserve(arguments.size());
  for (const Argument& argument : arguments) names.push_back(argument.name);
  return names;
}

absl::Status Applied(absl::Status status) {
  status.SetPayload(kAppliedPayload, {});
  return status;
}

absl::Status Shortfall(const Exchange& exchange) {
  uint64_t rows = 0;
  for (const Exchange::Shard& shard : exchange.shards) rows += shard.rows_skipped;
  if (rows == 0) return absl::OkStatus();
  return Applied(absl::ResourceExhaustedError(absl::StrCat(
      "the push was applied without ", rows,
      " new rows, because a shard is at its --max-memory, or the job at its --quota")));
}

v1::RoundReport RoundOf(const Exchange& exchange) {
  v1::RoundReport whole;
  for (const Exchange::Shard& shard : exchange.shards) {
    whole.set_joined(whole.joined() || shard.round.joined());
    whole.set_vetoed(whole.vetoed() || shard.round.vetoed());
    whole.set_squared_norm(whole.squared_norm() + shard.round.squared_norm());
  }
  return whole;
}

absl::Status CheckOptions(const CallDriver::Push& push) {
  if (push.options.lr) RETURN_IF_ERROR(CheckRate(*push.options.lr));
  if (push.options.record) RETURN_IF_ERROR(CheckRecord(*push.options.record));
  for (const Input& input : push.inputs) {
    if (input.lr) RETURN_IF_ERROR(CheckRate(*input.lr));
    if (input.absent && push.kind != v1::PushRequest::GRADIENT && !push.options.record)
      return absl::InvalidArgumentError("only a gradient can be absent");
    if (input.with_state && !Change{.kind = push.kind}.loads())
      return absl::InvalidArgumentError("only AssignState takes optimizer state");
  }
  if (push.options.probe && !push.outputs.empty())
    return absl::InvalidArgumentError("a probe reads no weights");
  const auto waits = [](const Output& output) { return output.at_least > 0; };
  return std::ranges::none_of(push.outputs, waits)
             ? absl::OkStatus()
             : absl::InvalidArgumentError("only a pull can wait for a version");
}

template <typename Argument>
size_t WireBytes(absl::Span<const Argument> arguments) {
  size_t bytes = 0;
  for (const Argument& argument : arguments)
    bytes += argument.values.bytes.size() + AsBytes(argument.ids.value_or(Ids())).size();
  return bytes;
}

// Judged by the largest argument. A shard spends far longer on rows than it takes to move them.
template <typename Argument>
size_t MessageBytes(absl::Span<const Argument> arguments, const CallContext& context) {
  const auto largest = std::ranges::max_element(
      arguments, {}, [](const Argument& argument) { return argument.values.bytes.size(); });
  const bool shard_bound = largest != arguments.end() &&
                           (largest->ids || (context.streams.all_local() &&
                                             Region::Holding(largest->values.bytes) != nullptr));
  return Packer::MessageBytes(WireBytes(arguments) / context.streams.shards(), shard_bound);
}

// Whether a push that has failed so is still to be finished. Shards can differ on a token for a
// moment.
bool RollsForward(const absl::Status& status, const Exchange& exchange) {
  return absl::IsDeadlineExceeded(status) ||
         (exchange.may_have_begun &&
          (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)));
}

bool HasTeam(const std::shared_ptr<const Handle>& handle) { return handle->spec.has_team(); }

bool IsSync(const std::shared_ptr<const Handle>& handle) {
  return handle->spec.mode().kind() == v1::Mode::SYNC;
}

absl::Status Noted(const absl::Status& status, std::string_view note) {
  return {status.code(), absl::StrCat(status.message(), "; ", note)};
}

}  // namespace

template <typename Argument>
absl::StatusOr<Handles> CallDriver::Bind(
    absl::Span<const Argument> arguments,
    absl::FunctionRef<absl::Status(const Handle&, const Argument&)> check, absl::Time deadline) {
  const std::vector<std::string_view> names = NamesOf(arguments);
  ASSIGN_OR_RETURN(Handles handles, session_.Resolve(names, deadline));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (check(*handles[i], arguments[i]).ok()) continue;
    // What the client knows may be out of date.
    session_.Forget({names[i]});
    ASSIGN_OR_RETURN(const Handles fresh, session_.Resolve({names[i]}, deadline));
    handles[i] = fresh[0];
    RETURN_IF_ERROR(check(*handles[i], arguments[i]));
  }
  return handles;
}

absl::StatusOr<Handles> CallDriver::BindInputs(const Push& push, absl::Time deadline) {
  const auto check = [&](const Handle& handle, const Input& input) {
    // Only the shard that lost it would refuse the push, and the others would apply it.
    if (handle.lost && !Change{.kind = push.kind}.replaces()) return handle.spec.LostError();
    return CheckFit(handle.spec, input, push.kind);
  };
  return Bind<Input>(push.inputs, check, deadline);
}

absl::StatusOr<Handles> CallDriver::BindOutputs(absl::Span<const Output> outputs,
                                                absl::Time deadline) {
  const auto check = [](const Handle& handle, const Output& output) {
    return CheckFit(handle.spec, output);
  };
  return Bind<Output>(outputs, check, deadline);
}

TimedMutex::Lock CallDriver::LockPushes(absl::Time deadline) {
  TimedMutex::Lock lock = push_lock_.LockBy(absl::InfinitePast());
  while (!lock && Now() < deadline && !session_.Interrupted())
    lock = push_lock_.LockBy(Now() + kInterruptPeriod);
  return lock;
}

absl::Status CallDriver::PullOnce(absl::Span<const Output> outputs, const v1::Caller& caller,
                                  absl::Time deadline) {
  ASSIGN_OR_RETURN(const Handles handles, BindOutputs(outputs, deadline));
  const CallContexts::Lease context = contexts_.Take();
  if (std::ranges::any_of(outputs, &Output::at_least)) {
    Packer waits(session_, caller, std::nullopt, context->scratch);
    for (size_t i = 0; i < outputs.size(); ++i) waits.AddAwait(*handles[i], outputs[i].at_least);
    RETURN_IF_ERROR(context->streams.Run(waits.exchange(), deadline));
  }
  Packer packer(session_, caller, std::nullopt, context->scratch, MessageBytes(outputs, *context));
  for (size_t i = 0; i < outputs.size(); ++i) packer.AddOutput(*handles[i], outputs[i]);
  RETURN_IF_ERROR(context->streams.Run(packer.exchange(), deadline));
  packer.FinishOutputs();
  return absl::OkStatus();
}

absl::Status CallDriver::Pull(absl::Span<const Output> outputs, absl::Time deadline,
                              bool tells_of_loss) {
  RETURN_IF_ERROR(CheckProcess());
  while (true) {
    v1::Caller caller = session_.caller();
    if (!tells_of_loss) caller.clear_loss_seen();
    absl::Status status = PullOnce(outputs, caller, deadline);
    if (absl::IsAborted(status)) {
      ASSIGN_OR_RETURN(const bool only_altered,
                       session_.FollowAlterations(NamesOf(outputs), deadline));
      if (only_altered) continue;
      ++restores_;
      session_.Forget(NamesOf(outputs));
    } else if (!IsResized(status) && (!absl::IsDataLoss(status) || !tells_of_loss ||
                                      !session_.LearnOfLoss(caller, deadline))) {
      return status;
    }
  }
}

absl::StatusOr<v1::PushRequest*> CallDriver::Pack(const Push& push, const Handles& written,
                                                  const Handles& read, CallContext& context,
                                                  Packer& packer) {
  Exchange& exchange = packer.exchange();
  std::vector<const Spec*> specs;
  specs.reserve(written.size());
  for (const auto& handle : written) specs.push_back(&handle->spec);
  ASSIGN_OR_RETURN(
      std::vector<Operand> operands,
      MakeOperands(push.kind, push.inputs, specs,
                   {exchange.map->shard_of_slot, exchange.map->shards()}, context.scratch));

  // What INT8 leaves out of a probe must not be added to the next push, so a probe is exact.
  if (push.kind == v1::PushRequest::GRADIENT)
    RETURN_IF_ERROR((push.options.probe ? exact_ : compressor_)
                        .Process(absl::MakeSpan(operands), written, context.scratch));

  const bool ends_together = push.kind == v1::PushRequest::GRADIENT && !push.options.probe &&
                             exchange.map->shards() > 1 && std::ranges::any_of(written, IsSync);
  // A dense parameter that is both pushed and pulled comes back from the kernel's own pass.
  absl::flat_hash_map<uint64_t, size_t> dense_outputs(read.size());
  for (size_t i = 0; i < read.size(); ++i) {
    if (!ends_together && !push.outputs[i].ids && !push.outputs[i].with_state)
      dense_outputs.try_emplace(read[i]->generation, i);
  }
  std::vector<bool> replied(read.size());
  v1::PushRequest& header = *google::protobuf::Arena::Create<v1::PushRequest>(exchange.arena.get());
  const auto add_step = [&](size_t input) -> v1::Step& {
    v1::Step& step = *header.add_steps();
    step.set_generation(written[input]->generation);
    if (push.options.record && written[input]->generation == written[0]->generation)
      step.set_record(*push.options.record);
    return step;
  };
  for (const Operand& operand : operands) {
    const Handle& handle = *written[operand.input];
    const auto output = dense_outputs.find(handle.generation);
    const bool replies = output != dense_outputs.end();
    if (replies) replied[output->second] = true;
    packer.AddOperand(handle, operand, replies ? &push.outputs[output->second] : nullptr);
    v1::Step& step = add_step(operand.input);
    step.set_count(push.count);
    if (const std::optional<double>& lr = push.inputs[operand.input].lr) step.set_lr(*lr);
    if (const std::optional<double>& momentum = push.inputs[operand.input].momentum)
      step.set_momentum(*momentum);
    if (const uint64_t seen = std::atomic_ref(handle.read).load(std::memory_order_relaxed))
      step.set_version(seen - 1);
    if (handle.is_weighed() && exchange.map->shards() > 1)
      exchange.to_weigh.push_back(handle.generation);
    if (!handle.spec.optimizer.clips_by_norm()) continue;
    step.set_l2_norm(operand.norms.l2);
    step.set_l1_norm(operand.norms.l1);
  }
  if (operands.size() < push.inputs.size()) {
    absl::flat_hash_set<uint64_t> stepped;
    for (const v1::Step& step : header.steps()) stepped.insert(step.generation());
    for (size_t i = 0; i < written.size(); ++i) {
      if (stepped.insert(written[i]->generation).second) add_step(i).set_absent(true);
    }
  }
  if (ends_together) packer.EndTogether();
  for (size_t i = 0; i < read.size(); ++i) {
    if (!replied[i]) packer.AddOutput(*read[i], push.outputs[i]);
  }
  if (push.options.lr) header.set_lr(*push.options.lr);
  header.set_samples(push.options.samples);
  header.set_probe(push.options.probe);
  header.set_veto(push.options.veto);
  if (session_.options().rank) header.set_rank(*session_.options().rank);
  header.set_trainers(session_.options().trainers);
  return &header;
}

absl::Status CallDriver::Deliver(Exchange& exchange, const Handles& written, CallContext& context,
                                 absl::Time deadline) {
  absl::Status status;
  while (IsResized(status = RunPush(exchange, context, deadline)))
    exchange = Reroute(exchange, written, session_, context.scratch);
  if (RollsForward(status, exchange)) return status;
  refused_ = status.ok() ? 0 : refused_ + 1;
  if (!absl::IsOutOfRange(status)) return status;
  RETURN_IF_ERROR(session_.Renew(std::max(deadline, Now() + absl::Seconds(1))));
  sequence_ = refused_ = 0;
  if (!exchange.may_have_begun) return status;
  return absl::FailedPreconditionError(
      "the job has forgotten this trainer, which had long been silent. Its last push may or may "
      "not have been applied, and is not sent again");
}

void CallDriver::ReportStale(const Push& push, const Handles& written, const Exchange& exchange) {
  std::vector<StaleGradient> stale;
  for (const auto& [generation, outcome] : exchange.outcomes) {
    const auto handle = std::ranges::find(written, generation, &Handle::generation);
    if (handle != written.end())
      stale.push_back({(*handle)->spec.name(), outcome.staleness(), outcome.damping()});
  }
  if (push.options.stale != nullptr) {
    *push.options.stale = std::move(stale);
  } else if (!stale.empty() && std::has_single_bit(++stale_pushes_)) {
    session_.options().log(
        absl::StrFormat("the gradient of %s was %s; that makes %d such %s", Quoted(stale[0].name),
                        stale[0].damping > 0 ? "damped as stale" : "dropped as stale or late",
                        stale_pushes_, stale_pushes_ == 1 ? "push" : "pushes"));
  }
}

absl::Status CallDriver::ReportMissed(const Exchange& exchange, absl::Time deadline) {
  if (!exchange.missed) return absl::OkStatus();
  const absl::Status loss = session_.CheckForLoss(std::max(deadline, Now() + absl::Seconds(1)));
  return Applied(absl::DataLossError(
      absl::StrCat(absl::IsDataLoss(loss) ? loss.message() : "a shard has crashed",
                   ". The push was under way: the other shards have applied it, and that one lacks "
                   "its share. Do not send it again")));
}

absl::Status CallDriver::FinishPending(CallContext& context, absl::Time deadline) {
  if (!pending_) return absl::OkStatus();
  absl::Status status = Deliver(*pending_, pending_tensors_, context, deadline);
  if (status.ok()) status = ReportMissed(*pending_, deadline);
  status.ErasePayload(kAppliedPayload);
  // Not an error of the present call, whose own push would then seem to have been applied.
  if (const absl::Status skipped = Shortfall(*pending_); status.ok() && !skipped.ok()) {
    session_.options().log(skipped.message());
  }
  if (status.ok() && !pending_->outcomes.empty())
    session_.options().log(
        "some of a push that had timed out was dropped or damped, as stale or late");
  if (!RollsForward(status, *pending_)) pending_.reset();
  // It was never applied, and the trainer has just been given a new id.
  if (absl::IsOutOfRange(status))
    return absl::FailedPreconditionError(
        "an earlier push, which had timed out, is dropped: the job has forgotten this trainer");
  if (absl::IsAborted(status)) {
    // It was packed for the old definition, and the caller's arrays are no longer at hand.
    std::vector<std::string_view> names;
    for (const auto& handle : pending_tensors_) names.push_back(handle->spec.name());
    if (session_.FollowAlterations(names, deadline).value_or(false))
      return absl::FailedPreconditionError(
          "an earlier push, which had timed out, is dropped: a tensor of it has been altered");
  }
  return Within("an earlier push, which had timed out", status);
}

absl::Status CallDriver::SendOnce(const Push& push, const v1::Caller& caller, absl::Time deadline,
                                  Delivery& delivery) {
  const CallContexts::Lease context = contexts_.Take();
  const size_t bytes = WireBytes(push.inputs) + WireBytes(push.outputs);
  Packer packer(session_, caller, push.kind, context->scratch, MessageBytes(push.inputs, *context));
  RETURN_IF_ERROR(CheckOptions(push));
  ASSIGN_OR_RETURN(const Handles written, BindInputs(push, deadline));
  ASSIGN_OR_RETURN(const Handles read, BindOutputs(push.outputs, deadline));
  const bool waits =
      push.kind == v1::PushRequest::GRADIENT && std::ranges::any_of(written, HasTeam);
  // Only the last message of a push that waits can read.
  const bool reads_later =
      waits && !read.empty() &&
      (!packer.FitsOneMessage(bytes) || std::ranges::any_of(written, &Handle::is_weighed));
  const Handles none;
  ASSIGN_OR_RETURN(v1::PushRequest* const header,
                   Pack(push, written, reads_later ? none : read, *context, packer));

  const TimedMutex::Lock lock = LockPushes(deadline);
  if (!lock)
    return absl::DeadlineExceededError(
        "timed out waiting for another thread's push; this one was not sent");
  if (const absl::Status earlier = FinishPending(*context, deadline); !earlier.ok()) {
    return Noted(earlier, "this push was not sent");
  }
  if (Now() >= deadline)
    return absl::DeadlineExceededError("timed out behind earlier calls; this push was not sent");
  if (const absl::Status room = reservations_.Cover(packer.exchange(), written, deadline);
      !room.ok())
    return Noted(room, "this push was not sent");
  if (waits) heartbeat_.Start(written);
  unchecked_ = delivery.sent = true;
  header->set_trainer(session_.trainer());
  header->set_sequence(delivery.sequence = ++sequence_);
  header->set_skipped(refused_);
  // The leader must weigh the push before the others get it, but may wait for them at its end.
  if (waits && !packer.exchange().to_weigh.empty()) packer.EndWithEmptyPart(kLeader);
  packer.Number(*header);
  Exchange& exchange = packer.exchange();
  const absl::Status status = Deliver(exchange, written, *context, deadline);
  if (RollsForward(status, exchange)) {
    exchange.Detach();
    pending_ = std::move(exchange);
    pending_tensors_ = written;
    absl::Status kept = Noted(status, "the push is kept, and will be finished before the next");
    kept.SetPayload(kKeptPayload, {});
    return kept;
  }
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(ReportMissed(exchange, deadline));
  ReportStale(push, written, exchange);
  if (push.options.round != nullptr) *push.options.round = RoundOf(exchange);
  delivery.unread = exchange.unread || reads_later;
  if (!delivery.unread) packer.FinishOutputs();
  return Shortfall(exchange);
}

absl::Status CallDriver::Explain(const Push& push, absl::Status refusal, absl::Time deadline) {
  if (absl::IsInvalidArgument(refusal)) {
    return Within(absl::StrFormat("refused a push from %s (trainer %016x)",
                                  Quoted(session_.options().name), session_.trainer()),
                  refusal);
  }
  if (!absl::IsAborted(refusal)) return refusal;
  const std::vector<std::string_view> names = NamesOf(push.inputs);
  ++restores_;
  session_.Forget(names);
  if (const absl::Status now = session_.Resolve(names, deadline).status(); absl::IsNotFound(now))
    return now;
  return Noted(refusal, "pull again");
}

absl::Status CallDriver::Send(const Push& push, absl::Time deadline) {
  RETURN_IF_ERROR(CheckProcess());
  if (push.inputs.empty()) return Pull(push.outputs, deadline);
  if (push.restores.value_or(restores_) != restores_) {
    return absl::AbortedError(
        "tensors were restored while the push waited for its turn; pull again");
  }
  while (true) {
    const v1::Caller caller = session_.caller();
    Delivery delivery;
    absl::Status status = SendOnce(push, caller, deadline, delivery);
    const auto [sent, unread, sequence] = delivery;
    if (absl::IsOutOfRange(status)) continue;  // As a new trainer.
    if (absl::IsAborted(status) && sent) {
      std::vector<std::string_view> names = NamesOf(push.inputs);
      std::ranges::copy(NamesOf(push.outputs), std::back_inserter(names));
      ASSIGN_OR_RETURN(const bool only_altered, session_.FollowAlterations(names, deadline));
      if (only_altered) continue;
    }
    const absl::Cleanup at_last = [&] {
      if (sent) heartbeat_.set_finished(sequence);
    };
    // An error for a crash would hide that the push itself is whole, so the next call reports that.
    if (unread)
      status.Update(Applied(Within("the push was applied, but not the pull",
                                   Pull(push.outputs, deadline, /*tells_of_loss=*/false))));
    if (unread || status.GetPayload(kAppliedPayload)) return status;
    if (!absl::IsDataLoss(status) || !session_.LearnOfLoss(caller, deadline) || !sent)
      return Explain(push, std::move(status), deadline);
  }
}

absl::Status CallDriver::Flush(absl::Time deadline, bool keeps) {
  const TimedMutex::Lock lock = LockPushes(deadline);
  if (!lock) return absl::DeadlineExceededError("timed out waiting for another thread's push");
  absl::Status status = pending_ ? FinishPending(*contexts_.Take(), deadline) : absl::OkStatus();
  if (keeps || !pending_) return status;
  pending_.reset();
  return Noted(status, "it is given up, and may have been applied in part");
}

absl::Status CallDriver::CheckForLoss() {
  if (!unchecked_.exchange(false)) return absl::OkStatus();
  // Every push has been acknowledged, so a leader that is away is no failure of this call.
  absl::Status loss = session_.CheckForLoss(Now() + absl::Milliseconds(500));
  return absl::IsDataLoss(loss) ? loss : absl::OkStatus();
}

}  // namespace paramd::internal
