#include "client/client.h"

#include <utility>

#include "client/internal/client_parts.h"
#include "client/internal/cluster/creation.h"
#include "client/internal/cluster/scan.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {

using internal::Worker;

namespace {

// What the client remembers of a tensor may be from before an alteration or a restore.
absl::StatusOr<Spec> PresentSpec(internal::Session& session, const std::string& name) {
  const absl::Time deadline = session.Deadline();
  ASSIGN_OR_RETURN(const internal::Handles handles, session.Resolve({name}, deadline));
  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos,
                   session.Describe({handles[0]->spec.name()}, deadline));
  return Spec::Create(infos.at(0).definition());
}

}  // namespace

Client::Client(std::unique_ptr<Parts> parts) : parts_(parts.release()) {}

// A child shares its parent's sockets, and has none of its threads.
void Client::Deleter::operator()(Parts* parts) const {
  if (CheckProcess().ok()) delete parts;
}

absl::Status Client::CheckProcess() { return internal::CheckProcess(); }

uint64_t Client::restores() const { return parts_->driver.restores(); }

Client::Client(Client&& other) noexcept = default;
Client& Client::operator=(Client&& other) noexcept = default;
Client::~Client() = default;

absl::StatusOr<Client> Client::Connect(std::string_view address, ClientOptions options) {
  ASSIGN_OR_RETURN(auto session, internal::Session::Connect(address, std::move(options)));
  return Client(std::make_unique<Parts>(std::move(session)));
}

internal::Session& Client::session() const { return *parts_->session; }

uint64_t Client::trainer_id() const { return session().trainer(); }

absl::Status Client::Create(absl::Span<const NewTensor> tensors) {
  return internal::CreateTensors(session(), parts_->contexts, tensors, session().Deadline());
}

absl::Status Client::Push(absl::Span<const Input> gradients, const PushOptions& options) {
  return PushPull(gradients, {}, options);
}

bool Client::IsKept(const absl::Status& failure) {
  return failure.GetPayload(internal::kKeptPayload).has_value();
}

bool Client::WasApplied(const absl::Status& failure) {
  return failure.GetPayload(internal::kAppliedPayload).has_value();
}

absl::Status Client::Pull(absl::Span<const Output> outputs) {
  return parts_->driver.Pull(outputs, session().Deadline());
}

absl::Status Client::PushPull(absl::Span<const Input> gradients, absl::Span<const Output> outputs,
                              const PushOptions& options) {
  return parts_->Send({.inputs = gradients, .outputs = outputs, .options = options});
}

absl::Status Client::Assign(absl::Span<const Input> values, bool reset_state) {
  return parts_->Send(
      {reset_state ? v1::PushRequest::ASSIGN_AND_RESET : v1::PushRequest::ASSIGN, values});
}

absl::Status Client::Add(absl::Span<const Input> values) {
  return parts_->Send({v1::PushRequest::ADD, values});
}

absl::Status Client::Delete(std::string table, Ids ids) {
  return parts_->Send({v1::PushRequest::DELETE, {Input(std::move(table), ids, Array())}});
}

absl::StatusOr<std::vector<bool>> Client::Contains(std::string table, Ids ids) {
  std::vector<uint32_t> present(ids.size());
  Output output(std::move(table), ids, present);
  output.presence = true;
  RETURN_IF_ERROR(Pull({output}));
  return std::vector<bool>(present.begin(), present.end());
}

absl::StatusOr<RowBatch> Client::ScanNext(const std::string& table, ScanCursor& cursor,
                                          const ScanOptions& options) {
  return internal::ScanNext(session(), parts_->driver, table, cursor, options);
}

absl::Status Client::Scan(const std::string& table,
                          absl::FunctionRef<absl::Status(const RowBatch&)> visit,
                          const ScanOptions& options) {
  for (ScanCursor cursor; !cursor.done;) {
    ASSIGN_OR_RETURN(const RowBatch batch, ScanNext(table, cursor, options));
    if (!batch.ids.empty()) RETURN_IF_ERROR(visit(batch));
  }
  return absl::OkStatus();
}

absl::Status Client::Alter(absl::Span<const v1::Alteration> alterations) {
  RETURN_IF_ERROR(FinishPushes());
  std::vector<std::string_view> names;
  for (const v1::Alteration& alteration : alterations) names.push_back(alteration.name());
  const absl::Time deadline = session().Deadline();
  ASSIGN_OR_RETURN(const internal::Handles handles, session().Resolve(names, deadline));
  v1::AlterRequest request;
  request.set_id(RandomId());
  for (size_t i = 0; i < alterations.size(); ++i) {
    // A second name stands for the tensor that it shares.
    (*request.add_alterations() = alterations[i]).set_name(handles[i]->spec.name());
  }
  RETURN_IF_ERROR(
      session().Call<v1::AlterResponse>(kLeader, "Paramd/Alter", request, deadline).status());
  return session().FollowAlterations(names, deadline).status();
}

absl::StatusOr<size_t> Client::StateSize(const std::string& name) {
  ASSIGN_OR_RETURN(const Spec spec, PresentSpec(session(), name));
  return spec.StoredBytes(spec.layout.is_table() ? spec.layout.dim : spec.layout.elements) /
         spec.layout.element_bytes;
}

absl::StatusOr<std::vector<std::string>> Client::StateNames(const std::string& name) {
  ASSIGN_OR_RETURN(const Spec spec, PresentSpec(session(), name));
  std::vector<std::string> names;
  for (const Rule::State& state : spec.optimizer.states()) names.emplace_back(state.name);
  return names;
}

absl::Status Client::PullState(std::string table, Ids ids, MutableArray out) {
  Output output(std::move(table), ids, out);
  output.with_state = true;
  return Pull({output});
}

absl::Status Client::AssignState(std::string table, Ids ids, Array values, uint64_t step) {
  Input input(std::move(table), ids, values);
  input.with_state = true;
  return parts_->Send({.kind = v1::PushRequest::LOAD_ROWS, .inputs = {input}, .count = step});
}

absl::Status Client::PullState(std::string name, MutableArray out) {
  Output output(std::move(name), out);
  output.with_state = true;
  return Pull({output});
}

absl::Status Client::AssignState(std::string name, Array values, uint64_t step) {
  Input input(std::move(name), values);
  input.with_state = true;
  return parts_->Send({.kind = v1::PushRequest::LOAD, .inputs = {input}, .count = step});
}

absl::Status Client::AcceptLoss(const std::string& table) {
  ASSIGN_OR_RETURN(const v1::TensorInfo info, Describe(table));
  return parts_->Send(
      {v1::PushRequest::LOAD, {Input(table, {}, Array(info.definition().type(), {}))}});
}

std::future<absl::Status> Client::PushAsync(std::vector<Input> gradients,
                                            const PushOptions& options) {
  return PushPullAsync(std::move(gradients), {}, options);
}

std::future<absl::Status> Client::PullAsync(std::vector<Output> outputs) {
  return PushPullAsync({}, std::move(outputs));
}

std::future<absl::Status> Client::PushPullAsync(std::vector<Input> gradients,
                                                std::vector<Output> outputs,
                                                const PushOptions& options) {
  if (const absl::Status forked = CheckProcess(); !forked.ok()) {
    std::promise<absl::Status> refusal;
    refusal.set_value(forked);
    return refusal.get_future();
  }
  // It captures the parts, because the Client may be moved meanwhile.
  return parts_->worker.Submit(Worker::Call(
      [parts = parts_.get(), gradients = std::move(gradients), outputs = std::move(outputs),
       options, deadline = session().Deadline(), restores = parts_->driver.restores()] {
        return parts->driver.Send(
            {.inputs = gradients, .outputs = outputs, .options = options, .restores = restores},
            deadline);
      }));
}

absl::StatusOr<v1::TensorInfo> Client::Describe(const std::string& name) {
  ASSIGN_OR_RETURN(std::vector<v1::TensorInfo> infos,
                   session().Describe({name}, session().Deadline()));
  return std::move(infos.at(0));
}

absl::StatusOr<std::vector<v1::TensorInfo>> Client::List() {
  return session().Describe({}, session().Deadline());
}

absl::StatusOr<std::vector<std::shared_ptr<const v1::Definition>>> Client::Definitions(
    absl::Span<const std::string_view> names, bool fresh) {
  if (fresh) RETURN_IF_ERROR(session().Refresh(names, session().Deadline()));
  ASSIGN_OR_RETURN(internal::Handles handles, session().Resolve(names, session().Deadline()));
  std::vector<std::shared_ptr<const v1::Definition>> definitions;
  definitions.reserve(handles.size());
  for (auto& handle : handles) {
    const v1::Definition* definition = &handle->spec.definition;
    definitions.emplace_back(std::move(handle), definition);
  }
  return definitions;
}

absl::Status Client::RemoveAll(absl::Span<const std::string> names) {
  if (names.empty()) return absl::OkStatus();
  const std::vector<std::string_view> views(names.begin(), names.end());
  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos,
                   session().Describe(views, session().Deadline()));
  v1::RemoveRequest request;
  for (const v1::TensorInfo& info : infos) {
    v1::RemoveRequest::Tensor& tensor = *request.add_tensors();
    tensor.set_name(info.definition().name());
    tensor.set_generation(info.generation());
  }
  const absl::Status status =
      session()
          .Call<v1::RemoveResponse>(kLeader, "Paramd/Remove", request, session().Deadline())
          .status();
  session().Forget(views);
  return status;
}

absl::Status Client::Pause() {
  RETURN_IF_ERROR(FinishPushes());
  return parts_->heartbeat.Tell(v1::HeartbeatRequest::PAUSE, session().Deadline());
}

absl::StatusOr<std::optional<std::string>> Client::Record(const std::string& name) {
  const absl::Time deadline = session().Deadline();
  ASSIGN_OR_RETURN(const internal::Handles handles, session().Resolve({name}, deadline));
  v1::DescribeRequest request;
  request.add_names(handles[0]->spec.name());
  request.set_rank(session().options().rank.value_or(0));
  ASSIGN_OR_RETURN(const auto response, session().Call<v1::DescribeResponse>(
                                            kLeader, "Paramd/Describe", request, deadline));
  if (response.tensors().empty() || !response.tensors(0).has_record()) return std::nullopt;
  return response.tensors(0).record();
}

absl::Status Client::Finish() {
  RETURN_IF_ERROR(CheckProcess());
  return parts_->Finish();
}

absl::Status Client::Flush() {
  RETURN_IF_ERROR(FinishPushes());
  return parts_->driver.CheckForLoss();
}

absl::Status Client::FinishPushes() {
  RETURN_IF_ERROR(CheckProcess());
  parts_->worker.Drain();
  return parts_->driver.Flush(session().Deadline());
}

}  // namespace paramd
