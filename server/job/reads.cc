#include "server/job/reads.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd {

absl::Status Reads::Pull(const v1::PullRequest& request, const Route& route, absl::Time deadline,
                         v1::Values& reply) {
  const absl::Time start = Now();
  liveness_.SettleSilentPushes(start);
  PullMessage message;
  uint64_t epoch = 0;
  {
    const MutexLock lock(core_.mu);
    RETURN_IF_ERROR(core_.gate.AwaitReadable(deadline));
    RETURN_IF_ERROR(core_.CheckLoss(request.caller()));
    RETURN_IF_ERROR(AwaitVersions(request, deadline, reply));
    if (!reply.waiting().empty()) return absl::OkStatus();
    epoch = core_.EpochOf(request.caller());
    RETURN_IF_ERROR(core_.CheckEpoch(epoch));
    RETURN_IF_ERROR(message.Resolve(request, core_.state.catalog()));
  }
  const absl::Status read = message.Read(route, reply);
  // A resize may have taken the slots away during the read, which then says nothing.
  RETURN_IF_ERROR(core_.CheckEpoch(epoch));
  RETURN_IF_ERROR(read);
  ++core_.traffic.pulls;
  core_.traffic.bytes_out += message.reply_bytes();
  core_.traffic.pull_micros.Add(absl::ToInt64Microseconds(Now() - start));
  return absl::OkStatus();
}

absl::Status Reads::AwaitVersions(const v1::PullRequest& request, absl::Time deadline,
                                  v1::Values& reply) {
  if (request.await().empty()) return absl::OkStatus();
  const WaitLimit limit(request.wait_millis(), deadline);
  Catalog& catalog = core_.state.catalog();
  Gate& gate = core_.gate;
  for (const v1::Step& wanted : request.await()) {
    ASSIGN_OR_RETURN(const Entry* found, catalog.Find(wanted.name(), wanted.generation()));
    // The entry can go during the wait.
    const uint64_t generation = found->generation;
    const auto reached = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const Entry* entry = catalog.Find(generation);
      return !gate.is(Gate::State::kClosed) &&
             (entry == nullptr || entry->settled() >= wanted.version());
    };
    const absl::Status status = gate.Await(reached, limit.until());
    if (gate.is(Gate::State::kStopped) || gate.is(Gate::State::kClosed)) return status;
    ASSIGN_OR_RETURN(const Entry* entry, catalog.Find(wanted.name(), generation));
    if (status.ok()) continue;
    return limit.RunOut(absl::StrFormat("%s is at version %d, and not yet at %d",
                                        Quoted(entry->name()), entry->settled(), wanted.version()),
                        reply);
  }
  return absl::OkStatus();
}

absl::Status Reads::Describe(const v1::DescribeRequest& request, absl::Time deadline,
                             v1::DescribeResponse& response) {
  if (request.names_size() > kMaxTensors) {
    return absl::InvalidArgumentError(
        absl::StrCat("a call may name ", kMaxTensors, " tensors at most"));
  }
  const MutexLock lock(core_.mu);
  RETURN_IF_ERROR(core_.gate.AwaitReadable(deadline));
  const auto describe = [&](const Entry& entry) {
    v1::TensorInfo& info = *response.add_tensors();
    entry.Describe(info);
    const auto record =
        request.has_rank() ? entry.records.find(request.rank()) : entry.records.end();
    if (record != entry.records.end()) info.set_record(record->second);
    if (request.all_records())
      info.mutable_records()->insert(entry.records.begin(), entry.records.end());
  };
  for (const std::string& name : request.names()) {
    ASSIGN_OR_RETURN(const Entry* entry, core_.state.catalog().Find(name, 0));
    describe(*entry);
  }
  if (!request.names().empty()) return absl::OkStatus();
  for (const Entry* entry : core_.state.catalog().Sorted()) {
    if (!entry->draft) describe(*entry);
  }
  return absl::OkStatus();
}

absl::Status Reads::Scan(const v1::ScanRequest& request, absl::Time deadline,
                         v1::ScanResponse& response) {
  Entry entry;
  {
    const MutexLock lock(core_.mu);
    RETURN_IF_ERROR(core_.gate.AwaitReadable(deadline));
    ASSIGN_OR_RETURN(const Entry* found, core_.state.catalog().Find({}, request.generation()));
    entry.tensor = found->tensor;
    entry.step = found->step;
    response.set_epoch(core_.settings.owned_slots->epoch());
  }
  std::vector<uint64_t> ids;
  RETURN_IF_ERROR(entry.tensor->Scan(request, entry.step, kMaxScanIds, ids));
  if (ids.size() > kMaxScanIds)
    return absl::ResourceExhaustedError(absl::StrCat("that range has over ", kMaxScanIds, " ids"));
  response.mutable_ids()->Assign(ids.begin(), ids.end());
  return core_.CheckEpoch(response.epoch());
}

}  // namespace paramd
