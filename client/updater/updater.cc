#include "client/updater/updater.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "client/internal/calls/operands.h"
#include "client/updater/average.h"
#include "client/updater/backend.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {

struct Updater::State {
  // kDeclaring --Start--> kTraining <--SwapInAverage, SwapBack--> kEvaluating
  enum class Phase : uint8_t { kDeclaring, kTraining, kEvaluating };

  struct Name {
    // In `declared`. For a second name, that of the tensor which it shares.
    size_t tensor = 0;
    // The last batch in which it was given a gradient.
    uint64_t batch = 0;
  };

  absl::Status Expect(Phase wanted) const {
    if (phase == wanted) return absl::OkStatus();
    if (wanted == Phase::kDeclaring)
      return absl::FailedPreconditionError("the updater has been started already");
    if (phase == Phase::kDeclaring)
      return absl::FailedPreconditionError("the updater has not been started");
    return absl::FailedPreconditionError(wanted == Phase::kTraining
                                             ? "the average is swapped in; call SwapBack first"
                                             : "the average is not swapped in");
  }

  absl::Status ExpectNoBatch() const {
    RETURN_IF_ERROR(Expect(Phase::kTraining));
    return in_batch ? absl::FailedPreconditionError("a batch is open; call FinishBatch first")
                    : absl::OkStatus();
  }

  absl::StatusOr<Name*> Find(const std::string& name) {
    const auto found = names.find(name);
    if (found == names.end())
      return absl::NotFoundError(absl::StrCat(Quoted(name), " has not been declared"));
    return &found->second;
  }

  absl::Status Declare(v1::Definition definition, MutableArray weights,
                       std::optional<size_t> shares = {}) {
    RETURN_IF_ERROR(Expect(Phase::kDeclaring));
    if (!shares) Configure(config, definition);
    ASSIGN_OR_RETURN(Spec spec, Spec::Create(std::move(definition)));
    if (!shares && !spec.layout.is_table())
      RETURN_IF_ERROR(internal::CheckFit(spec, Output(spec.name(), weights)));
    if (!names.try_emplace(spec.name(), Name{shares.value_or(declared.size())}).second) {
      return absl::AlreadyExistsError(absl::StrCat(Quoted(spec.name()), " is declared twice"));
    }
    waits.push_back(spec.optimizer.needs_samples());
    if (shares) waits[*shares] = true;
    declared.push_back({std::move(spec), weights});
    return absl::OkStatus();
  }

  v1::UpdaterConfig config;
  std::optional<Client> client;
  std::unique_ptr<internal::Backend> backend;
  std::optional<internal::Average> average;
  Phase phase = Phase::kDeclaring;

  std::vector<internal::Declared> declared;
  // Whether each tensor's gradient has to wait for the batch's end.
  std::vector<bool> waits;
  absl::flat_hash_map<std::string, Name> names;

  uint64_t batch = 1;
  bool in_batch = false;
  std::vector<Input> waiting;
  std::vector<Input> bucket;
  size_t bucket_bytes = 0;
};

Updater::Updater(std::unique_ptr<State> state) : state_(std::move(state)) {}
Updater::Updater(Updater&& other) noexcept = default;
Updater& Updater::operator=(Updater&& other) noexcept = default;
Updater::~Updater() = default;

absl::StatusOr<Updater> Updater::Open(const v1::UpdaterConfig& config) {
  RETURN_IF_ERROR(CheckUpdaterConfig(config));
  auto state = std::make_unique<State>(config);
  if (config.endpoint().empty()) {
    state->backend = internal::MakeLocalBackend();
    return Updater(std::move(state));
  }
  ClientOptions options{.trainers = config.trainers(),
                        .timeout = absl::Seconds(config.timeout_seconds())};
  options.connect_timeout = std::min(options.connect_timeout, options.timeout);
  options.gradient_encoding = config.gradient_encoding();
  options.weight_encoding = config.weight_encoding();
  if (config.has_job()) options.job = config.job();
  if (config.has_rank()) options.rank = config.rank();
  ASSIGN_OR_RETURN(state->client, Client::Connect(config.endpoint(), std::move(options)));
  state->backend = config.has_local_steps()
                       ? internal::MakeLocalStepsBackend(*state->client, config.local_steps())
                       : internal::MakeRemoteBackend(*state->client);
  return Updater(std::move(state));
}

absl::Status Updater::AddParameter(const std::string& name, const std::vector<uint64_t>& shape,
                                   MutableArray weights, std::optional<v1::Initializer> init) {
  v1::Definition definition = Parameter(name, shape, Array(weights.type, {}), {}).definition;
  if (init) *definition.mutable_init() = *std::move(init);
  return state_->Declare(std::move(definition), weights);
}

absl::Status Updater::AddTable(const std::string& name, uint32_t dim,
                               std::optional<v1::Initializer> init, v1::ElementType type) {
  return state_->Declare(EmbeddingTable(name, dim, {}, std::move(init), type).definition, {});
}

absl::Status Updater::Share(const std::string& name, const std::string& target) {
  ASSIGN_OR_RETURN(const State::Name* shared, state_->Find(target));
  return state_->Declare(
      SharedName(name, state_->declared[shared->tensor].spec.definition).definition, {},
      shared->tensor);
}

absl::Status Updater::Start() {
  State& state = *state_;
  RETURN_IF_ERROR(state.Expect(State::Phase::kDeclaring));
  RETURN_IF_ERROR(state.backend->Start(state.declared));
  state.phase = State::Phase::kTraining;
  if (!state.config.has_averaging()) return absl::OkStatus();
  internal::Average& average = state.average.emplace(state.config.averaging());
  for (const auto& [spec, weights] : state.declared) {
    if (spec.optimizer.trainable() && !spec.layout.is_table())
      RETURN_IF_ERROR(average.Track(weights));
  }
  return absl::OkStatus();
}

bool Updater::IsTrainable(const std::string& name) const {
  const absl::StatusOr<State::Name*> found = state_->Find(name);
  return found.ok() && state_->declared[(*found)->tensor].spec.optimizer.trainable();
}

absl::Status Updater::Lookup(std::string table, Ids ids, MutableArray rows) {
  State& state = *state_;
  if (state.phase == State::Phase::kDeclaring) return state.Expect(State::Phase::kTraining);
  const Output output(std::move(table), ids, rows);
  ASSIGN_OR_RETURN(const State::Name* name, state.Find(output.name));
  RETURN_IF_ERROR(internal::CheckFit(state.declared[name->tensor].spec, output));
  return state.backend->Lookup(output);
}

absl::Status Updater::Take(Input gradient) {
  absl::Status status = Queue(std::move(gradient));
  // The caller may well return now, and free the batch's other gradients.
  if (!status.ok()) state_->backend->AwaitEarly();
  return status;
}

absl::Status Updater::Queue(Input gradient) {
  State& state = *state_;
  RETURN_IF_ERROR(state.Expect(State::Phase::kTraining));
  ASSIGN_OR_RETURN(State::Name * name, state.Find(gradient.name));
  const Spec& spec = state.declared[name->tensor].spec;
  RETURN_IF_ERROR(spec.CheckTrainable());
  RETURN_IF_ERROR(internal::CheckFit(spec, gradient));
  if (std::exchange(name->batch, state.batch) == state.batch) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(gradient.name), " has a gradient in this batch already"));
  }
  state.in_batch = true;
  if (state.config.bucket_bytes() == 0 || state.waits[name->tensor]) {
    state.waiting.push_back(std::move(gradient));
    return absl::OkStatus();
  }
  state.bucket_bytes += gradient.values.bytes.size();
  state.bucket.push_back(std::move(gradient));
  if (state.bucket_bytes >= state.config.bucket_bytes() && state.backend->SendEarly(state.bucket)) {
    state.bucket.clear();
    state.bucket_bytes = 0;
  }
  return absl::OkStatus();
}

absl::Status Updater::FinishBatch(uint64_t samples) {
  State& state = *state_;
  RETURN_IF_ERROR(state.Expect(State::Phase::kTraining));
  state.waiting.insert(state.waiting.end(), state.bucket.begin(), state.bucket.end());
  absl::Status status = state.backend->Finish(state.waiting, samples);
  if (status.ok() && state.in_batch && state.average) state.average->Update();
  state.waiting.clear();
  state.bucket.clear();
  state.bucket_bytes = 0;
  state.in_batch = false;
  ++state.batch;
  return status;
}

absl::Status Updater::DropBatch() {
  state_->waiting.clear();
  state_->bucket.clear();
  state_->in_batch = false;
  return FinishBatch();
}

absl::Status Updater::Pause() {
  RETURN_IF_ERROR(state_->ExpectNoBatch());
  return state_->backend->Pause();
}

absl::Status Updater::SwapInAverage() {
  State& state = *state_;
  RETURN_IF_ERROR(state.ExpectNoBatch());
  if (!state.average) return absl::FailedPreconditionError("the config has no `averaging`");

  state.average->Swap();
  state.phase = State::Phase::kEvaluating;
  return absl::OkStatus();
}

absl::Status Updater::SwapBack() {
  State& state = *state_;
  RETURN_IF_ERROR(state.Expect(State::Phase::kEvaluating));
  if (state.average) state.average->Swap();
  state.phase = State::Phase::kTraining;
  return absl::OkStatus();
}

}  // namespace paramd
