#include "server/leader/rejoin.h"

#include "absl/strings/str_join.h"
#include "proto/base/messages.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// Leaves out what a crashed shard counts, unless all have crashed.
Drained TrustedCounts(const Drained& drained) {
  Drained trusted(1);
  for (const v1::DrainReply& answer : drained) {
    for (const v1::TensorState& state : answer.tensors()) {
      const auto crashed = [&](const v1::DrainReply& shard) {
        return shard.crashed().contains(state.job());
      };
      if (!crashed(answer)) *trusted[0].add_tensors() = state;
      if (std::ranges::all_of(drained, crashed)) (*trusted[0].add_tensors() = state).clear_team();
    }
  }
  return trusted;
}

// A crash takes versions back, so they start anew from the loss's number, which must be above all
// that a trainer has seen. A time in microseconds is, unless a clock has gone back. The margin is
// then for the versions that went with the crash.
uint64_t NewLossNumber(const std::string& job, const Drained& drained, uint64_t last,
                       uint64_t now) {
  constexpr uint64_t kMargin = uint64_t{1} << 32;
  uint64_t highest = last;
  for (const v1::DrainReply& answer : drained) {
    for (const v1::TensorState& state : answer.tensors()) {
      if (state.job() == job) highest = std::max(highest, state.info().version());
    }
  }
  return now > highest ? now : highest + kMargin;
}

}  // namespace

v1::PeerRequest::Adopt NewestTeamChanges(absl::Span<const v1::AdoptReply> answers) {
  std::map<std::string_view, const v1::JobState*> newest;
  for (const v1::AdoptReply& answer : answers) {
    for (const v1::JobState& job : answer.jobs()) {
      if (job.team_change().number() == 0) continue;
      const v1::JobState*& best = newest[job.job()];
      if (best == nullptr || job.team_change().number() > best->team_change().number()) best = &job;
    }
  }
  v1::PeerRequest::Adopt adopt;
  for (const auto& [name, job] : newest) *adopt.add_team_changes() = *job;
  return adopt;
}

v1::PeerRequest::Act DecideRejoin(const Drained& drained, const v1::Ledger& ledger,
                                  const PeerClients& peers) {
  v1::PeerRequest::Act act;
  act.set_serve(true);
  for (v1::TensorState& counts : MergeTensors(TrustedCounts(drained)))
    *act.add_counts() = std::move(counts);

  std::map<std::string, std::vector<std::string>> accounts;
  for (uint32_t shard = 0; shard < drained.size(); ++shard) {
    for (const auto& [job, account] : drained[shard].crashed()) {
      accounts[job].push_back(absl::StrCat(peers.Label(shard), " lost its latest state",
                                           account.empty() ? "" : ": it ", account));
    }
  }
  v1::Ledger& next = *act.mutable_adopt()->mutable_ledger() = ledger;
  for (const auto& [job, sentences] : accounts) {
    v1::Loss& loss = (*next.mutable_losses())[job];
    const int64_t now = absl::ToUnixMicros(WallTime());
    loss.set_number(NewLossNumber(job, drained, loss.number(), now));
    loss.set_unix_micros(now);
    loss.set_description(absl::StrJoin(sentences, "; "));
    spdlog::error("job {}: {}", Quoted(job), loss.description());
  }
  for (v1::TensorState& counts : *act.mutable_counts()) {
    if (accounts.contains(counts.job()))
      counts.mutable_info()->set_version(next.losses().at(counts.job()).number());
  }
  return act;
}

}  // namespace paramd
