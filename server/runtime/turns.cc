#include "server/runtime/turns.h"

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace paramd {
namespace {

bool Overlap(const Turns::Scope& one, const Turns::Scope& other) {
  return one.everything || other.everything || (one.ledger && other.ledger) ||
         (!one.job.empty() && one.job == other.job);
}

}  // namespace

// Only a claim on everything keeps later ones out while it waits, or it would never get its turn.
// Any other must not: it may be waiting for another job's long work.
const Turns::Claim* Turns::FindObstacle(const Claim& claim) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
  bool is_earlier = true;
  for (const Claim& other : claims_) {
    if (&other == &claim) {
      is_earlier = false;
    } else if (other.granted ? Overlap(other.scope, claim.scope)
                             : is_earlier && other.scope.everything) {
      return &other;
    }
  }
  return nullptr;
}

absl::StatusOr<Turns::Turn> Turns::TakeBy(Scope scope, std::string_view activity,
                                          absl::Time deadline) {
  const MutexLock lock(mu_);
  const auto claim = claims_.insert(claims_.end(), {std::move(scope), activity});
  claim->granted = mu_.AwaitUntil([&] { return FindObstacle(*claim) == nullptr; }, deadline);
  if (claim->granted) return Turn(*this, claim);
  const absl::Status busy =
      absl::UnavailableError(absl::StrCat("the leader is busy ", FindObstacle(*claim)->activity));
  claims_.erase(claim);
  return busy;
}

Turns::Turn& Turns::Turn::operator=(Turn other) noexcept {
  std::swap(turns_, other.turns_);
  std::swap(claim_, other.claim_);
  return *this;
}

Turns::Turn::~Turn() {
  if (turns_ == nullptr) return;
  const MutexLock lock(turns_->mu_);
  turns_->claims_.erase(claim_);
}

void Turns::Turn::Narrow(Scope scope) {
  const MutexLock lock(turns_->mu_);
  claim_->scope = std::move(scope);
}

}  // namespace paramd
