#include "server/shard/catalog_reconciler.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/numeric/int128.h"
#include "proto/base/messages.h"
#include "server/job/importer.h"

namespace paramd {
namespace {

// How many of a stream's rows of a table are to be expected in `slots`.
uint64_t RowsIn(const SlotSet& slots, const v1::StreamHeader& header, const v1::TensorInfo& table) {
  const SlotSet saved = SlotsOf(header);
  if (saved.none()) return 0;
  return static_cast<uint64_t>(absl::uint128(table.rows()) * (saved & slots).count() /
                               saved.count());
}

// A round holds a gradient from each trainer.
absl::Status CheckRoomForRounds(const Tensor& tensor) {
  const Spec& spec = tensor.spec();
  const MemoryBudget& budget = tensor.budget();
  const uint64_t bytes =
      tensor.bytes() / (1 + spec.optimizer.states().size()) * spec.mode().trainers();
  if (spec.mode().kind() != v1::Mode::SYNC || budget.HasRoomFor(bytes)) return absl::OkStatus();
  return budget.Refusal("a round of " + Quoted(spec.name()), bytes);
}

Entry Stamped(const v1::CatalogEntry& wanted, uint32_t shard, Entry entry) {
  entry.generation = wanted.generation();
  entry.origin = OriginOn(wanted, shard);
  entry.draft = wanted.draft();
  entry.lr = wanted.has_lr() ? std::optional(wanted.lr()) : std::nullopt;
  return entry;
}

}  // namespace

absl::StatusOr<bool> CatalogReconciler::Update(const v1::CatalogEntry& wanted) {
  absl::StatusOr<bool> found;
  jobs_.FindOrAdd(wanted.job())->EditCatalog([&](Catalog& catalog) {
    bool changed = false;
    found = catalog.Update(wanted.definition(), Stamped(wanted, options_.shard, {}), changed);
    return changed;
  });
  if (!wanted.draft()) drafts_.erase({wanted.job(), wanted.generation()});
  return found;
}

void CatalogReconciler::Install(const v1::CatalogEntry& wanted, Entry entry) {
  jobs_.FindOrAdd(wanted.job())->EditCatalog([&](Catalog& catalog) {
    catalog.Add(Stamped(wanted, options_.shard, std::move(entry)));
    return true;
  });
  if (wanted.draft()) drafts_.emplace(wanted.job(), wanted.generation());
}

void CatalogReconciler::Drop(const std::string& job, absl::FunctionRef<bool(const Entry&)> drop) {
  std::vector<Entry> dropped;  // Freed outside the job's lock.
  jobs_.Find(job)->EditCatalog([&](Catalog& catalog) {
    dropped = catalog.RemoveIf(drop);
    return !dropped.empty();
  });
  for (const Entry& entry : dropped) drafts_.erase({job, entry.generation});
}

absl::Status CatalogReconciler::Recover(const v1::Ledger& ledger,
                                        const std::vector<const v1::CatalogEntry*>& missing,
                                        bool starting) {
  if (missing.empty() && !starting) return absl::OkStatus();
  ASSIGN_OR_RETURN(Recovered recovered, recovery_.Run(ledger, missing, starting));
  for (size_t i = 0; i < missing.size(); ++i) {
    if (recovered.entries[i].tensor != nullptr)
      Install(*missing[i], std::move(recovered.entries[i]));
  }
  if (recovered.fell_back || (starting && !recovered.resumed)) crashed_.merge(recovered.accounts);
  if (starting) {
    for (const v1::JobState& job : recovered.jobs)
      jobs_.FindOrAdd(job.job())->Resume(job, recovered.resumed);
  }
  return absl::OkStatus();
}

absl::Status CatalogReconciler::Match(const v1::Ledger& ledger, const Entries& drafts,
                                      bool starting) {
  absl::flat_hash_set<uint64_t> origins;
  for (const v1::CatalogEntry& entry : ledger.tensors())
    origins.insert(OriginOn(entry, options_.shard));
  for (const v1::CatalogEntry& draft : drafts) origins.insert(draft.origin());
  const MemoryBudget::Recycling recycling(budget_);
  // The old state goes before the new one comes, so a restore needs no memory for both.
  for (const JobPtr& job : jobs_.All()) {
    Drop(job->name(), [&](const Entry& entry) { return !origins.contains(entry.origin); });
  }
  std::vector<const v1::CatalogEntry*> missing;
  for (const v1::CatalogEntry& entry : ledger.tensors()) {
    ASSIGN_OR_RETURN(const bool held, Update(entry));
    if (!held) missing.push_back(&entry);
  }
  for (const v1::CatalogEntry& draft : drafts) {
    if (starting) missing.push_back(&draft);
  }
  jobs_.SetLosses(ledger.losses());
  return Recover(ledger, missing, starting);
}

std::vector<v1::Manifest> CatalogReconciler::SourcesNeeded(const v1::Ledger& ledger) const {
  absl::flat_hash_set<uint64_t> held;
  for (const JobPtr& job : jobs_.All()) {
    for (const Entry& entry : job->Entries()) held.insert(entry.origin);
  }
  std::set<uint64_t> ids;
  for (const v1::CatalogEntry& entry : ledger.tensors()) {
    if (!held.contains(OriginOn(entry, options_.shard)) && !entry.sources().empty())
      ids.insert(entry.sources(0).snapshot());
  }
  std::vector<v1::Manifest> manifests;
  for (const uint64_t id : ids) {
    if (const v1::Manifest* manifest = FindSnapshot(ledger, id)) manifests.push_back(*manifest);
  }
  return manifests;
}

absl::Status CatalogReconciler::Add(const Entries& added) {
  std::vector<const v1::CatalogEntry*> missing;
  for (const v1::CatalogEntry& entry : added) {
    ASSIGN_OR_RETURN(const bool held, Update(entry));
    if (!held) missing.push_back(&entry);
  }
  return Recover({}, missing, /*starting=*/false);
}

absl::Status CatalogReconciler::MatchDrafts(const Entries& drafts, v1::AdoptReply& response) {
  absl::flat_hash_set<uint64_t> wanted;
  for (const v1::CatalogEntry& draft : drafts) wanted.insert(draft.generation());
  std::set<std::string> jobs_with_lapsed;
  for (const auto& [job, generation] : drafts_) {
    if (!wanted.contains(generation)) jobs_with_lapsed.insert(job);
  }
  for (const std::string& job : jobs_with_lapsed) {
    Drop(job,
         [&](const Entry& entry) { return entry.draft && !wanted.contains(entry.generation); });
  }
  for (const v1::CatalogEntry& draft : drafts) {
    ASSIGN_OR_RETURN(const bool held, Update(draft));
    if (!held) {
      ASSIGN_OR_RETURN(Spec spec, Spec::Create(draft.definition()));
      ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                       Tensor::Create(std::move(spec), owned_slots_, budget_.Of(draft.job()),
                                      Tensor::Start::kFresh));
      RETURN_IF_ERROR(CheckRoomForRounds(*tensor));
      Install(draft, Entry(std::move(tensor)));
    }
    jobs_.Find(draft.job())->EditCatalog([&](Catalog& catalog) {
      if (catalog.Find(draft.generation())->tensor->lost())
        response.add_incomplete(draft.generation());
      return false;
    });
  }
  return absl::OkStatus();
}

absl::Status CatalogReconciler::AddEmpty(const std::string& job, const v1::StreamHeader& state,
                                         const v1::Ledger& ledger) {
  jobs_.FindOrAdd(job);
  absl::flat_hash_map<uint64_t, const v1::CatalogEntry*> published;
  for (const v1::CatalogEntry& entry : ledger.tensors()) published[entry.generation()] = &entry;
  for (const v1::TensorState& saved : state.tensors()) {
    v1::CatalogEntry wanted;
    wanted.set_job(job);
    *wanted.mutable_definition() = saved.info().definition();
    wanted.set_generation(saved.info().generation());
    wanted.set_origin(saved.origin());
    wanted.set_draft(saved.draft());
    if (published.contains(wanted.generation())) wanted = *published[wanted.generation()];
    ASSIGN_OR_RETURN(const bool held, Update(wanted));
    if (held) continue;
    ASSIGN_OR_RETURN(Entry entry,
                     MakeEmptyEntry(wanted.definition(), owned_slots_, budget_.Of(job)));
    RETURN_IF_ERROR(entry.tensor->FinishLoad(1));
    Install(wanted, std::move(entry));
  }
  return absl::OkStatus();
}

absl::Status CatalogReconciler::CheckRoom(const SlotSet& slots) const {
  uint64_t total = 0;
  for (const JobPtr& job : slots.any() ? jobs_.All() : std::vector<JobPtr>()) {
    uint64_t bytes = 0;
    for (const Entry& entry : job->Entries())
      bytes += Tensor::BytesNeeded(entry.tensor->spec(), slots, /*rows=*/0);
    total += bytes;
    const MemoryBudget& budget = budget_.Of(job->name());
    if (!budget.HasRoomFor(bytes) || !budget_.HasRoomFor(total))
      return (budget_.HasRoomFor(total) ? budget : budget_).Refusal("its new share", total);
  }
  return absl::OkStatus();
}

absl::Status CatalogReconciler::Widen() {
  for (const JobPtr& job : jobs_.All()) {
    for (const Entry& entry : job->Entries()) RETURN_IF_ERROR(entry.tensor->Widen());
  }
  return absl::OkStatus();
}

absl::Status CatalogReconciler::CheckRoom(const v1::PeerRequest::Verify& restore,
                                          absl::Span<const v1::StreamHeader> parts) const {
  const SlotSet served = owned_slots_.served();
  const std::string& prefix = restore.restore_prefix();
  std::map<std::string_view, std::pair<const v1::TensorInfo*, uint64_t>> tensors;
  for (const v1::StreamHeader& part : parts) {
    for (const v1::TensorState& state : part.tensors()) {
      const std::string& name = state.info().definition().name();
      if (!name.starts_with(prefix)) continue;
      auto& [info, rows] = tensors[name];
      info = &state.info();
      rows += RowsIn(served, part, state.info());
    }
  }
  // On as many shards as it was saved from, a tensor takes what it took then.
  const bool as_saved = parts.size() == 1 && SlotsOf(parts[0]) == served;
  absl::uint128 needed = 0;
  for (const auto& [name, tensor] : tensors) {
    ASSIGN_OR_RETURN(const Spec spec, Spec::Create(tensor.first->definition()));
    needed += as_saved ? tensor.first->bytes() : Tensor::BytesNeeded(spec, served, tensor.second);
    needed += Tensor::BookkeepingBytes(spec);
  }
  uint64_t freed = 0;
  for (const Entry& entry : jobs_.Find(restore.manifest().job())->Entries()) {
    const bool dropped =
        restore.keeps_others() ? tensors.contains(entry.name()) : entry.name().starts_with(prefix);
    if (dropped) freed += entry.tensor->bytes() + Tensor::BookkeepingBytes(entry.tensor->spec());
  }
  const MemoryBudget& budget = budget_.Of(restore.manifest().job());
  if (needed <= freed || budget.HasRoomFor(needed - freed)) return absl::OkStatus();
  return budget.Refusal("the snapshot",
                        static_cast<uint64_t>(std::min<absl::uint128>(needed, UINT64_MAX)));
}

}  // namespace paramd
