#include "tests/simulation/faults.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "spdlog/spdlog.h"

namespace paramd::sim {

Faults::Faults(Cluster& cluster, std::deque<Trainer>& trainers, bool may_lose,
               std::function<void(uint32_t)> replace)
    : cluster_(cluster),
      scheduler_(cluster.scheduler()),
      trainers_(trainers),
      may_lose_(may_lose),
      replace_(std::move(replace)) {
  for (const Kind kind :
       {&Faults::KillDaemon, &Faults::KillDaemon, &Faults::StopDaemon, &Faults::StopDaemon,
        &Faults::PauseDaemon, &Faults::BreakDisk, &Faults::Partition, &Faults::Storm,
        &Faults::BreakEtcd, &Faults::StepClock, &Faults::KillTrainer, &Faults::PauseTrainer}) {
    if (scheduler_.Chance(0.6)) kinds_.push_back(kind);
  }
  // This one always has a target.
  kinds_.push_back(&Faults::Partition);

  // A daemon that cannot open its data directory exits, and its supervisor tries again.
  Detach([this] {
    for (;; Sleep(absl::Seconds(1))) {
      for (Machine& machine : cluster_.machines()) {
        if (!machine.is_up() && machine.daemon->node == nullptr &&
            !restarting_.contains(machine.name))
          cluster_.Start(machine);
      }
    }
  });
}

void Faults::Inject() {
  ++active_;
  Detach([this] {
    while (!(this->*scheduler_.Pick(kinds_))()) {
    }
    --active_;
    scheduler_.Wake(this);
  });
}

void Faults::AwaitEnd() {
  scheduler_.Await(this, [&] { return active_ == 0; });
}

void Faults::Announce(std::string_view fault) {
  ++count_;
  spdlog::warn("FAULT: {}", fault);
}

absl::Duration Faults::RandomDuration() {
  // A lease lasts 2 s, so half of the faults are long enough for a takeover.
  return scheduler_.Chance(0.5) ? scheduler_.OfAnyScale(absl::Milliseconds(5), absl::Seconds(2))
                                : scheduler_.Between(absl::Seconds(2), absl::Seconds(6));
}

Machine* Faults::PickMachine() {
  const auto seats = static_cast<size_t>(cluster_.map().seats_size());
  Machine& machine = seats > 0 && scheduler_.Chance(0.4) ? cluster_.Primary(scheduler_.Below(seats))
                                                         : scheduler_.Pick(cluster_.machines());
  return machine.is_up() ? &machine : nullptr;
}

void Faults::Restart(Machine& machine) {
  if (scheduler_.Chance(0.4)) {
    spdlog::warn("{} loses power", machine.name);
    machine.disk.LosePower();
  }
  Sleep(RandomDuration());
  restarting_.erase(machine.name);
  cluster_.Start(machine);
}

bool Faults::KillDaemon() {
  Machine* machine = PickMachine();
  if (machine == nullptr || (!may_lose_ && cluster_.HasOnlyCopy(*machine))) return false;
  Announce("killing " + machine->name);
  cluster_.Kill(*machine);
  if (restarting_.insert(machine->name).second) Restart(*machine);
  return true;
}

bool Faults::StopDaemon() {
  Machine* machine = PickMachine();
  if (machine == nullptr || !restarting_.insert(machine->name).second) return false;
  Announce("stopping " + machine->name);
  const absl::Time start = Now();
  const Daemon& daemon = *machine->daemon;
  cluster_.Stop(*machine);
  const absl::Status exit =
      cluster_.AwaitExit(daemon, (3 * cluster_.plan().options.stop_timeout()) + absl::Minutes(1));
  if (!absl::IsCancelled(exit) && disk_troubled_[machine->name] < start)
    Require(scheduler_, "the stop of a daemon whose disk works", exit);
  Restart(*machine);
  return true;
}

void Faults::Pause(Process& process) {
  Announce("pausing " + process.name);
  scheduler_.Pause(process);
  Sleep(RandomDuration());
  spdlog::warn("{} goes on", process.name);
  scheduler_.Resume(process);
}

bool Faults::PauseDaemon() {
  const Machine* machine = PickMachine();
  if (machine == nullptr || machine->daemon->process.state != Process::State::kRunning)
    return false;
  // A process that is paused cannot notice its disk.
  disk_unwatched_[machine->name] = absl::InfiniteFuture();
  Pause(machine->daemon->process);
  disk_unwatched_[machine->name] = Now();
  return true;
}

bool Faults::BreakDisk() {
  using enum SimulatedDisk::Fault;
  Machine* machine = PickMachine();
  if (machine == nullptr || machine->disk.fault() != kNone) return false;
  const NodeOptions& options = cluster_.plan().options;
  const bool backup = !options.backup_dir.empty() && scheduler_.Chance(0.3);
  const SimulatedDisk::Fault fault = scheduler_.OneOf({kHung, kHung, kFull, kReadOnly, kBroken});
  constexpr std::array kNames = {"", "hangs", "is full", "is read-only", "gives errors"};
  const std::string mount = backup ? options.backup_dir : options.data_dir;
  Announce(absl::StrCat(mount, " of ", machine->name, " ", kNames[static_cast<size_t>(fault)]));

  const absl::Time start = Now();
  const Daemon& daemon = *machine->daemon;
  const bool was_running = daemon.node != nullptr;
  if (!backup) disk_troubled_[machine->name] = absl::InfiniteFuture();
  machine->disk.SetFault(fault, mount);
  Sleep(RandomDuration());
  const bool must_show = !backup && fault != kBroken && Now() - start > 2 * options.disk_timeout &&
                         was_running && !daemon.stopping && !daemon.exit &&
                         disk_unwatched_[machine->name] < start;
  if (must_show && daemon.runtime->problems.Get(v1::Problem::DISK).ok())
    scheduler_.Fail("the status of " + machine->name + " does not show that its disk has failed");
  spdlog::warn("{} of {} is mended", mount, machine->name);
  machine->disk.SetFault(kNone);
  if (!backup) disk_troubled_[machine->name] = Now();
  return true;
}

bool Faults::Partition() {
  std::vector<std::string> others = {"etcd", "operator"};
  for (const Machine& machine : cluster_.machines()) others.push_back(machine.name);
  for (const Trainer& trainer : trainers_) others.push_back(trainer.process().host);
  const Machine* machine = PickMachine();
  const std::string host =
      machine != nullptr && scheduler_.Chance(0.85) ? machine->name : scheduler_.Pick(others);
  const double share = scheduler_.OneOf({0.3, 0.6, 1.0});
  std::erase_if(
      others, [&](const std::string& other) { return other == host || !scheduler_.Chance(share); });
  if (others.empty()) return false;

  const size_t ways = scheduler_.Below(4);
  std::vector<std::pair<std::string, std::string>> cuts;
  for (const std::string& other : others) {
    if (ways != 0) cuts.emplace_back(host, other);
    if (ways != 1) cuts.emplace_back(other, host);
  }
  Announce(absl::StrCat("cutting ", host,
                        ways == 0   ? " <- "
                        : ways == 1 ? " -> "
                                    : " <-> ",
                        absl::StrJoin(others, ", ")));
  for (const auto& [from, to] : cuts) cluster_.wires().Cut(from, to);
  Sleep(RandomDuration());
  spdlog::warn("the cut of {} is mended", host);
  for (const auto& [from, to] : cuts) cluster_.wires().Mend(from, to);
  return true;
}

bool Faults::Storm() {
  const auto chance = [&] { return scheduler_.OneOf({0.0, 0.02, 0.1}); };
  const Wires::Weather weather{.delay = chance(), .drop = chance(), .duplicate = chance()};
  if (weather.delay + weather.drop + weather.duplicate == 0) return false;
  Announce(absl::StrFormat("delaying %g, dropping %g and duplicating %g of the messages",
                           weather.delay, weather.drop, weather.duplicate));
  cluster_.wires().set_weather(weather);
  Sleep(RandomDuration());
  cluster_.wires().set_weather({});
  return true;
}

bool Faults::BreakEtcd() {
  if (cluster_.plan().pool == 0) return false;
  SimulatedEtcd& etcd = cluster_.etcd();
  const size_t kind = scheduler_.Below(3);
  if (kind == 0) {
    Pause(etcd.process());
    return true;
  }
  const absl::Duration duration = RandomDuration();
  Announce(absl::StrCat(kind == 1 ? "etcd has no leader" : "etcd is full", " for ",
                        absl::FormatDuration(duration)));
  if (kind == 1) etcd.HoldElection(duration);
  etcd.set_full(kind == 2);
  Sleep(duration);
  etcd.set_full(false);
  return true;
}

bool Faults::StepClock() {
  const Machine* machine = PickMachine();
  if (machine == nullptr) return false;
  const absl::Duration step =
      scheduler_.OneOf({-1, 1}) * scheduler_.OfAnyScale(absl::Seconds(1), absl::Hours(48));
  Announce(absl::StrCat("the clock of ", machine->name, " steps by ", absl::FormatDuration(step)));
  machine->daemon->process.wall_offset += step;
  return true;
}

bool Faults::KillTrainer() {
  const Trainer& trainer = scheduler_.Pick(trainers_);
  if (!trainer.process().alive() || trainers_.size() + dead_trainers_ >= kColumns) return false;
  Announce("killing " + trainer.process().name);
  scheduler_.Kill(trainer.process());
  ++dead_trainers_;
  Sleep(RandomDuration());
  --dead_trainers_;
  replace_(trainer.rank());
  return true;
}

bool Faults::PauseTrainer() {
  Process& process = scheduler_.Pick(trainers_).process();
  if (process.state != Process::State::kRunning) return false;
  Pause(process);
  return true;
}

}  // namespace paramd::sim
