#ifndef PARAMD_SERVER_RUNTIME_TURNS_H_
#define PARAMD_SERVER_RUNTIME_TURNS_H_

#include <list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"

namespace paramd {

// A lock for long work, which is divided by job. Whoever waits gives up at a deadline, and is told
// what is in the way. Thread-safe.
class Turns {
 public:
  // What a turn keeps to itself. One with an empty scope only keeps out those for everything.
  struct Scope {
    static Scope Job(std::string job) { return {std::move(job)}; }
    // The ledger and the drafts, and perhaps a job too.
    static Scope Ledger(std::string job = "") { return {std::move(job), /*ledger=*/true}; }
    static Scope Everything() { return {"", /*ledger=*/true, /*everything=*/true}; }

    std::string job;
    bool ledger = false;
    bool everything = false;
  };

 private:
  struct Claim {
    Scope scope;
    std::string_view activity;
    bool granted = false;
  };

 public:
  // Lasts until it is destroyed. A default one holds nothing.
  class Turn {
   public:
    Turn() = default;
    Turn(Turn&& other) noexcept
        : turns_(std::exchange(other.turns_, nullptr)), claim_(other.claim_) {}
    Turn& operator=(Turn other) noexcept;
    ~Turn();

    bool is_held() const { return turns_ != nullptr; }
    // Gives up all but a part of what it has.
    void Narrow(Scope scope);

   private:
    friend class Turns;
    Turn(Turns& turns, std::list<Claim>::iterator claim) : turns_(&turns), claim_(claim) {}

    Turns* turns_ = nullptr;
    std::list<Claim>::iterator claim_;
  };

  // `activity` is a literal that reads on from "the leader is busy ". UNAVAILABLE at the deadline.
  absl::StatusOr<Turn> TakeBy(Scope scope, std::string_view activity, absl::Time deadline);
  // However long that takes.
  Turn Take(Scope scope) { return *TakeBy(std::move(scope), "", absl::InfiniteFuture()); }

 private:
  // Null if nothing is in the claim's way.
  const Claim* FindObstacle(const Claim& claim) const;

  Mutex mu_;
  // In the order in which they have come.
  std::list<Claim> claims_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_RUNTIME_TURNS_H_
