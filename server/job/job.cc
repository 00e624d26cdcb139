#include "server/job/job.h"

namespace paramd {

std::vector<Entry> Job::Entries() {
  const MutexLock lock(core_.mu);
  std::vector<Entry> entries;
  for (const Entry* entry : core_.state.catalog().Sorted()) entries.push_back(*entry);
  return entries;
}

v1::JobState Job::Export() {
  v1::JobState state = Inspect(&JobState::Export);
  state.set_job(name());
  return state;
}

void Job::EditCatalog(absl::FunctionRef<bool(Catalog&)> edit) {
  const MutexLock lock(core_.mu);
  if (edit(core_.state.catalog())) core_.state.CountChange();
}

void Job::SetLoss(const v1::Loss& loss) {
  const MutexLock lock(core_.mu);
  core_.loss = loss;
}

void Job::Resume(const v1::JobState& state, bool exact) {
  const MutexLock lock(core_.mu);
  if (exact) return core_.state.Import(state);
  for (const v1::TrainerProgress& progress : state.trainers())
    core_.state.Skip(progress, /*missed=*/progress.whole() < progress.begun());
}

void Job::KeepOwnedSlots() {
  const ChangeLog::Transaction transaction(core_.log, /*alone=*/true);
  const SlotSet served = core_.settings.owned_slots->served();
  EditCatalog([&](Catalog& catalog) {
    for (const Entry* entry : catalog.Sorted()) {
      entry->tensor->Recount();
      if (entry->team != nullptr) entry->team->KeepOnly(*entry->tensor, served);
    }
    return true;
  });
}

void Job::BlurVersions() {
  EditCatalog([](Catalog& catalog) {
    for (const Entry* entry : catalog.Sorted())
      catalog.Find(entry->generation)->blurred = entry->version;
    return false;
  });
}

void Job::Retire() {
  cuts_.Stop();
  core_.memory.ReleaseIf([](uint64_t /*trainer*/, absl::Time /*asked*/) { return true; });
}

}  // namespace paramd
