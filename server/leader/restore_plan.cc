#include "server/leader/restore_plan.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "optimizer/spec.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/checkpoint/archive.h"
#include "server/checkpoint/retention.h"
#include "server/leader/done_calls.h"

namespace paramd {
namespace {

using Saved = std::map<std::string_view, const v1::TensorInfo*>;

absl::Status ReplaceAll(const RestorePlan& plan, const Saved& saved,
                        const v1::CatalogEntry::Source& source,
                        absl::FunctionRef<uint64_t()> new_generation, v1::Ledger& ledger) {
  const std::string& job = plan.manifest.job();
  auto& entries = *ledger.mutable_tensors();
  entries.erase(std::remove_if(entries.begin(), entries.end(),
                               [&](const v1::CatalogEntry& entry) {
                                 return entry.job() == job &&
                                        entry.definition().name().starts_with(plan.prefix);
                               }),
                entries.end());
  for (const auto& [name, info] : saved) {
    RETURN_IF_ERROR(Spec::Create(info->definition()).status());
    RETURN_IF_ERROR(CheckRate(info->lr()));
    v1::CatalogEntry& entry = *entries.Add();
    entry.set_job(job);
    *entry.mutable_definition() = info->definition();
    entry.set_generation(new_generation());
    entry.set_origin(entry.generation());
    if (info->has_lr()) entry.set_lr(info->lr());
    AddSource(source, entry);
  }
  if (entries.size() > kMaxTensors) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a cluster holds ", kMaxTensors, " tensors at most"));
  }
  if (plan.prefix.empty() && ledger.losses().contains(job))
    (*ledger.mutable_losses())[job].clear_description();
  return absl::OkStatus();
}

absl::Status ReplaceShard(const RestorePlan& plan, const Saved& saved,
                          const v1::CatalogEntry::Source& source,
                          absl::FunctionRef<uint64_t()> new_generation, v1::Ledger& ledger) {
  bool any = false;
  for (v1::CatalogEntry& entry : *ledger.mutable_tensors()) {
    const auto found = saved.find(entry.definition().name());
    if (entry.job() != plan.manifest.job() || found == saved.end()) continue;
    if (const std::string differences =
            Differences(entry.definition(), found->second->definition());
        !IsAlterable(found->second->definition(), entry.definition())) {
      return absl::FailedPreconditionError(
          absl::StrCat("one shard cannot go back to another definition of ", Quoted(found->first),
                       ": ", differences));
    }
    entry.set_generation(new_generation());
    (*entry.mutable_shard_origins())[source.shard()] = entry.generation();
    AddSource(source, entry);
    any = true;
  }
  return any ? absl::OkStatus() : absl::NotFoundError("the job has none of the snapshot's tensors");
}

}  // namespace

absl::StatusOr<v1::Ledger> RestorePlan::Apply(v1::Ledger ledger,
                                              absl::FunctionRef<uint64_t()> new_generation) const {
  Saved chosen;
  for (const v1::TensorState& state : saved) {
    const std::string& name = state.info().definition().name();
    if (name.starts_with(prefix)) chosen[name] = &state.info();
  }
  if (chosen.empty()) {
    return absl::NotFoundError(
        absl::StrCat("the snapshot has no tensor whose name starts with ", Quoted(prefix)));
  }
  v1::CatalogEntry::Source source;
  source.set_snapshot(manifest.id());
  source.set_version(ledger.version() + 1);
  if (shard) source.set_shard(*shard);
  RETURN_IF_ERROR(
      (shard ? ReplaceShard : ReplaceAll)(*this, chosen, source, new_generation, ledger));
  if (FindSnapshot(ledger, manifest.id()) == nullptr) *ledger.add_unlisted() = manifest;
  ledger.set_restore(id);
  MarkDone(id, ledger);
  DropSnapshots({}, ledger);
  return ledger;
}

}  // namespace paramd
