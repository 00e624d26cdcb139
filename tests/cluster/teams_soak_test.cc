// Random joins, leaves, kills, shard restarts and snapshots, while rounds go on over three shards.
//
// PARAMD_SOAK_FAULTS and PARAMD_SOAK_SEED make it longer, or different.

#include <sys/wait.h>

#include <csignal>

#include "client/admin.h"
#include "gtest/gtest-spi.h"
#include "tests/support/configs.h"
#include "tests/support/counting.h"
#include "tests/support/trainers.h"

namespace paramd::testing {
namespace {

class TeamsSoak : public ::testing::TestWithParam<std::string_view> {
 protected:
  void Dawdle(int most_ms) { absl::SleepFor(absl::Microseconds(random_() % (most_ms * 1000))); }

  void AwaitSteps() {
    const uint64_t step = cluster_.Steps("w")[0];
    Await([&] { return std::ranges::min(cluster_.Steps("w")) > step + 1; });
  }

  static void AskToLeave(absl::Span<Process> trainers) {
    for (const Process& trainer : trainers) trainer.Signal(SIGTERM);
    // One that has only just started has no handler yet.
    for (Process& trainer : trainers) EXPECT_THAT(trainer.Wait(), ::testing::AnyOf(0, -SIGTERM));
  }

  void RestartShard(bool crash) {
    const int shard = static_cast<int>(random_() % 3);
    crash ? cluster_.Kill(shard) : cluster_.Stop(shard);
    Dawdle(50);
    cluster_.Start(shard);
  }

  std::mt19937_64 random_{static_cast<uint64_t>(Setting("PARAMD_SOAK_SEED", 1))};
  const int faults_ = Setting("PARAMD_SOAK_FAULTS", 25);
  Cluster cluster_{3};
  Client client_ = cluster_.Connect();
  Admin admin_{client_};
};

TEST_P(TeamsSoak, NeverHangsAndEndsWithEqualStepCounts) {
  Counting::Create(client_, FromText<v1::Mode>(absl::StrCat(GetParam(), " dead_seconds: 0.5")));
  Must(admin_.SaveSnapshot("first"));
  std::vector<Process> trainers;
  for (int fault = 0; fault < faults_ && !HasFailure(); ++fault) {
    const uint64_t kind = random_() % 9;
    SCOPED_TRACE(absl::StrCat("fault ", fault, " of kind ", kind));
    while (trainers.size() < (kind == 0 ? 5 : 3))
      trainers.push_back(StartTrainer(cluster_, absl::StrCat("t", fault)));
    AwaitSteps();
    Dawdle(20);
    const auto chosen = trainers.begin() + static_cast<int>(random_() % trainers.size());
    if (kind == 1) AskToLeave({&*chosen, 1});
    if (kind == 1 || kind == 2 || kind == 3) trainers.erase(chosen);
    if (kind == 4) {
      chosen->Pause();
      Dawdle(1000);
      chosen->Resume();
    }
    if (kind == 3 || kind == 5 || kind == 6) RestartShard(/*crash=*/kind == 6);
    if (kind == 7) Must(admin_.SaveSnapshot(absl::StrCat(fault)));
    if (kind == 8) Must(admin_.Restore(Must(admin_.ListSnapshots()).back().name()));
    AwaitSteps();
  }
  AskToLeave(absl::MakeSpan(trainers));
  Await([&] { return CountMembers(cluster_) == 0; });
  Must(admin_.Digest());  // A cut evens out the last push of a trainer that was killed.
  const std::vector<uint64_t> steps = cluster_.Steps("w");
  EXPECT_THAT(steps, Each(steps[0]));
  EXPECT_EQ(cluster_.Steps("rows"), steps);
}

TEST_P(TeamsSoak, LosesAndDoublesNoAcknowledgedGradient) {
  const auto mode = FromText<v1::Mode>(absl::StrCat(GetParam(), " dead_seconds: 30"));
  Counting::Create(client_, mode);
  const Counting counting;
  std::atomic<bool> stop = false;
  std::atomic<int64_t> applied = 0;
  std::future<void> training = std::async(std::launch::async, [&] {
    RunTrainers(cluster_, 4, [&](Client& /*unused*/, uint32_t rank) {
      for (std::mt19937 random(rank); !stop;) {
        Client client = cluster_.Connect({.rank = rank});
        for (uint64_t left = random() % 20; left > 0; --left) {
          std::vector<StaleGradient> stale;
          Must(counting.Push(client, {.stale = &stale}));
          applied += stale.empty() ? 1 : 0;
          if (random() % 10 == 0) Must(client.Pause());
        }
        Must(client.Pause());
      }
    });
  });
  for (int fault = 0; fault < faults_; ++fault) {
    Dawdle(200);
    if (random_() % 2 == 0) Must(admin_.SaveSnapshot(absl::StrCat(fault)));
    RestartShard(/*crash=*/false);
    cluster_.AwaitServing();
  }
  stop = true;
  training.get();
  EXPECT_GT(applied, 0);
  EXPECT_EQ(counting.Count(client_), applied);
  const std::vector<uint64_t> steps = cluster_.Steps("w");
  EXPECT_THAT(steps, Each(steps[0]));
}

TEST(Harness, ATrainerThatCrashesFailsTheTestEvenIfItIsKilledLater) {
  const Cluster cluster(1);
  Client client = cluster.Connect();
  Counting::Create(client, Sync());
  Process trainer = StartTrainer(cluster, "crashes");
  trainer.Signal(SIGABRT);
  siginfo_t ended{};
  waitid(P_PID, trainer.pid(), &ended, WEXITED | WNOWAIT);
  EXPECT_NONFATAL_FAILURE(trainer.Kill(), "a process crashed");
}

INSTANTIATE_TEST_SUITE_P(Modes, TeamsSoak,
                         ::testing::Values("kind: SYNC reduction: SUM",
                                           "kind: SYNC reduction: SUM quorum: 2",
                                           "kind: BOUNDED staleness: 2"));

}  // namespace
}  // namespace paramd::testing
