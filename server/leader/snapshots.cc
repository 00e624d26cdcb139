#include "server/leader/snapshots.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/checkpoint/retention.h"
#include "server/checkpoint/sinks.h"

namespace paramd {
namespace {

using Act = v1::PeerRequest::Act;

}  // namespace

absl::Status LostShare(const std::string& name) {
  return absl::DataLossError(absl::StrCat("a shard has lost its share of ", Quoted(name),
                                          "; restore, assign or remove it first"));
}

absl::Status Snapshots::Exclude(std::string_view activity, absl::Time deadline,
                                absl::FunctionRef<absl::Status()> work) {
  ASSIGN_OR_RETURN(const Turns::Turn turn,
                   turns_.TakeBy(Turns::Scope::Everything(), activity, deadline));
  return work();
}

absl::StatusOr<Snapshots::Finished> Snapshots::Finish(uint64_t cut) {
  return coordinator_.Ask(v1::PeerRequest::Finish(), absl::InfiniteFuture(), WithSerial(cut));
}

absl::StatusOr<v1::Manifest> Snapshots::Find(const std::string& job,
                                             const std::string& name) const {
  RETURN_IF_ERROR(CheckPlainName("snapshot", name));
  for (const v1::Manifest& manifest : coordinator_.ledger().snapshots()) {
    if (manifest.job() == job && manifest.name() == name) return manifest;
  }
  return absl::NotFoundError(absl::StrCat("job ", Quoted(job), " has no snapshot ", Quoted(name)));
}

// A rejoin cut sweeps away the files that no snapshot owns yet.
absl::Status Snapshots::CheckNoRejoinSince(uint64_t rejoins) const {
  return coordinator_.rejoins() == rejoins ? absl::OkStatus()
                                           : absl::UnavailableError("a shard restarted meanwhile");
}

void Snapshots::Fetch(const std::vector<v1::Manifest>& manifests) {
  if (!options_.pooled()) return;
  v1::PeerRequest::Fetch request;
  request.mutable_manifests()->Assign(manifests.begin(), manifests.end());
  coordinator_.Ask(request, absl::InfiniteFuture()).IgnoreError();
}

// If this fails, a shard is away, and the rejoin cut sweeps when it is back.
void Snapshots::Sweep() {
  coordinator_.LedgerTurn("", "tidying", Soon(), [&] { return coordinator_.Sweep(); })
      .IgnoreError();
}

// A cut would make the job on every shard.
bool Snapshots::HasTensors(const std::string& job) const {
  return std::ranges::count(coordinator_.ledger().tensors(), job, &v1::CatalogEntry::job) > 0;
}

absl::StatusOr<v1::Manifest> Snapshots::Verify(const std::string& job, const std::string& name,
                                               absl::Time deadline) {
  v1::PeerRequest::Verify request;
  v1::Manifest& manifest = *request.mutable_manifest();
  RETURN_IF_ERROR(Exclude("verifying a snapshot", deadline, [&] {
    RETURN_IF_ERROR(
        coordinator_.LedgerTurn("", "finding a snapshot", deadline, [&]() -> absl::Status {
          ASSIGN_OR_RETURN(manifest, Find(job, name));
          return absl::OkStatus();
        }));
    Fetch();
    return Within("snapshot " + Quoted(name),
                  coordinator_.Ask(request, absl::InfiniteFuture()).status());
  }));
  return manifest;
}

absl::StatusOr<v1::Manifest> Snapshots::Remove(const std::string& job, const std::string& name,
                                               uint64_t id, absl::Time deadline) {
  v1::Manifest manifest;
  RETURN_IF_ERROR(Exclude("removing a snapshot", deadline, [&] {
    return coordinator_.LedgerTurn("", "removing a snapshot", deadline, [&]() -> absl::Status {
      const absl::StatusOr<v1::Manifest> found = Find(job, name);
      if (id != 0 && (!found.ok() || !IsKnownAs(*found, id))) return absl::OkStatus();
      ASSIGN_OR_RETURN(manifest, found);
      v1::Ledger next = coordinator_.ledger();
      DropSnapshots({manifest.id()}, next);
      return coordinator_.Commit(std::move(next), /*addition=*/false, /*sweep=*/true);
    });
  }));
  backups_.Run().IgnoreError();  // As after a save.

  return manifest;
}

absl::StatusOr<v1::DigestResponse> Snapshots::Digest(const std::string& job, absl::Time deadline) {
  v1::DigestResponse response;
  absl::uint128 sum = 0;
  const auto decide = [&](const Drained& drained) -> absl::StatusOr<Act> {
    for (const v1::TensorState& state : MergeTensors(drained)) {
      if (state.info().lost()) return LostShare(state.info().definition().name());
      sum += DigestCounts(state.info());
    }
    Act act;
    act.set_digest(true);
    return act;
  };
  RETURN_IF_ERROR(Exclude("taking a digest", deadline, [&]() -> absl::Status {
    uint64_t cut = 0;
    RETURN_IF_ERROR(
        coordinator_.LedgerTurn(job, "taking a digest", deadline, [&]() -> absl::Status {
          if (!HasTensors(job)) return absl::OkStatus();
          ASSIGN_OR_RETURN(cut, coordinator_.Cut(job, decide));
          return absl::OkStatus();
        }));
    ASSIGN_OR_RETURN(const Finished finished, cut == 0 ? Finished() : Finish(cut));
    for (const v1::FinishReply& answer : finished) {
      sum += absl::MakeUint128(answer.digest_high(), answer.digest_low());
      response.set_standbys(response.standbys() + (answer.standby_agrees() ? 1 : 0));
    }
    return absl::OkStatus();
  }));
  response.set_digest(absl::StrFormat("%032x", sum));
  return response;
}

}  // namespace paramd
