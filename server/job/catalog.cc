#include "server/job/catalog.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/store/conversion.h"

namespace paramd {

Entry::Entry(std::shared_ptr<Tensor> held) : tensor(std::move(held)) {
  if (tensor->spec().has_team()) team = std::make_shared<Team>(tensor->spec().mode());
}

bool Entry::Begin(PushId id, const OpenPush& push, const TensorStep& tensor_step) {
  const StepParams& params = tensor_step.params;
  const bool records_here = push.record_holder == generation;
  if (team != nullptr && push.kind == v1::PushRequest::GRADIENT) {
    v1::TeamState::Contribution terms;
    terms.set_trainer(id.trainer);
    terms.set_sequence(id.sequence);
    if (push.rank) terms.set_rank(*push.rank);
    terms.set_samples(push.samples);
    if (params.lr) terms.set_lr(*params.lr);
    terms.set_scale(tensor->spec().optimizer.ClipScale(params.norms));
    terms.set_absent(tensor_step.skipped);
    if (params.momentum) terms.set_momentum(*params.momentum);
    terms.set_probe(push.probe);
    terms.set_veto(push.veto);
    if (records_here) terms.set_record(push.record);
    const bool taken = team->Begin(terms, push.trainers, *this);
    if (team->is_sync()) return taken;
  }
  if (records_here) records[push.rank.value_or(0)] = push.record;
  if (tensor_step.skipped || push.kind == v1::PushRequest::INITIAL) return true;
  BeginVersion();
  if (push.kind == v1::PushRequest::GRADIENT) {
    CountStep(params.samples);
  } else if (push.kind == v1::PushRequest::LOAD && tensor->spec().layout.is_table()) {
    tensor->SetLost(false);
  } else if (Change{.kind = push.kind}.loads()) {
    if (params.step < step) tensor->Rewind(step, params.step);
    step = samples = params.step;
  }
  return true;
}

absl::Status Entry::Alter(const v1::Definition& definition) {
  ASSIGN_OR_RETURN(Spec spec, Spec::Create(definition));
  const bool same_mode = Differences(spec.mode(), tensor->spec().mode()).empty();
  ASSIGN_OR_RETURN(tensor, Convert(tensor, std::move(spec), step));
  if (same_mode) return absl::OkStatus();
  team = Entry(tensor).team;
  unsettled = 0;
  return absl::OkStatus();
}

void Entry::Settle(const OpenPush& push, const TensorStep& tensor_step) {
  if (!tensor_step.skipped && !Buffers(push.kind)) SettleVersion();
}

void Entry::ClearCounters() {
  static_cast<StepCounters&>(*this) = {.lr = lr};
  team = Entry(tensor).team;
  tensor->SetLost(false);
}

void Entry::Orphan(bool keeps_contributions) {
  unsettled = 0;
  if (team != nullptr) team->Orphan(keeps_contributions, *this);
}

void Entry::Summarize(v1::TensorInfo& info) const {
  info.mutable_definition()->set_name(name());
  info.set_generation(generation);
  info.set_origin(origin);
  info.set_block_elements(tensor->spec().layout.block_elements);
  if (lr) info.set_lr(*lr);
  info.set_step(step);
  info.set_samples(samples);
  info.set_version(version);
  info.set_rows(tensor->rows());
  info.set_bytes(tensor->bytes());
  info.set_lost(tensor->lost());
}

void Entry::Describe(v1::TensorInfo& info) const {
  Summarize(info);
  *info.mutable_definition() = tensor->spec().definition;
}

void Entry::Save(const std::string& job, v1::TensorState& state,
                 std::vector<BufferedGradient::Ptr>& gradients) const {
  state.set_job(job);
  state.set_origin(origin);
  state.set_draft(draft);
  Describe(*state.mutable_info());
  state.set_unsettled(unsettled);
  state.set_blurred(blurred == version);
  state.mutable_records()->insert(records.begin(), records.end());
  if (team != nullptr) team->Save(*state.mutable_team(), &gradients);
}

absl::StatusOr<Entry*> Catalog::Find(std::string_view name, uint64_t generation) {
  if (generation != 0) {
    if (Entry* entry = Find(generation)) return entry;
    return absl::AbortedError(absl::StrCat(name.empty() ? "a tensor" : Quoted(name),
                                           " has been restored or removed since it was last read"));
  }
  if (const auto found = by_name_.find(name); found != by_name_.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no parameter or table ", Quoted(name)));
}

Entry* Catalog::Find(uint64_t generation) {
  const auto found = by_generation_.find(generation);
  return found == by_generation_.end() ? nullptr : &found->second;
}

Entry* Catalog::FindByOrigin(std::string_view name, uint64_t origin) {
  // A draft cannot be found by its name, and its generation is still its origin.
  if (Entry* unaltered = Find(origin)) return unaltered;
  const auto found = by_name_.find(name);
  return found != by_name_.end() && found->second->origin == origin ? found->second : nullptr;
}

void Catalog::Add(Entry entry) {
  Entry& added = by_generation_[entry.generation] = std::move(entry);
  if (!added.draft) by_name_[added.name()] = &added;
  if (added.team != nullptr) with_teams_[added.generation] = &added;
}

Entry Catalog::Remove(const Entry& entry) {
  if (!entry.draft) by_name_.erase(entry.name());
  with_teams_.erase(entry.generation);
  return std::move(by_generation_.extract(entry.generation).mapped());
}

absl::StatusOr<bool> Catalog::Update(const v1::Definition& definition, const Entry& values,
                                     bool& changed) {
  const auto by_generation = by_generation_.find(values.generation);
  const auto by_name = by_name_.find(definition.name());
  const Entry* found = by_name == by_name_.end() ? nullptr : by_name->second;
  if (by_generation != by_generation_.end()) found = &by_generation->second;
  if (found == nullptr || found->origin != values.origin) return false;
  const bool altered =
      found->tensor->spec().definition.SerializeAsString() != definition.SerializeAsString();
  if (found->generation == values.generation && found->draft == values.draft &&
      found->lr == values.lr && !altered) {
    return true;
  }
  Entry entry = *found;
  if (altered) RETURN_IF_ERROR(entry.Alter(definition));
  Remove(*found);
  if (std::exchange(entry.generation, values.generation) != values.generation) {
    // Another shard's share has been restored, or the tensor has been altered.
    entry.version = entry.generation;
    entry.Orphan(/*keeps_contributions=*/false);
  }
  entry.draft = values.draft;
  entry.lr = values.lr;
  Add(std::move(entry));
  changed = true;
  return true;
}

std::vector<Entry> Catalog::RemoveIf(absl::FunctionRef<bool(const Entry&)> drop) {
  std::vector<Entry> removed;
  for (auto next = by_generation_.begin(); next != by_generation_.end();) {
    const Entry& entry = (next++)->second;
    if (drop(entry)) removed.push_back(Remove(entry));
  }
  return removed;
}

std::vector<const Entry*> Catalog::Sorted() const {
  std::vector<const Entry*> entries;
  entries.reserve(by_generation_.size());
  for (const auto& [generation, entry] : by_generation_) entries.push_back(&entry);
  std::ranges::sort(entries, {}, [](const Entry* e) { return std::tie(e->name(), e->generation); });
  return entries;
}

}  // namespace paramd
