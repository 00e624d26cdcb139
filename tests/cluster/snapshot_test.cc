// Saving and restoring, through real daemons.

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "proto/placement.h"
#include "tests/support/cluster.h"
#include "tests/support/counting.h"

namespace paramd::testing {
namespace {

namespace fs = std::filesystem;

fs::path PartOf(const Cluster& cluster, int shard, const v1::Manifest& manifest) {
  return cluster.data_dir(shard) / absl::StrFormat("snapshots/default/%s.%016x/part-%04d",
                                                   manifest.name(), manifest.id(), shard);
}

TEST(Saving, UnderLoadEqualsAReplayOfThePushesThatItLists) {
  constexpr int kTrainers = 4;
  constexpr uint64_t kNewIds = 50;
  const Cluster cluster(3);
  Client client = cluster.Connect();
  Admin admin(client);
  Counting::Create(client);
  // Each push adds 1 + its trainer's rank to every dense weight, and brings ids of its own.
  const auto ids_of = [](uint64_t rank, uint64_t sequence) {
    return Sequence(kNewIds, (rank << 40) + (sequence * kNewIds));
  };
  std::map<uint64_t, int> ranks;
  std::vector<v1::Manifest> manifests;
  {
    std::vector<std::jthread> trainers;
    for (int rank = 0; rank < kTrainers; ++rank) {
      Client own = cluster.Connect();
      ranks[own.trainer_id()] = rank;
      trainers.emplace_back(
          [&, rank, trainer = std::move(own)](const std::stop_token& stop) mutable {
            const Floats dense(Counting::kElements, static_cast<float>(-1 - rank));
            const Floats rows(kNewIds * Counting::kDim, -1);
            for (uint64_t sequence = 1; !stop.stop_requested(); ++sequence) {
              ASSERT_OK(trainer.Push({{"w", dense}, {"rows", ids_of(rank, sequence), rows}}));
            }
          });
    }
    Await([&] { return Must(client.Describe("w")).step() > 20; });
    for (int i = 0; i < 8; ++i) manifests.push_back(Must(admin.SaveSnapshot(absl::StrCat(i))));
  }
  for (const v1::Manifest& manifest : manifests) {
    ASSERT_OK(admin.Restore(manifest.name()));
    uint64_t sum = 0;
    uint64_t pushes = 0;
    for (const v1::Manifest::Trainer& trainer : manifest.trainers()) {
      const int rank = ranks.at(trainer.trainer());
      EXPECT_FALSE(trainer.partial());
      sum += trainer.sequence() * (1 + rank);
      pushes += trainer.sequence();
      EXPECT_THAT(
          Pulled(client, "rows", Sequence(trainer.sequence() * kNewIds, ids_of(rank, 1)[0])),
          Each(1));
    }
    EXPECT_EQ(std::ranges::count(Pulled(client, "w"), static_cast<float>(sum)),
              Counting::kElements);
    EXPECT_EQ(Must(client.Describe("rows")).rows(), pushes * kNewIds);
    EXPECT_EQ(Must(client.Describe("rows")).step(), pushes);
  }
  EXPECT_GT(manifests.back().step(), manifests.front().step());
}

TEST(Restoring, OntoOtherShardCountsGivesTheSameDigestAndTheSameNextStep) {
  const TemporaryDirectory directory;
  const Floats dense = RandomValues(Counting::kElements, 1);
  const std::vector<uint64_t> ids = Sequence(5000, 3, 977);
  const Floats rows = RandomValues(ids.size() * 7, 2);
  std::string saved;
  std::string next;
  fs::path source;
  for (const int shards : {3, 5, 1}) {
    const Cluster cluster(shards);
    Client client = cluster.Connect({.job = absl::StrCat("job", shards)});
    Admin admin(client);
    if (source.empty()) {
      ASSERT_OK(client.Create({Parameter("w", {Counting::kElements}, dense, Adam()),
                               EmbeddingTable("t", 7, Adagrad())}));
      ASSERT_OK(client.Push({{"w", dense}, {"t", ids, rows}}));
      saved = Must(admin.Digest());
    } else {
      ASSERT_OK(admin.RestoreFrom(source));
    }
    EXPECT_EQ(Must(admin.Digest()), saved);
    source = directory / absl::StrCat(shards);
    ASSERT_OK(admin.CopySnapshot(Must(admin.SaveSnapshot("s")), source));
    // Half of these ids are new.
    ASSERT_OK(client.Push({{"w", dense}, {"t", Sequence(ids.size(), ids[2500], 977), rows}}));
    if (next.empty()) next = Must(admin.Digest());
    EXPECT_EQ(Must(admin.Digest()), next);
    EXPECT_NE(next, saved);
  }
}

class Snapshots : public ::testing::Test {
 protected:
  // Snapshot "old" has a count of 1, and the live state of 2.
  Snapshots() {
    Counting::Create(client_);
    counting_.PushTimes(client_, 1);
    old_ = Must(admin_.SaveSnapshot("old"));
    counting_.PushTimes(client_, 1);
  }

  Cluster cluster_{3};
  Client client_ = cluster_.Connect();
  Admin admin_{client_};
  const Counting counting_;
  v1::Manifest old_;
};

TEST_F(Snapshots, APushFromBeforeARestoreIsAbortedOnceAndAPullCatchesUp) {
  Client stale = cluster_.Connect();
  Client reader = cluster_.Connect();
  EXPECT_EQ(counting_.Count(stale), 2);
  EXPECT_EQ(counting_.Count(reader), 2);
  ASSERT_OK(admin_.Restore("old"));
  EXPECT_STATUS(counting_.Push(stale), Code::kAborted, "pull again");
  EXPECT_EQ(counting_.Count(reader), 1);
  EXPECT_OK(counting_.Push(reader));
  EXPECT_OK(counting_.Push(stale));
  EXPECT_EQ(counting_.Count(client_), 3);
}

TEST_F(Snapshots, QueuedPushesFromBeforeARestoreAreAllAborted) {
  Client stale = cluster_.Connect();
  EXPECT_EQ(counting_.Count(stale), 2);
  ASSERT_OK(admin_.Restore("old"));
  const Floats ones(Counting::kElements, 1);
  std::vector<std::future<absl::Status>> pushes(3);
  for (int shard = 0; shard < 3; ++shard) cluster_.Pause(shard);
  for (std::future<absl::Status>& push : pushes) push = stale.PushAsync({{"w", ones}});
  for (int shard = 0; shard < 3; ++shard) cluster_.Resume(shard);
  for (std::future<absl::Status>& push : pushes) EXPECT_STATUS(push.get(), Code::kAborted);
  EXPECT_EQ(counting_.Count(stale), 1);
}

TEST_F(Snapshots, ARestoreOfAPrefixLeavesOtherNamesAndJobsAlone) {
  Client neighbour = cluster_.Connect({.job = "other"});
  ASSERT_OK(neighbour.Create(Parameter("rows2", {1}, Floats{5}, SGD())));
  ASSERT_OK(client_.Create(
      {Parameter("rows2", {1}, Floats{5}, SGD()), Parameter("x", {1}, Floats{6}, SGD())}));
  EXPECT_STATUS(admin_.Restore("old", {.prefix = "z"}), Code::kNotFound, "starts with 'z'");
  EXPECT_STATUS(Admin(neighbour).Restore("old"), Code::kNotFound,
                "job 'other' has no snapshot 'old'");
  ASSERT_OK(admin_.Restore("old", {.prefix = "rows"}));
  EXPECT_THAT(Pulled(client_, "rows", counting_.ids()), Each(-1));
  EXPECT_EQ(Pulled(client_, "w")[0], -2);
  EXPECT_STATUS(client_.Describe("rows2"), Code::kNotFound);
  EXPECT_THAT(Pulled(client_, "x"), ElementsAre(6));
  EXPECT_THAT(Pulled(neighbour, "rows2"), ElementsAre(5));
}

TEST_F(Snapshots, ADamagedOrMissingPartIsNamedBeforeLiveStateChanges) {
  const v1::Manifest bad = Must(admin_.SaveSnapshot("bad"));
  counting_.PushTimes(client_, 1);
  const TemporaryDirectory directory;
  ASSERT_OK(admin_.CopySnapshot(bad, directory / "copy"));
  FlipByte(PartOf(cluster_, 2, bad));
  FlipByte(directory / "copy/part-0001");
  for (const std::string_view how : {"is damaged", "No such file"}) {
    EXPECT_STATUS(admin_.VerifySnapshot("bad"), Code::kDataLoss, PartOf(cluster_, 2, bad).string());
    EXPECT_STATUS(admin_.Restore("bad"), Code::kDataLoss, how);
    EXPECT_STATUS(admin_.RestoreFrom(directory / "copy"), Code::kDataLoss, "copy/part-0001");
    EXPECT_STATUS(Admin::VerifyDirectory(directory / "copy"), Code::kDataLoss, how);
    EXPECT_FALSE(admin_.CopySnapshot(bad, directory / "second").ok());
    EXPECT_EQ(counting_.Count(client_), 3);
    fs::remove(PartOf(cluster_, 2, bad));
    fs::remove(directory / "copy/part-0001");
  }
  ASSERT_OK(admin_.Restore("old"));
  EXPECT_EQ(counting_.Count(client_), 1);
}

TEST_F(Snapshots, APartOfAnotherSnapshotIsRefused) {
  const v1::Manifest other = Must(admin_.SaveSnapshot("other"));
  fs::copy_file(PartOf(cluster_, 1, other), PartOf(cluster_, 1, old_),
                fs::copy_options::overwrite_existing);
  EXPECT_STATUS(admin_.Restore("old"), Code::kDataLoss, "not the file that the manifest names");
}

TEST_F(Snapshots, ASaveThatCannotBeWrittenLeavesNothingBehind) {
  const rlimit small = {.rlim_cur = 100'000, .rlim_max = RLIM_INFINITY};
  ASSERT_EQ(prlimit(cluster_.pid(1), RLIMIT_FSIZE, &small, nullptr), 0);
  EXPECT_THAT(admin_.SaveSnapshot("new").status().message(), HasSubstr("shard 1"));
  EXPECT_THAT(Must(admin_.ListSnapshots()), SizeIs(1));
  for (int shard = 0; shard < 3; ++shard) {
    EXPECT_EQ(
        std::distance(fs::directory_iterator(cluster_.data_dir(shard) / "snapshots/default"), {}),
        1);
  }
  counting_.PushTimes(client_, 1);
  EXPECT_EQ(counting_.Count(client_), 3);
  EXPECT_OK(admin_.VerifySnapshot("old"));
}

TEST_F(Snapshots, AKillDuringASaveLeavesTheOlderSnapshot) {
  ASSERT_OK(client_.Create(Parameter("big", {100'000'000}, Constant(1), SGD())));
  Client impatient = cluster_.Connect({.timeout = absl::Milliseconds(500)});
  auto saved = std::async(std::launch::async, [&] { return Admin(impatient).SaveSnapshot("new"); });
  Await([&] { return cluster_.Status()[1].work_total() > 0; });
  cluster_.Kill(1);
  EXPECT_STATUS(saved.get(), Code::kDeadlineExceeded, "shard 1");
  cluster_.Start(1);
  cluster_.AwaitServing();
  EXPECT_THAT(Must(admin_.ListSnapshots()), SizeIs(1));
  ASSERT_OK(admin_.Restore("old"));
  Client fresh = cluster_.Connect();
  EXPECT_EQ(counting_.Count(fresh), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator(cluster_.data_dir(1) / "snapshots/default"), {}),
            1);
}

TEST_F(Snapshots, ANewRateStartsAtOneStepOnAllShardsAndIsSaved) {
  uint64_t last_old_step = 0;
  {
    const std::jthread trainer([&](const std::stop_token& stop) {
      Client own = cluster_.Connect();
      while (!stop.stop_requested()) counting_.PushTimes(own, 1);
    });
    Await([&] { return Must(client_.Describe("w")).step() > 10; });
    last_old_step = Must(admin_.SetLearningRate("w", 3));
    Await([&] { return Must(client_.Describe("w")).step() > last_old_step + 10; });
  }
  const uint64_t steps = Must(admin_.SaveSnapshot("new")).step();
  const auto expected = -static_cast<float>(last_old_step + (3 * (steps - last_old_step)));
  EXPECT_EQ(std::ranges::count(Pulled(client_, "w"), expected), Counting::kElements);

  ASSERT_OK(admin_.Restore("old"));
  EXPECT_FALSE(Must(client_.Describe("w")).has_lr());
  ASSERT_OK(admin_.Restore("new"));
  Counting::Create(client_);  // The new rate is no difference.
  counting_.PushTimes(client_, 1);
  EXPECT_EQ(std::ranges::count(Pulled(client_, "w"), expected - 3), Counting::kElements);
}

TEST_F(Snapshots, NamesAreCheckedAndNeverOverwritten) {
  EXPECT_STATUS(admin_.SaveSnapshot("../escape"), Code::kInvalidArgument, "no snapshot name");
  EXPECT_STATUS(admin_.SaveSnapshot("old"), Code::kAlreadyExists);
  ASSERT_OK(admin_.RemoveSnapshot("old"));
  EXPECT_TRUE(fs::exists(PartOf(cluster_, 0, old_))) << "a crash would still need it";
  ASSERT_OK(admin_.SaveSnapshot("old"));
  EXPECT_FALSE(fs::exists(PartOf(cluster_, 0, old_)));
}

TEST(Restoring, NeedsNoMemoryForBothStatesAndRefusesWhatCannotFit) {
  const TemporaryDirectory directory;
  const Cluster cluster(1, {"--max-memory=88MiB"});
  Client client = cluster.Connect();
  Admin admin(client);
  ASSERT_OK(client.Create(Parameter("w", {10'000'000}, Uniform(0, 1), SGD())));
  ASSERT_OK(admin.CopySnapshot(Must(admin.SaveSnapshot("s")), directory / "s"));
  EXPECT_OK(admin.Restore("s"));
  Client second = cluster.Connect({.job = "second"});
  ASSERT_OK(second.Create(Parameter("x", {1}, Floats{1}, SGD())));
  EXPECT_STATUS(Admin(second).RestoreFrom(directory / "s"), Code::kResourceExhausted,
                "--max-memory");
  EXPECT_THAT(Pulled(second, "x"), ElementsAre(1));
}

TEST(AutomaticSnapshots, AreSkippedWhenNothingChangedAndPruned) {
  const Cluster cluster(2, {"--snapshot-interval=10ms"});
  Client client = cluster.Connect();
  Client clock = cluster.Connect({.job = "clock"});
  const Floats one = {1};
  const auto step_and_await = [&](Client& trainer) {
    Must(trainer.Push("w", one));
    Await([&] {
      const std::vector<v1::Manifest> list = Must(Admin(trainer).ListSnapshots());
      return !list.empty() && list.back().step() == Must(trainer.Describe("w")).step();
    });
  };
  for (Client* trainer : {&client, &clock})
    ASSERT_OK(trainer->Create(Parameter("w", {1}, one, SGD())));
  ASSERT_OK(Admin(client).SaveSnapshot("named"));
  for (int i = 0; i < 6; ++i) step_and_await(client);
  // The named one, the last two, and the first, which is on its way to being an hour old.
  const std::vector<v1::Manifest> kept = Must(Admin(client).ListSnapshots());
  ASSERT_THAT(kept, SizeIs(4));
  for (int i = 0; i < 3; ++i) step_and_await(clock);
  EXPECT_EQ(Must(Admin(client).ListSnapshots()).back().id(), kept.back().id());
  EXPECT_EQ(std::distance(fs::directory_iterator(cluster.data_dir(1) / "snapshots/default"), {}),
            4);
}

}  // namespace
}  // namespace paramd::testing
