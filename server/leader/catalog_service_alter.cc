// The leader's side of Alter. Each shard converts its share when it matches the new ledger.

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/config.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/leader/catalog_service.h"
#include "server/leader/done_calls.h"

namespace paramd {
namespace {

// The tensors that get a new generation, by their old one, with their specs before and after.
using Renewed = std::map<uint64_t, std::pair<Spec, Spec>>;

// Whether a client that knows only `from` would send a push that does not fit `to`.
bool ConcernsClients(const Spec& from, const Spec& to) {
  const v1::OptimizerConfig& before = from.definition.optimizer();
  const v1::OptimizerConfig& after = to.definition.optimizer();
  return !from.StoresLike(to) || !Differences(from.mode(), to.mode()).empty() ||
         from.optimizer.trainable() != to.optimizer.trainable() ||
         (before.clip_norm() > 0) != (after.clip_norm() > 0) ||
         (before.clip_l1_norm() > 0) != (after.clip_l1_norm() > 0);
}

// A shard converts one tensor at a time, and holds both its forms meanwhile.
absl::Status CheckRoom(const Renewed& renewed, const v1::DrainReply& shard) {
  double growth = 0;
  double largest = 0;
  for (const v1::TensorState& state : shard.tensors()) {
    const auto found = renewed.find(state.info().generation());
    if (found == renewed.end()) continue;
    const auto& [from, to] = found->second;
    if (from.StoresLike(to) || state.info().bytes() == 0) continue;
    const auto size = [](const Spec& spec) {
      return static_cast<double>(spec.layout.is_table() ? spec.StoredRowBytes()
                                                        : spec.StoredBytes(spec.layout.elements));
    };
    const auto before = static_cast<double>(state.info().bytes());
    const double after = before * size(to) / size(from);
    growth += std::max(after - before, 0.0);
    largest = std::max(largest, std::min(before, after));
  }
  const auto needed = static_cast<uint64_t>(growth + largest);
  if (needed <= shard.free_bytes()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("to convert the tensors needs %s on a shard that has %s free; raise "
                      "--max-memory or the job's --quota, or use more shards",
                      HumanBytes(needed), HumanBytes(shard.free_bytes())));
}

absl::Status CheckNoOpenRound(const Renewed& renewed, Job& job) {
  for (const Entry& entry : job.Entries()) {
    if (renewed.contains(entry.generation) && entry.team != nullptr &&
        entry.team->has_contributions())
      return absl::UnavailableError(
          absl::StrCat(Quoted(entry.name()), " has gradients in an open round"));
  }
  return absl::OkStatus();
}

// The rest of a push would no longer find its tensors. Only a trainer that seems to have died is
// not waited for.
absl::Status CheckNoOpenPush(const Drained& drained, Job& job) {
  constexpr double kDeadSeconds = 30;
  const TrainerIds unfinished = Unfinished(drained);
  if (unfinished.empty()) return absl::OkStatus();
  v1::ShardStatus status;
  job.liveness().Describe(status);
  for (const v1::TrainerStatus& trainer : status.trainers()) {
    if (unfinished.contains(trainer.trainer()) && trainer.silent_seconds() < kDeadSeconds)
      return absl::UnavailableError(
          absl::StrCat("a push of ", Quoted(trainer.name()), " is not yet whole on every shard"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CatalogService::Alter(const std::string& job, const v1::AlterRequest& request,
                                   absl::Time deadline) {
  return coordinator_.LedgerTurn(job, "altering tensors", deadline, [&]() -> absl::Status {
    if (IsDone(coordinator_.ledger(), request.id())) return absl::OkStatus();
    v1::PeerRequest::Act act;
    v1::Ledger& next = *act.mutable_adopt()->mutable_ledger() = coordinator_.ledger();
    MarkDone(request.id(), next);
    std::map<std::string, v1::CatalogEntry*> entries;
    for (v1::CatalogEntry& entry : *next.mutable_tensors()) {
      if (entry.job() == job) entries[entry.definition().name()] = &entry;
    }
    Renewed renewed;
    bool changed = false;
    for (const v1::Alteration& alteration : request.alterations()) {
      const auto found = entries.extract(alteration.name());
      if (found.empty()) {
        RETURN_IF_ERROR(Describe(job, alteration.name()).status());
        return absl::InvalidArgumentError(
            absl::StrCat(Quoted(alteration.name()), " is altered twice"));
      }
      v1::CatalogEntry& entry = *found.mapped();
      ASSIGN_OR_RETURN(Spec from, Spec::Create(entry.definition()));
      ASSIGN_OR_RETURN(Spec to, from.Altered(alteration));
      changed |= !Differences(from.definition, to.definition).empty() ||
                 (alteration.has_optimizer() && entry.has_lr());
      if (alteration.has_optimizer()) entry.clear_lr();
      *entry.mutable_definition() = to.definition;
      if (!ConcernsClients(from, to)) continue;
      renewed.try_emplace(entry.generation(), std::move(from), std::move(to));
      entry.set_generation(coordinator_.NewGeneration());
    }
    if (!changed) {
      // The call is remembered all the same, because a late copy of it might change something.
      v1::Ledger same = coordinator_.ledger();
      MarkDone(request.id(), same);
      return coordinator_.Commit(std::move(same), /*addition=*/false, /*sweep=*/false);
    }
    // A shard that gains slots replays steps, and would not know which came before the change.
    if (coordinator_.move() != 0) return absl::UnavailableError("the cluster is being resized");
    if (next.ByteSizeLong() > std::max<size_t>(kMaxCatalogBytes, coordinator_.ledger_bytes()))
      return absl::ResourceExhaustedError(
          absl::StrCat("the catalog would pass ", HumanBytes(kMaxCatalogBytes)));
    const auto decide = [&](const Drained& drained) -> absl::StatusOr<v1::PeerRequest::Act> {
      RETURN_IF_ERROR(CheckNoOpenRound(renewed, *shard_.job(job)));
      if (!renewed.empty()) RETURN_IF_ERROR(CheckNoOpenPush(drained, *shard_.job(job)));
      for (const v1::DrainReply& shard : drained) RETURN_IF_ERROR(CheckRoom(renewed, shard));
      return std::move(act);
    };
    return coordinator_.Cut(job, decide).status();
  });
}

}  // namespace paramd
