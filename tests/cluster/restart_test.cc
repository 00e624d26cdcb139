// What a stop, a crash and a lost disk each cost.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>

#include "proto/placement.h"
#include "tests/support/cluster.h"
#include "tests/support/counting.h"

namespace paramd::testing {
namespace {

TEST(Sigterm, InTurnOrAllAtOnceLosesAndDoublesNothing) {
  Cluster cluster(3);
  const Counting counting;
  Client client = cluster.Connect();
  Counting::Create(client);
  std::atomic<int64_t> acknowledged = 0;
  {
    std::vector<std::jthread> trainers(3);
    for (std::jthread& thread : trainers) {
      thread = std::jthread([&, trainer = cluster.Connect()](const std::stop_token& stop) mutable {
        for (; !stop.stop_requested(); ++acknowledged) ASSERT_OK(counting.Push(trainer));
      });
    }
    const std::vector<std::vector<int>> rounds = {{0}, {1},    {2},       {0, 1, 2},
                                                  {2}, {1, 0}, {2, 1, 0}, {}};
    for (const std::vector<int>& round : rounds) {
      Await([&, goal = acknowledged + 10] { return acknowledged >= goal; });
      for (const int shard : round) cluster.Signal(shard, SIGTERM);
      for (const int shard : round) EXPECT_EQ(cluster.Wait(shard), 0);
      for (const int shard : round) cluster.Start(shard);
    }
  }
  EXPECT_EQ(counting.Count(client), acknowledged);
  EXPECT_EQ(Must(client.Describe("w")).step(), acknowledged);
  EXPECT_FALSE(cluster.Status()[0].has_loss());
}

// The parameter is the shard that fails, so the leader has its turn.
class Crash : public ::testing::TestWithParam<int> {
 protected:
  // A snapshot has a count of 2, and the live state of 5.
  explicit Crash(std::vector<std::string> flags = {}) : cluster_(3, std::move(flags)) {
    Counting::Create(client_);
    counting_.PushTimes(client_, 2);
    Must(admin_.CopySnapshot(Must(admin_.SaveSnapshot("s")), directory_ / "copy"));
    counting_.PushTimes(client_, 3);
  }

  void Restart(bool wipe = false) {
    cluster_.Kill(GetParam());
    if (wipe) std::filesystem::remove_all(cluster_.data_dir(GetParam()));
    cluster_.Start(GetParam());
    cluster_.AwaitServing();
  }

  static bool OnVictim(uint32_t slot) { return EqualRun(GetParam(), 3)[slot]; }

  void ExpectCounts(float on_victim, float elsewhere) {
    const Floats counts = Must(counting_.Counts(client_));
    for (uint64_t block = 0; block < 4; ++block) {
      EXPECT_EQ(counts[block * kBlockBytes / 4],
                OnVictim(BlockSlot(HashName("w"), block)) ? on_victim : elsewhere);
    }
    for (const uint64_t id : counting_.ids()) {
      EXPECT_EQ(counts[Counting::kElements + (id * Counting::kDim)],
                OnVictim(RowSlot(id)) ? on_victim : elsewhere);
    }
  }

  const TemporaryDirectory directory_;
  Cluster cluster_;
  Client client_ = cluster_.Connect();
  Admin admin_{client_};
  const Counting counting_;
};

TEST_P(Crash, LosesOnlyThatShardsLatestPushesAndTellsEachClientOnce) {
  Client reader = cluster_.Connect();
  Restart();
  EXPECT_STATUS(counting_.Push(client_), Code::kDataLoss, "went back to snapshot 's'");
  EXPECT_STATUS(counting_.Counts(reader), Code::kDataLoss, cluster_.address(GetParam()));
  EXPECT_OK(counting_.Counts(reader));
  counting_.PushTimes(client_, 1);
  ExpectCounts(3, 6);
  // The crashed shard has taken on its peers' step count.
  EXPECT_EQ(Must(admin_.SaveSnapshot("after")).step(), 6);

  std::string log;
  Client later = cluster_.Connect({.log = [&](std::string_view line) { log += line; }});
  EXPECT_THAT(log, HasSubstr("went back to snapshot 's'"));
  EXPECT_OK(counting_.Push(later));
  EXPECT_THAT(cluster_.Status()[1].loss().description(), HasSubstr("lost its latest state"));
}

TEST_P(Crash, AfterACleanRestartGoesBackToThatStopAndSaysSo) {
  cluster_.Stop(GetParam());
  cluster_.Start(GetParam());
  counting_.PushTimes(client_, 1);
  Restart();
  EXPECT_STATUS(counting_.Counts(client_), Code::kDataLoss, "last clean stop");
  ExpectCounts(5, 6);
}

TEST_P(Crash, JustAfterARestoreLeavesTheRestoredState) {
  ASSERT_OK(admin_.SaveSnapshot("newer"));
  ASSERT_OK(admin_.RestoreFrom(directory_ / "copy"));
  Restart();
  EXPECT_STATUS(counting_.Counts(client_), Code::kDataLoss);
  ExpectCounts(2, 2);
}

TEST_P(Crash, WithAnEmptyDirectoryNeverServesFreshValues) {
  Restart(/*wipe=*/true);
  for (int i = 0; i < 3; ++i) {
    EXPECT_STATUS(counting_.Push(client_), Code::kDataLoss);
    EXPECT_STATUS(counting_.Counts(client_), Code::kDataLoss, "restore it");
    Counting::Create(client_);
  }
  EXPECT_STATUS(admin_.SaveSnapshot("torn"), Code::kDataLoss);
  EXPECT_THAT(cluster_.Status()[GetParam()].lost(), ElementsAre("rows", "w"));
  // It stays lost through a clean restart.
  cluster_.Stop(GetParam());
  cluster_.Start(GetParam());
  EXPECT_STATUS(counting_.Counts(client_), Code::kDataLoss, "restore it");

  ASSERT_OK(admin_.RestoreFrom(directory_ / "copy", {.shard = GetParam()}));
  counting_.PushTimes(client_, 1);
  ExpectCounts(3, 6);
  EXPECT_EQ(Must(client_.Describe("rows")).step(), 6);
}

TEST_P(Crash, LostDataCanBeAssignedOrRemoved) {
  Restart(/*wipe=*/true);
  const Floats zeros(Counting::kElements);
  EXPECT_STATUS(client_.Assign("w", zeros), Code::kDataLoss, "no saved copy of 2 tensors");
  ASSERT_OK(client_.Assign("w", zeros));
  ASSERT_OK(client_.Remove("rows"));
  Counting::Create(client_);
  counting_.PushTimes(client_, 1);
  EXPECT_EQ(counting_.Count(client_), 1);
}

INSTANTIATE_TEST_SUITE_P(LeaderAndFollower, Crash, ::testing::Values(0, 2));

struct Backup {
  const TemporaryDirectory mount;
};

class CrashWithBackup : public Backup, public Crash {
 protected:
  CrashWithBackup() : Crash({"--backup-dir=" + (mount / "backup").string()}) {}

  std::filesystem::path OnlyBackup() const {
    return *std::filesystem::directory_iterator(mount / "backup/default");
  }
};

TEST_P(CrashWithBackup, ALostDiskCostsNoMoreThanACrash) {
  EXPECT_TRUE(std::ranges::all_of(cluster_.Status(), &v1::ShardStatus::backed_up));
  EXPECT_EQ(Must(Admin::VerifyDirectory(OnlyBackup())).name(), "s");
  Restart(/*wipe=*/true);
  EXPECT_STATUS(counting_.Counts(client_), Code::kDataLoss, "went back to snapshot 's'");
  ExpectCounts(2, 5);
  ASSERT_OK(admin_.Restore("s"));
  ExpectCounts(2, 2);
}

TEST_P(CrashWithBackup, ABackupGoesOnlyOnceItsSuccessorIsThere) {
  const std::filesystem::path first = OnlyBackup();
  const v1::Manifest next = Must(admin_.SaveSnapshot("next"));
  // One shard can no longer copy its part of the newer one.
  const std::string part = absl::StrFormat("default/next.%016x/part-%04d", next.id(), GetParam());
  std::filesystem::remove(mount / "backup" / part);
  std::filesystem::remove(cluster_.data_dir(GetParam()) / "snapshots" / part);
  ASSERT_OK(admin_.RemoveSnapshot("s"));
  EXPECT_FALSE(cluster_.Status()[GetParam()].backed_up());
  EXPECT_OK(Admin::VerifyDirectory(first));
  ASSERT_OK(admin_.SaveSnapshot("last"));
  EXPECT_FALSE(std::filesystem::exists(first / "manifest"));
}

INSTANTIATE_TEST_SUITE_P(LeaderAndFollower, CrashWithBackup, ::testing::Values(0, 1));

TEST(CrashOfAllShards, BeforeAnySnapshotIsNotAFreshStart) {
  Cluster cluster(1);
  Client client = cluster.Connect();
  Counting::Create(client);
  cluster.Kill(0);
  cluster.Start(0);
  Client restarted = cluster.Connect();
  Counting::Create(restarted);
  EXPECT_STATUS(Counting().Counts(restarted), Code::kDataLoss, "has no snapshot of it");
}

TEST(Deadlines, NameTheShardThatACallWaitedFor) {
  Cluster cluster(3);
  Client client = cluster.Connect({.timeout = absl::Seconds(1)});
  Await([&] { return client.Create(Parameter("x", {1}, Constant(0), SGD())).ok(); });
  cluster.Pause(1);
  EXPECT_STATUS(client.Create(Parameter("y", {1}, Constant(0), SGD())), Code::kDeadlineExceeded,
                cluster.address(1));
  EXPECT_STATUS(Admin(client).Digest(), Code::kDeadlineExceeded, cluster.address(1));
  cluster.Kill(1);
  EXPECT_STATUS(client.Push("x", Floats{1}), Code::kDeadlineExceeded, cluster.address(1));
  const Floats one = {1};
  std::future<absl::Status> first = client.PushAsync({{"x", one}});
  std::future<absl::Status> second = client.PushAsync({{"x", one}});
  EXPECT_STATUS(first.get(), Code::kDeadlineExceeded, "not sent");
  EXPECT_STATUS(second.get(), Code::kDeadlineExceeded, "not sent");
  EXPECT_STATUS(Client::Connect(cluster.address(1), {.connect_timeout = absl::Milliseconds(100)}),
                Code::kDeadlineExceeded, cluster.address(1));
}

}  // namespace
}  // namespace paramd::testing
