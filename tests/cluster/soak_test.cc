// Random kills, pauses and restarts under the counting workload, while saves and restores go on.
//
// PARAMD_SOAK_FAULTS and PARAMD_SOAK_SEED make it longer, or different.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <future>
#include <iostream>
#include <random>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/support/cluster.h"
#include "tests/support/counting.h"

namespace paramd::testing {
namespace {

class Soak : public ::testing::Test {
 protected:
  static constexpr int kTrainers = 2;

  struct Tally {
    int64_t acknowledged = 0;
    bool told = false;
  };

  Soak() {
    for (int i = 0; i < kTrainers; ++i) trainers_.push_back(cluster_.Connect());
    Counting::Create(client_);
    Must(admin_.SaveSnapshot("zero"));
  }

  void Dawdle(int most_ms) { absl::SleepFor(absl::Microseconds(random_() % (most_ms * 1000))); }

  // Returns whether a shard was killed.
  bool InjectFault() {
    const int shard = static_cast<int>(random_() % 3);
    const uint64_t kind = random_() % 5;
    if (kind == 0) {
      cluster_.Pause(shard);
      Dawdle(300);
      cluster_.Resume(shard);
      return false;
    }
    if (kind <= 2) {
      cluster_.Stop(shard);
    } else {
      if (kind == 3) cluster_.Signal(shard, SIGTERM);  // So that the kill falls in its shutdown.
      Dawdle(5);
      cluster_.Kill(shard);
    }
    Dawdle(50);
    cluster_.Start(shard);
    return kind > 2;
  }

  // Pushes until told to stop, and then once more, so that it hears of anything that is to be
  // heard.
  Tally Train(Client& trainer, const std::atomic<bool>& stop) const {
    Tally tally;
    for (bool last = false; !last;) {
      last = stop;
      const absl::Status status = counting_.Push(trainer);
      tally.acknowledged += status.ok() || Client::WasApplied(status) ? 1 : 0;
      tally.told |= absl::IsDataLoss(status);
      EXPECT_TRUE(status.ok() || absl::IsDataLoss(status) || absl::IsAborted(status)) << status;
    }
    return tally;
  }

  // Every weight shows `count_` before, and does so again after. Returns whether pushes were lost.
  bool Round(int round) {
    std::atomic<bool> stop = false;
    std::vector<std::future<Tally>> training;
    training.reserve(kTrainers);
    for (Client& trainer : trainers_)
      training.push_back(std::async(std::launch::async, [&] { return Train(trainer, stop); }));
    const uint64_t work = random_() % 4;
    const bool restores = work == 0;
    Dawdle(20);
    std::future<absl::Status> operating = std::async(std::launch::async, [&] {
      if (restores) return admin_.Restore("zero");
      return work == 1 ? admin_.SaveSnapshot(absl::StrCat(round)).status() : absl::OkStatus();
    });
    Dawdle(15);
    const bool killed = InjectFault();
    EXPECT_OK(operating.get());
    cluster_.AwaitServing();
    stop = true;

    int64_t expected = count_;
    int told = 0;
    for (std::future<Tally>& future : training) {
      const Tally tally = future.get();
      expected += tally.acknowledged;
      told += tally.told ? 1 : 0;
    }
    EXPECT_TRUE(told == 0 || (told == kTrainers && killed))
        << told << " trainers were told of a loss";
    Client checker = cluster_.Connect();
    const Floats counts = Must(counting_.Counts(checker));
    EXPECT_LE(std::ranges::max(counts), expected) << "a push was doubled";
    count_ = counting_.Count(checker);
    if (told == 0) {
      EXPECT_GE(count_, 0) << "the shards differ, and nobody was told";
      EXPECT_EQ(count_, restores ? Must(checker.Describe("w")).step() : expected)
          << "a push was lost, and nobody was told";
    } else {
      if (!restores) {
        EXPECT_EQ(std::ranges::max(counts), expected) << "a healthy shard lost a push";
      }
      Must(admin_.Restore("zero"));
      count_ = 0;
    }
    if (work == 1) {
      EXPECT_OK(admin_.VerifySnapshot(absl::StrCat(round)));
      Must(admin_.RemoveSnapshot(absl::StrCat(round)));
    }
    return told > 0;
  }

  std::mt19937_64 random_{static_cast<uint64_t>(Setting("PARAMD_SOAK_SEED", 1))};
  Cluster cluster_{3, {"--snapshot-interval=200ms"}};
  Client client_ = cluster_.Connect();
  Admin admin_{client_};
  std::vector<Client> trainers_;
  const Counting counting_;
  int64_t count_ = 0;
};

TEST_F(Soak, NeverHangsAndNeverLosesStateSilently) {
  const int faults = Setting("PARAMD_SOAK_FAULTS", 30);
  int losses = 0;
  for (int round = 0; round < faults && !HasFailure(); ++round) {
    SCOPED_TRACE(absl::StrCat("fault ", round));
    losses += Round(round) ? 1 : 0;
  }
  std::cout << faults << " faults, of which " << losses << " lost pushes and said so\n";
}

}  // namespace
}  // namespace paramd::testing
