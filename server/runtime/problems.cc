#include "server/runtime/problems.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "proto/base/environment.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// A problem that comes and goes is logged no more often than this.
constexpr absl::Duration kLogPeriod = absl::Seconds(5);

struct Wording {
  std::string_view begun;
  std::string_view ended;
};

// In the order of Problem.Kind.
constexpr std::array<Wording, v1::Problem::Kind_ARRAYSIZE> kWordings = {{
    {"the data directory does not work", "the data directory works again"},
    {"a stop would fail", "the disk has room for a stop again"},
    {"backups fail", "backups work again"},
    {"automatic snapshots fail", "automatic snapshots work again"},
    {"etcd cannot be used", "etcd can be used again"},
    {"pushes wait for the standby", "pushes no longer wait for the standby"},
    {"the standby lacks some snapshots", "the standby has all snapshots"},
    {"waiting for the cluster", "no longer waiting for the cluster"},
    {"the credentials stay as they were last read", "the credentials can be read again"},
    {"log lines are dropped", "the log takes lines again, and has dropped some"},
}};

}  // namespace

std::string Problems::Describe(Kind kind, std::string_view reason) {
  return absl::StrCat(kWordings[kind].begun, ": ", reason);
}

void Problems::Set(Kind kind, const absl::Status& outcome) {
  {
    const MutexLock lock(mu_);
    State& state = states_[kind];
    if (state.outcome.ok()) state.since = WallTime();
    state.outcome = outcome;
    if (outcome.code() == state.logged) return;
    if (!outcome.ok()) {
      if (Now() - state.logged_at < kLogPeriod) return;
      state.logged_at = Now();
    }
    state.logged = outcome.code();
  }
  if (outcome.ok()) {
    spdlog::info("{}", kWordings[kind].ended);
  } else {
    // Both are usual while a cluster starts.
    const bool waits = kind == v1::Problem::CLUSTER || kind == v1::Problem::ETCD;
    spdlog::log(waits ? spdlog::level::warn : spdlog::level::err, "{}",
                Describe(kind, outcome.message()));
  }
}

void Problems::Forget(Kind kind) {
  const MutexLock lock(mu_);
  states_[kind] = {};
}

absl::Status Problems::Get(Kind kind) const {
  const MutexLock lock(mu_);
  return states_[kind].outcome;
}

void Problems::Report(const std::string& address, v1::ShardStatus& status) const {
  const MutexLock lock(mu_);
  for (size_t kind = 0; kind < states_.size(); ++kind) {
    if (states_[kind].outcome.ok()) continue;
    v1::Problem& problem = *status.add_problems();
    problem.set_kind(static_cast<Kind>(kind));
    problem.set_address(address);
    problem.set_description(Describe(problem.kind(), states_[kind].outcome.message()));
    problem.set_since_unix_micros(absl::ToUnixMicros(states_[kind].since));
  }
}

}  // namespace paramd
