#include "client/ranks.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "client/internal/client_parts.h"
#include "proto/limits.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd {

using internal::Session;

absl::StatusOr<std::vector<v1::Attendee>> Ranks::Attend(uint64_t id, const std::string& run,
                                                        absl::Span<const std::string> tensors,
                                                        bool ready) {
  RETURN_IF_ERROR(Client::CheckProcess());
  // Two sets of names that overlap much also overlap in their lowest hashes.
  std::vector<uint64_t> hashes;
  for (const std::string& name : tensors) hashes.push_back(HashName(name));
  std::ranges::sort(hashes);
  hashes.resize(std::min<size_t>(hashes.size(), kMaxAttendedTensors));
  v1::AttendRequest request;
  request.set_list(true);
  v1::Attendee& self = *request.mutable_self();
  self.set_id(id);
  self.set_run(run);
  self.set_rank(client_.session().options().rank.value_or(0));
  self.set_ready(ready);
  self.mutable_tensors()->Assign(hashes.begin(), hashes.end());
  ASSIGN_OR_RETURN(const v1::AttendResponse response,
                   client_.parts_->heartbeat.Attend(request, client_.session().Deadline()));
  return std::vector(response.attendees().begin(), response.attendees().end());
}

absl::Status Ranks::Leave(uint64_t id) {
  RETURN_IF_ERROR(Client::CheckProcess());
  v1::AttendRequest request;
  request.mutable_self()->set_id(id);
  request.set_leave(true);
  // An attendance soon lapses by itself, so it is not worth a long wait.
  return client_.parts_->heartbeat.Attend(request, Now() + absl::Seconds(1)).status();
}

absl::Status Ranks::ReportDead(const std::string& name) {
  v1::HeartbeatRequest request;
  request.set_dead(name);
  Session& session = client_.session();
  return session
      .Call<v1::HeartbeatResponse>(kLeader, "Paramd/Heartbeat", request, session.Deadline())
      .status();
}

absl::StatusOr<std::optional<std::vector<std::string>>> Ranks::ClaimEdits(
    const std::string& round_of, absl::Span<const std::string> edited, uint64_t occasion) {
  RETURN_IF_ERROR(client_.FinishPushes());
  Session& session = client_.session();
  const absl::Time deadline = session.Deadline();
  std::vector<std::string_view> names(edited.begin(), edited.end());
  names.push_back(round_of);
  ASSIGN_OR_RETURN(const internal::Handles handles, session.Resolve(names, deadline));
  v1::ClaimEditsRequest request;
  request.set_trainer(session.trainer());
  request.set_rank(session.options().rank.value_or(0));
  request.set_finished(client_.parts_->heartbeat.finished());
  request.set_occasion(occasion);
  request.set_round_of(handles.back()->generation);
  for (size_t i = 0; i < edited.size(); ++i) request.add_generations(handles[i]->generation);
  ASSIGN_OR_RETURN(const auto claim, session.Call<v1::ClaimEditsResponse>(
                                         kLeader, "Paramd/ClaimEdits", request, deadline));
  if (!claim.member()) return std::nullopt;
  const absl::flat_hash_set<uint64_t> generations(claim.granted().begin(), claim.granted().end());
  std::vector<std::string> granted;
  for (size_t i = 0; i < edited.size(); ++i) {
    if (generations.contains(handles[i]->generation)) granted.push_back(edited[i]);
  }
  return granted;
}

absl::StatusOr<std::map<uint32_t, std::string>> Ranks::Records(const std::string& name) {
  Session& session = client_.session();
  const absl::Time deadline = session.Deadline();
  ASSIGN_OR_RETURN(const internal::Handles handles, session.Resolve({name}, deadline));
  v1::DescribeRequest request;
  request.add_names(handles[0]->spec.name());
  request.set_all_records(true);
  ASSIGN_OR_RETURN(const auto response, session.Call<v1::DescribeResponse>(
                                            kLeader, "Paramd/Describe", request, deadline));
  std::map<uint32_t, std::string> records;
  for (const v1::TensorInfo& info : response.tensors())
    records.insert(info.records().begin(), info.records().end());
  return records;
}

absl::Status Ranks::SetRecord(std::string name, std::string record) {
  return client_.parts_->Send({.kind = v1::PushRequest::ASSIGN,
                               .inputs = {Input::Absent(std::move(name))},
                               .options = {.record = std::move(record)}});
}

}  // namespace paramd
