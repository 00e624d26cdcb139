#include "tests/simulation/run.h"

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "client/modes.h"
#include "spdlog/spdlog.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/faults.h"
#include "tests/simulation/log.h"
#include "tests/simulation/operator.h"

namespace paramd::sim {
namespace {

constexpr uint64_t kFaults = 22;
// Once the faults have ended, everything is to work again within this time. A spare that has
// failed as a standby is passed over for up to a minute.
constexpr absl::Duration kRecovery = absl::Seconds(120);

ClusterPlan PlanCluster(Scheduler& scheduler) {
  ClusterPlan plan{.shards = scheduler.OneOf({1U, 1U, 2U, 2U, 3U})};
  if (scheduler.Chance(0.8))
    plan.pool = std::max<uint32_t>((2 * plan.shards) - 1 + scheduler.Below(3), 2);
  plan.hosts = scheduler.OneOf({0, 0, 2});
  plan.options.disk_timeout = absl::Seconds(2);
  plan.options.snapshot_interval = absl::Seconds(scheduler.OneOf({0, 0, 3, 15}));
  if (scheduler.Chance(0.2)) plan.options.backup_dir = "/backup";
  return plan;
}

Workload PlanWorkload(Scheduler& scheduler) {
  Workload workload{
      .mode = scheduler.OneOf({v1::Mode(), Async(1), Bounded(1), Sync({.reduction = v1::Mode::SUM}),
                               Sync({.reduction = v1::Mode::SUM}),
                               Sync({.reduction = v1::Mode::SUM, .quorum = 2})}),
      .timeout = absl::Seconds(scheduler.OneOf({3, 600, 600})),
      .think_time = absl::Milliseconds(scheduler.OneOf({200, 600, 1500})),
      .large = scheduler.Chance(0.01)};
  if (workload.large) workload.think_time = absl::Seconds(3);
  if (workload.mode.kind() != v1::Mode::ASYNC) {
    workload.mode.set_dead_seconds(scheduler.OneOf({2, 5}));
    workload.mode.set_idle_seconds(scheduler.OneOf({4, 20}));
    workload.mode.set_gather_seconds(2);
  }
  return workload;
}

class Run {
 public:
  explicit Run(Scheduler& scheduler)
      : scheduler_(scheduler),
        cluster_(scheduler, PlanCluster(scheduler)),
        workload_(PlanWorkload(scheduler)) {}

  void Go(Totals& totals) {
    const ClusterPlan& plan = cluster_.plan();
    const v1::Mode& mode = workload_.mode;
    spdlog::warn("{} shards, a pool of {}, timeout {}, mode {}", plan.shards, plan.pool,
                 absl::FormatDuration(workload_.timeout),
                 absl::StrCat(v1::Mode::Kind_Name(mode.kind()), ", staleness ", mode.staleness(),
                              ", quorum ", mode.quorum()));
    Prepare();
    for (uint32_t rank = scheduler_.OneOf({1, 2, 2, 3}); rank-- > 0;) AddTrainer(rank);
    operator_.emplace(cluster_, workload_, trainers_);
    faults_.emplace(cluster_, trainers_, /*may_lose=*/scheduler_.Chance(0.2),
                    [this](uint32_t rank) { AddTrainer(rank); });
    InjectFaults();
    if (AwaitRecovery()) CheckSnapshots();

    totals.faults = faults_->count();
    totals.checks = workload_.calls;
    totals.takeovers = cluster_.map().promotions();
    totals.resizes = std::max<uint64_t>(cluster_.map().placement().epoch(), 1) - 1;
    totals.restores = workload_.restores.size();
    totals.messages = cluster_.wires().messages();
    totals.bytes = cluster_.wires().bytes();
  }

 private:
  Client Connect() { return Require(scheduler_, "connecting", cluster_.Connect()); }

  void AddTrainer(uint32_t rank) {
    trainers_.emplace_back(cluster_, workload_, trainers_.size(), rank);
  }

  void Await(std::string_view what, absl::FunctionRef<bool()> holds) {
    for (const absl::Time limit = Now() + kRecovery; !holds(); Sleep(absl::Milliseconds(200))) {
      if (Now() > limit)
        scheduler_.Fail(absl::StrCat("nothing is broken, but it has waited in vain for ", what));
    }
  }

  void Prepare() {
    Client client = Connect();
    for (const Tensors& shared : {Tensors::SharedTable(0), Tensors::SharedDense(0)})
      Require(scheduler_, "creating the shared tensors", shared.Create(client, workload_.mode));
    // With this, a shard that crashes can come back with the shared tensors.
    Require(scheduler_, "the first save", Admin(client).SaveSnapshot("first"));
  }

  // Faults come in bursts, each mostly during some work of the operator's. The gaps within a burst
  // are of any scale, so that a fault hits another's recovery at any of its steps.
  void InjectFaults() {
    while (faults_->count() < kFaults) {
      Sleep(scheduler_.Between(absl::Milliseconds(200), absl::Seconds(4)));
      for (size_t burst = 1 + scheduler_.Below(4); burst > 0; --burst) {
        if (scheduler_.Chance(0.5)) operator_->Prompt();
        Sleep(scheduler_.OfAnyScale(absl::Microseconds(500), absl::Seconds(2)));
        faults_->Inject();
      }
    }
    faults_->AwaitEnd();
    spdlog::warn("the faults are over");
  }

  // False if a shard has lost a shared tensor with all its snapshots, which ends the run.
  bool AwaitRecovery() {
    operator_->Finish();
    Await("the operator", [&] { return !operator_->process().alive(); });
    Await("every daemon and standby", [&] { return cluster_.IsWhole(); });
    Client reader = Connect();
    for (const v1::TensorInfo& info : Require(scheduler_, "listing", reader.List())) {
      if (info.lost() && !cluster_.may_have_lost())
        scheduler_.Fail(info.definition().name() + " is lost");
      if (info.lost() && info.definition().name().starts_with("shared")) return false;
    }
    for (const Trainer& trainer : trainers_) {
      const uint64_t before = trainer.calls();
      Await(trainer.process().name + " to go on",
            [&] { return !trainer.process().alive() || trainer.calls() > before; });
    }
    for (Trainer& trainer : trainers_) trainer.Finish();
    for (Trainer& trainer : trainers_)
      Await(trainer.process().name + " to finish", [&] { return !trainer.process().alive(); });
    for (Trainer& trainer : trainers_) trainer.CheckRemains(reader);
    Await("a status without problems", [&] {
      const std::vector<v1::ShardStatus> shards =
          Require(scheduler_, "the status", cluster_.GetStatus());
      return std::ranges::all_of(shards, [](const v1::ShardStatus& shard) {
        for (const v1::Problem& problem : shard.problems())
          spdlog::info("{}: {}", problem.address(), problem.description());
        return shard.state() == v1::ShardStatus::SERVING && shard.problems().empty();
      });
    });
    return true;
  }

  // A snapshot gives the same bits back, after a power loss and on another number of shards.
  void CheckSnapshots() {
    Client client = Connect();
    Admin admin(client);
    for (const std::string& name : operator_->snapshots()) {
      const absl::Status verified = admin.VerifySnapshot(name).status();
      // A standby whose disk has failed can take over and then die, with the only newest ledger.
      const bool went_with_a_loss =
          absl::IsNotFound(verified) && cluster_.may_have_lost() && cluster_.map().promotions() > 0;
      if (!went_with_a_loss) Require(scheduler_, "verifying a snapshot", verified);
    }
    const std::string digest = Require(scheduler_, "a digest", admin.Digest());
    Require(scheduler_, "the last save", admin.SaveSnapshot("last"));

    // A side job may be left with a tensor that is lost, and that refuses a resize.
    if (cluster_.plan().pool > 0 && !cluster_.may_have_lost() && scheduler_.Chance(0.5)) {
      Require(scheduler_, "the last resize",
              admin.Resize(1 + scheduler_.Below(cluster_.plan().pool)));
    } else {
      for (Machine& machine : cluster_.machines()) cluster_.Stop(machine);
      for (Machine& machine : cluster_.machines())
        Require(scheduler_, "the last stop", cluster_.AwaitExit(*machine.daemon));
      for (Machine& machine : cluster_.machines()) machine.disk.LosePower();
      for (Machine& machine : cluster_.machines()) cluster_.Start(machine);
    }
    if (Require(scheduler_, "a digest", admin.Digest()) != digest)
      scheduler_.Fail("the digest has changed while nobody trained");
    Require(scheduler_, "removing a tensor", Tensors::SharedTable(0).Remove(client));
    Require(scheduler_, "the last restore", admin.Restore("last"));
    if (Require(scheduler_, "a digest", admin.Digest()) != digest)
      scheduler_.Fail("a restore gives another digest than was saved");
  }

  Scheduler& scheduler_;
  Cluster cluster_;
  Workload workload_;
  std::deque<Trainer> trainers_;
  std::optional<Operator> operator_;
  std::optional<Faults> faults_;
};

}  // namespace

Totals& Totals::operator+=(const Totals& other) {
  for (const auto count : {&Totals::faults, &Totals::checks, &Totals::takeovers, &Totals::resizes,
                           &Totals::restores, &Totals::messages, &Totals::bytes, &Totals::trace})
    this->*count += other.*count;
  simulated_seconds += other.simulated_seconds;
  return *this;
}

absl::Status RunSeed(uint64_t seed, const std::string& log_level, Totals& totals) {
  constexpr std::array kPreemptions = {0.0, 0.02, 0.2};
  Scheduler scheduler(seed, kPreemptions[Mix(seed) % kPreemptions.size()]);
  LogTo(scheduler, log_level);
  // Threads still use the run when the body returns, so it stays.
  absl::Status status = scheduler.Run([&] { (new Run(scheduler))->Go(totals); });
  totals.simulated_seconds = absl::ToDoubleSeconds(scheduler.elapsed());
  totals.trace = scheduler.trace();
  return status;
}

}  // namespace paramd::sim
