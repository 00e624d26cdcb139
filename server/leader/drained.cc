#include "server/leader/drained.h"

#include <set>

namespace paramd {
namespace {

// The trainers whose latest push is whole, or is not, on some shard.
TrainerIds WhosePushIs(bool whole, const Drained& drained) {
  TrainerIds found;
  for (const v1::DrainReply& answer : drained) {
    for (const v1::JobState& job : answer.jobs()) {
      for (const v1::TrainerProgress& trainer : job.trainers()) {
        // A shard that has crashed passes over a push, whatever became of it.
        if (whole && trainer.missed()) continue;
        if (whole == (trainer.whole() >= trainer.begun())) found.insert(trainer.trainer());
      }
    }
  }
  return found;
}

}  // namespace

v1::PeerRequest::Drain PushesToCatchUp(absl::Span<const v1::HoldReply> held, uint32_t shard) {
  using Key = std::pair<std::string_view, uint64_t>;
  std::map<Key, const v1::TrainerProgress*> furthest;
  for (const v1::HoldReply& answer : held) {
    for (const v1::JobState& job : answer.jobs()) {
      for (const v1::TrainerProgress& trainer : job.trainers()) {
        const v1::TrainerProgress*& best = furthest[{job.job(), trainer.trainer()}];
        if (best == nullptr || std::pair(trainer.begun(), trainer.has_push()) >
                                   std::pair(best->begun(), best->has_push())) {
          best = &trainer;
        }
      }
    }
  }
  for (const v1::JobState& job : held[shard].jobs()) {
    for (const v1::TrainerProgress& trainer : job.trainers()) {
      const auto best = furthest.find({job.job(), trainer.trainer()});
      if (best != furthest.end() && best->second->begun() == trainer.begun()) furthest.erase(best);
    }
  }
  v1::PeerRequest::Drain drain;
  for (const auto& [key, trainer] : furthest) {
    if (drain.jobs().empty() || drain.jobs().rbegin()->job() != key.first)
      drain.add_jobs()->set_job(key.first);
    *drain.mutable_jobs()->rbegin()->add_trainers() = *trainer;
  }
  return drain;
}

TrainerIds Unfinished(const Drained& drained) { return WhosePushIs(/*whole=*/false, drained); }

TrainerIds Abandoned(const Drained& drained) {
  TrainerIds abandoned = Unfinished(drained);
  for (const uint64_t trainer : WhosePushIs(/*whole=*/true, drained)) abandoned.erase(trainer);
  return abandoned;
}

void EvenCounts(const Drained& drained, v1::PeerRequest::Act& act) {
  std::set<std::string_view> jobs;
  for (const v1::DrainReply& answer : drained)
    jobs.insert(answer.recounted().begin(), answer.recounted().end());
  if (jobs.empty()) return;
  std::map<std::pair<std::string_view, std::string_view>, uint64_t> origins;
  for (const v1::CatalogEntry& entry : act.adopt().ledger().tensors())
    origins[{entry.job(), entry.definition().name()}] = entry.origin();
  for (v1::TensorState& counts : MergeTensors(drained)) {
    // A tensor that this very cut restores takes the counts of its snapshot.
    const auto origin = origins.find({counts.job(), counts.info().definition().name()});
    const bool restored = origin != origins.end() && origin->second > counts.info().generation();
    if (jobs.contains(counts.job()) && !restored) *act.add_counts() = std::move(counts);
  }
}

}  // namespace paramd
