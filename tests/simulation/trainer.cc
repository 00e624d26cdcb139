#include "tests/simulation/trainer.h"

#include "client/optimizers.h"
#include "spdlog/spdlog.h"

namespace paramd::sim {
namespace {

constexpr size_t kTable = 0;
// Four cells so far apart take three blocks.
constexpr size_t kLargeStride = 70'000;

Tensors OwnTensors(size_t column, bool large) {
  const std::string prefix = absl::StrCat("t", column, ".");
  return Tensors({{prefix + "table", true, 12},
                  {prefix + "a", false, 2},
                  {prefix + "b", false, 4, large ? kLargeStride : 1}});
}

}  // namespace

Trainer::Trainer(Cluster& cluster, Workload& workload, size_t column, uint32_t rank)
    : cluster_(cluster),
      scheduler_(cluster.scheduler()),
      workload_(workload),
      process_(scheduler_.AddProcess(absl::StrCat("trainer", column), absl::StrCat("rank", rank))),
      rank_(rank),
      own_(OwnTensors(column, workload.large && column == 0)),
      shared_{Group(Tensors::SharedTable(column)), Group(Tensors::SharedDense(column))} {
  // Its own tensors do not exist yet, which the first recovery mends.
  own_.history.Blur();
  scheduler_.Spawn(process_, [this] {
    Run();
    scheduler_.Kill(process_);
  });
}

void Trainer::Run() {
  Client client = Require(scheduler_, "connecting",
                          cluster_.Connect({.rank = rank_, .timeout = workload_.timeout}));
  client_ = &client;
  id_ = client.trainer_id();
  for (;; Sleep(scheduler_.OfAnyScale(workload_.think_time / 16, workload_.think_time))) {
    if (IsDisturbed() && !Recover()) continue;
    if (finishing_ && Check(own_) && Check(shared_[0]) && Check(shared_[1])) return;
    if (IsDisturbed()) continue;
    const size_t choice = scheduler_.Below(100);
    if (choice < 55) {
      Train();
    } else if (choice < 72) {
      Edit();
    } else if (choice < 78) {
      Alter();
    } else if (choice < 80) {
      PushWrongly();
    } else {
      Check(choice < 90 ? own_ : scheduler_.Pick(shared_));
    }
  }
}

Cells Trainer::RandomCells(const Tensors::Shape& shape) {
  Cells cells(shape.cells);
  for (double& cell : cells)
    cell = shape.is_table && scheduler_.Chance(0.5)
               ? 0
               : static_cast<double>(1 + scheduler_.Below(1 << 20));
  // A call for no rows is another case.
  scheduler_.Pick(cells) += 1;
  return cells;
}

void Trainer::Train() {
  std::vector<Group*> groups = {&own_, &shared_[0], &shared_[1]};
  if (scheduler_.Chance(0.1)) groups.resize(1);
  std::deque<Tensors::Argument> arguments;
  std::vector<Input> gradients;
  for (Group* group : groups) {
    std::vector<Cells> cells;
    for (const Tensors::Shape& shape : group->tensors.shapes()) {
      cells.push_back(RandomCells(shape));
      gradients.push_back(
          arguments.emplace_back(group->tensors.ArgumentOf(cells.size() - 1, cells.back()))
              .input());
    }
    group->history.Attempt([&](History::State& state) {
      for (size_t i = 0; i < state.size(); ++i) state[i].Step(cells[i]);
    });
  }

  Group* const read = scheduler_.Chance(0.5) ? scheduler_.Pick(groups) : nullptr;
  // The client replaces this name only if the push is answered in time.
  std::vector<StaleGradient> dropped = {{"unknown"}};
  absl::StatusOr<Cells> weights;
  const Outcome outcome = Send([&] {
    if (read == nullptr) return client_->Push(gradients, {.stale = &dropped});
    weights = read->tensors.Read(*client_, gradients, {.stale = &dropped});
    return weights.status();
  });

  const auto was_dropped = [&](const std::string& name) {
    return std::ranges::count(dropped, name, &StaleGradient::name) > 0;
  };
  for (Group* group : groups) {
    const bool open = group != &own_ && outcome == Outcome::kApplied && was_dropped("unknown");
    if (!open)
      Resolve(*group, was_dropped(group->tensors.shapes()[0].name) ? Outcome::kRefused : outcome);
  }
  // A PushPull that is whole leaves it to the next call to tell of a loss.
  if (weights.ok() && !cluster_.may_have_lost()) Observe(*read, *weights);
}

void Trainer::Edit() {
  const size_t kind = scheduler_.Below(4);
  const size_t tensor = kind < 2 ? scheduler_.Below(own_.tensors.shapes().size()) : kTable;
  const Cells cells = RandomCells(own_.tensors.shapes()[tensor]);
  const Tensors::Argument argument = own_.tensors.ArgumentOf(tensor, cells);
  const auto send = [&](auto change, auto call) {
    own_.history.Attempt([&](History::State& state) { change(state[tensor]); });
    Resolve(own_, Send(call));
  };
  if (kind == 0)
    return send([&](TensorModel& model) { model.Assign(cells); },
                [&] { return client_->Assign({argument.input()}); });
  if (kind == 1)
    return send([&](TensorModel& model) { model.Add(cells); },
                [&] { return client_->Add({argument.input()}); });
  if (kind == 2)
    return send([&](TensorModel& model) { model.Delete(cells); },
                [&] { return client_->Delete(argument.name, argument.ids); });

  // The size of a row's state depends on the momentum, so that has to be known.
  if (own_.history.possible().size() > 1) return;
  std::vector<double> rows;
  for (const double weight : argument.values) {
    rows.push_back(weight);
    if (own_.history.possible()[0][kTable].momentum != 0) rows.push_back(-weight);
  }
  const uint64_t steps = scheduler_.Below(10);
  send([&](TensorModel& model) { model.Load(cells, steps); },
       [&] { return client_->AssignState(argument.name, argument.ids, rows, steps); });
}

void Trainer::Alter() {
  const size_t tensor = scheduler_.Below(own_.tensors.shapes().size());
  const double momentum = scheduler_.OneOf({0.0, 0.5, 0.5});
  const uint64_t expire_after = tensor == kTable ? scheduler_.OneOf({0, 2, 4}) : 0;
  v1::Alteration alteration;
  alteration.set_name(own_.tensors.shapes()[tensor].name);
  *alteration.mutable_optimizer() = SGD({.lr = 1, .momentum = momentum});
  if (tensor == kTable) alteration.set_expire_after(expire_after);

  own_.history.Attempt([&](History::State& state) { state[tensor].Alter(momentum, expire_after); });
  const absl::Status status = client_->Alter({alteration});
  if (!status.ok()) Interpret(status);
  // A call that has timed out can take effect at any later time, which the model cannot follow.
  while (!status.ok() && cluster_.wires().IsUnderWay("Paramd/Alter"))
    Sleep(absl::Milliseconds(100));
  // An alteration goes by name, so it also applies to a tensor that a restore has brought back.
  const bool known = status.ok() && workload_.restores.size() == restores_;
  Resolve(own_, known ? Outcome::kApplied : Outcome::kOpen);
}

// The push is refused for its last tensor, and must leave the first as it is.
void Trainer::PushWrongly() {
  const Tensors::Argument table =
      own_.tensors.ArgumentOf(kTable, RandomCells(own_.tensors.shapes()[kTable]));
  const std::vector<double> not_finite = {1, NAN};
  const absl::Status status =
      client_->Push({table.input(), {own_.tensors.shapes()[1].name, not_finite}});
  if (status.ok()) scheduler_.Fail("a gradient with a NaN was taken");
  if (!absl::IsInvalidArgument(status)) Interpret(status);
}

bool Trainer::Check(Group& group) {
  const absl::StatusOr<Cells> weights = group.tensors.Read(*client_);
  if (weights.ok()) {
    Observe(group, *weights);
  } else {
    Interpret(weights.status());
  }
  return weights.ok() && !IsDisturbed();
}

void Trainer::Observe(Group& group, const Cells& weights) {
  if (IsDisturbed()) return;
  Require(scheduler_, "reading " + group.tensors.shapes()[0].name, group.history.Observe(weights));
  ++calls_;
  ++workload_.calls;
}

Trainer::Outcome Trainer::Send(absl::FunctionRef<absl::Status()> call) {
  const auto later_restores = absl::MakeConstSpan(workload_.restores).subspan(restores_);
  const bool restored = std::ranges::count(later_restores, true, &Workload::Restore::succeeded) > 0;
  const absl::Time deadline = Now() + workload_.timeout;
  absl::Status status = call();
  // The margin is for the pauses of this process.
  if (Now() > deadline + absl::Seconds(20)) scheduler_.Fail("a call has outlasted its timeout");
  if (Client::IsKept(status)) {
    spdlog::info("{}", status.message());
    while (absl::IsDeadlineExceeded(status = client_->Flush())) {
    }
    // An error of Flush does not say what has become of the push.
    if (!status.ok()) Interpret(status);
    if (!status.ok()) return Outcome::kOpen;
  }
  if (!status.ok()) return Interpret(status);
  if (restored && !IsDisturbed())
    scheduler_.Fail("a push was taken as if there had been no restore");
  return Outcome::kApplied;
}

Trainer::Outcome Trainer::Interpret(const absl::Status& status) {
  spdlog::info("a call has failed: {}", status.ToString());
  const Outcome said = Client::WasApplied(status) ? Outcome::kApplied : Outcome::kRefused;
  if (absl::IsDeadlineExceeded(status)) return said;
  ++setbacks_;
  if (absl::IsDataLoss(status)) {
    NoteLoss(status);
    return Outcome::kOpen;
  }
  const bool may_be_gone = own_.history.blurred() || workload_.restores.size() > restores_;
  // A push that a restore meets half way has been applied to tensors that are gone.
  if ((absl::IsAborted(status) || absl::IsNotFound(status) || absl::IsInvalidArgument(status)) &&
      may_be_gone)
    return said;
  // The client says so of a push that a resize has cut short, or that an alteration has outdated
  // while it was kept. The leader says the other of a disk that is full.
  if (!absl::IsFailedPrecondition(status) && !absl::IsResourceExhausted(status))
    scheduler_.Fail(status.ToString());
  return Outcome::kOpen;
}

void Trainer::Resolve(Group& group, Outcome outcome) {
  if (outcome == Outcome::kOpen) return group.history.Blur();
  group.history.Resolve(outcome == Outcome::kApplied);
}

bool Trainer::IsDisturbed() const {
  return setbacks_ != recovered_ || client_->restores() != client_restores_ ||
         own_.history.blurred();
}

void Trainer::NoteLoss(const absl::Status& status) {
  if (!cluster_.may_have_lost())
    scheduler_.Fail("a copy of every shard has survived, and yet: " + status.ToString());
  BlurAll();
}

void Trainer::BlurAll() {
  for (Group* group : {&own_, &shared_[0], &shared_[1]}) group->history.Blur();
}

void Trainer::FollowRestores() {
  for (; restores_ < workload_.restores.size(); ++restores_) {
    const auto& [snapshot, succeeded] = workload_.restores[restores_];
    for (Group* group : {&own_, &shared_[0], &shared_[1]})
      group->history.Restore(snapshot, *succeeded);
  }
}

// A snapshot can hold a gradient of this trainer's in an open round. Once a later push has been
// in a round, that gradient has been applied or replaced, and the weights stay as they are.
bool Trainer::EndOpenRound() {
  const std::vector<double> zeros(shared_[1].tensors.shapes()[0].cells * kColumns);
  const std::vector<uint64_t> id = {0};
  const std::vector<Input> gradients = {
      {shared_[0].tensors.shapes()[0].name, id, absl::MakeConstSpan(zeros).first(kColumns)},
      {shared_[1].tensors.shapes()[0].name, zeros}};
  std::vector<StaleGradient> dropped = {{"unknown"}};
  Send([&] { return client_->Push(gradients, {.stale = &dropped}); });
  return dropped.empty();
}

bool Trainer::Recreate() {
  absl::Status status = own_.tensors.Remove(*client_);
  if (status.ok()) status = own_.tensors.Create(*client_);
  // The Create of an earlier try can arrive late, and a restore can bring any definition back.
  if (!status.ok() && !absl::IsAlreadyExists(status)) Interpret(status);
  return status.ok();
}

bool Trainer::Recover() {
  if (workload_.is_restoring()) return false;
  FollowRestores();
  const uint64_t setbacks = setbacks_;
  const auto is_calm = [&] {
    return setbacks_ == setbacks && workload_.restores.size() == restores_;
  };
  const auto read = [&](Group& group) {
    const absl::StatusOr<Cells> weights = group.tensors.Read(*client_);
    // Its own tensors may not exist, or a shard may have lost them for good.
    const bool missing = absl::IsNotFound(weights.status()) || absl::IsDataLoss(weights.status());
    if (missing && &group == &own_ && own_.history.blurred()) {
      // That may be the one report of a new loss, which concerns the shared tensors too.
      if (absl::IsDataLoss(weights.status())) NoteLoss(weights.status());
      return Cells();
    }
    if (!weights.ok()) Interpret(weights.status());
    return weights.value_or(Cells());
  };

  // The first reads have the client take on the tensors of the latest restore.
  if (read(shared_[0]).empty() || read(shared_[1]).empty() || !is_calm() || !EndOpenRound())
    return false;
  const Cells own = read(own_);
  const std::array weights = {read(shared_[0]), read(shared_[1])};
  if (!is_calm() || weights[0].empty() || weights[1].empty() ||
      (own.empty() && !own_.history.blurred()))
    return false;

  for (size_t i = 0; i < shared_.size(); ++i) {
    History& history = shared_[i].history;
    Require(scheduler_, "recovering a shared tensor", history.Observe(weights[i]));
    History::State state = shared_[i].tensors.Fresh();
    state[0].Assign(weights[i]);
    history.Reset(std::move(state));
  }
  if (!own.empty()) Require(scheduler_, "recovering its own tensors", own_.history.Observe(own));
  // Weights do not show the rest of a state, so after a blur it starts afresh.
  if (own_.history.blurred()) {
    if (!Recreate() || !is_calm()) return false;
    own_.history.Reset(own_.tensors.Fresh());
  }
  recovered_ = setbacks;
  client_restores_ = client_->restores();
  return true;
}

void Trainer::BeginSave(int snapshot) {
  for (Group* group : {&own_, &shared_[0], &shared_[1]}) group->history.BeginSave(snapshot);
}

void Trainer::EndSave(const v1::Manifest* manifest) {
  // The snapshot may be of tensors that have gone back without this trainer's knowledge so far.
  bool whole =
      manifest != nullptr && !cluster_.may_have_lost() && restores_ == workload_.restores.size();
  const auto is_cut_short = [&](const v1::Manifest::Trainer& saved) {
    return saved.trainer() == id_ && saved.partial();
  };
  whole = whole && std::ranges::none_of(manifest->trainers(), is_cut_short);
  for (Group* group : {&own_, &shared_[0], &shared_[1]}) group->history.EndSave(whole);
}

void Trainer::CheckRemains(Client& reader) {
  FollowRestores();
  if (cluster_.may_have_lost()) BlurAll();
  for (Group* group : {&own_, &shared_[0], &shared_[1]}) {
    const absl::StatusOr<Cells> weights = group->tensors.Read(reader);
    if (!weights.ok() && group == &own_ && own_.history.blurred()) {
      Require(scheduler_, "removing what is lost", own_.tensors.Remove(reader));
      continue;
    }
    const std::string what =
        absl::StrCat("what ", process_.name, " has left in ", group->tensors.shapes()[0].name);
    Require(scheduler_, what, group->history.ObserveEachCell(Require(scheduler_, what, weights)));
  }
}

}  // namespace paramd::sim
