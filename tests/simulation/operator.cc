#include "tests/simulation/operator.h"

#include "spdlog/spdlog.h"

namespace paramd::sim {
namespace {

std::string NameOf(int snapshot) { return absl::StrCat("s", snapshot); }

}  // namespace

Operator::Operator(Cluster& cluster, Workload& workload, std::deque<Trainer>& trainers)
    : cluster_(cluster),
      scheduler_(cluster.scheduler()),
      workload_(workload),
      trainers_(trainers),
      process_(scheduler_.AddProcess("operator", "operator")) {
  scheduler_.Spawn(process_, [this] {
    Run();
    scheduler_.Kill(process_);
  });
}

void Operator::Finish() {
  finishing_ = true;
  wakeup_.Wake();
}

std::vector<std::string> Operator::snapshots() const {
  std::vector<std::string> names(saved_.size());
  std::ranges::transform(saved_, names.begin(), NameOf);
  return names;
}

void Operator::Run() {
  Client client = Require(scheduler_, "connecting", cluster_.Connect());
  Admin admin(client);
  for (wakeup_.WaitFor(absl::InfiniteDuration()); !finishing_;
       wakeup_.WaitFor(absl::InfiniteDuration())) {
    const size_t choice = scheduler_.Below(100);
    if (choice < 35 && cluster_.plan().pool > 1) {
      Resize(admin);
    } else if (choice < 55 && !saved_.empty()) {
      Restore(admin);
    } else if (choice < 80) {
      Save(admin);
    } else if (choice < 85 && !saved_.empty()) {
      Remove(admin);
    } else if (choice < 92) {
      Succeeded("a digest", admin.Digest().status());
    } else {
      RunSideJob();
    }
  }
}

bool Operator::Succeeded(std::string_view what, const absl::Status& status) {
  spdlog::info("{}: {}", what, status.ToString());
  // A disk is full or broken, or the pool is short of processes.
  const bool explained =
      absl::IsResourceExhausted(status) || absl::IsFailedPrecondition(status) ||
      (cluster_.may_have_lost() && (absl::IsDataLoss(status) || absl::IsNotFound(status)));
  if (!explained) Require(scheduler_, what, status);
  return status.ok();
}

void Operator::Save(Admin& admin) {
  const int snapshot = ++count_;
  spdlog::info("saving {}", NameOf(snapshot));
  for (Trainer& trainer : trainers_) trainer.BeginSave(snapshot);
  const absl::StatusOr<v1::Manifest> saved = admin.SaveSnapshot(NameOf(snapshot));
  for (Trainer& trainer : trainers_) trainer.EndSave(saved.ok() ? &*saved : nullptr);
  if (Succeeded("the save", saved.status())) saved_.push_back(snapshot);
}

void Operator::Restore(Admin& admin) {
  const int snapshot = scheduler_.Pick(saved_);
  spdlog::info("restoring {}", NameOf(snapshot));
  workload_.restores.push_back({snapshot});
  const absl::Status status = admin.Restore(NameOf(snapshot));
  // After a takeover, the only process that has a part may be down. The end of the run checks that
  // the snapshot is whole again.
  const bool out_of_reach = absl::IsDataLoss(status) && cluster_.map().promotions() > 0;
  workload_.restores.back().succeeded = !out_of_reach && Succeeded("the restore", status);
}

void Operator::Remove(Admin& admin) {
  std::swap(scheduler_.Pick(saved_), saved_.back());
  const std::string name = NameOf(saved_.back());
  saved_.pop_back();
  Succeeded("removing " + name, admin.RemoveSnapshot(name));
}

void Operator::Resize(Admin& admin) {
  const uint32_t shards = 1 + scheduler_.Below(std::min(cluster_.plan().pool - 1, 4U));
  spdlog::info("resizing to {}", shards);
  if (Succeeded("the resize", admin.Resize(shards)) &&
      cluster_.map().placement().shards() != shards)
    scheduler_.Fail("a resize was acknowledged, and the map does not have it");
}

void Operator::RunSideJob() {
  // The names come up again, so a job is also made anew after it has been freed.
  Client client = Require(scheduler_, "connecting",
                          cluster_.Connect({.job = absl::StrCat("side", ++count_ % 2)}));
  const Tensors tensors({{absl::StrCat("table", count_), true, 6}});
  const Cells gradient = {1, 2, 3, 4, 5, 6};
  if (Succeeded("creating a job", tensors.Create(client))) {
    const absl::StatusOr<Cells> weights =
        tensors.Read(client, {tensors.ArgumentOf(0, gradient).input()});
    if (Succeeded("pushing to it", weights.status()) && *weights != Cells{-1, -2, -3, -4, -5, -6})
      scheduler_.Fail("a push to a new job has another result");
  }
  Succeeded("removing it", tensors.Remove(client));
}

}  // namespace paramd::sim
