// Synchronous rounds, on real daemons.

#include <chrono>
#include <csignal>

#include "client/admin.h"
#include "client/updater/config.h"
#include "client/updater/updater.h"
#include "tests/support/configs.h"
#include "tests/support/counting.h"
#include "tests/support/trainers.h"

namespace paramd::testing {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

v1::Mode ModeOf(std::string_view text) {
  return FromText<v1::Mode>(absl::StrCat("kind: SYNC ", text));
}

NewTensor Scalar(const std::string& name, v1::Mode mode) {
  return Parameter(name, {1}, Constant(0), SGD({.lr = 1})).In(std::move(mode));
}

// Least squares on a dense parameter of two blocks and on a table, so each gradient depends on the
// weights. A trainer's batch is a target and some ids.
class Regression {
 public:
  static constexpr size_t kSize = 300'000;
  static constexpr uint32_t kDim = 3;
  static constexpr int kSteps = 12;
  static constexpr uint32_t kTrainers = 4;

  // Steps on the mean over the batches of these ranks.
  static void Step(Client& client, int step, const std::vector<uint32_t>& ranks) {
    const Floats weights = Pulled(client, "w");
    const auto share = 1 / static_cast<float>(ranks.size());
    Floats gradient(kSize);
    std::vector<uint64_t> ids;
    for (const uint32_t rank : ranks) {
      const Floats target = RandomValues(kSize, (step * kTrainers) + rank);
      for (size_t i = 0; i < kSize; ++i) gradient[i] += share * (weights[i] - target[i]);
      for (const uint64_t id : Sequence(20, step, rank + 1)) ids.push_back(id);
    }
    Floats rows = Pulled(client, "t", ids);
    for (float& value : rows) value = share * (value - 1);
    Must(client.Push({{"w", gradient}, {"t", ids, rows}}));
  }

  static void Create(Client& client, const v1::Mode& mode) {
    Must(client.Create(
        {Parameter("w", {kSize}, Gaussian(0, 1), SGD({.lr = 0.1, .momentum = 0.9})).In(mode),
         EmbeddingTable("t", kDim, Adam({.lr = 0.1})).In(mode)}));
  }

  static Floats Weights(Client& client) {
    Floats all = Pulled(client, "w");
    for (const float value : Pulled(client, "t", Sequence(100))) all.push_back(value);
    return all;
  }

  static Floats TrainInSync(int shards) {
    const Cluster cluster(shards);
    RunTrainers(cluster, kTrainers, [](Client& client, uint32_t rank) {
      Create(client, Sync());
      for (int step = 0; step < kSteps; ++step) Step(client, step, {rank});
    });
    EXPECT_THAT(cluster.Steps("t"), Each(kSteps));
    Client client = cluster.Connect();
    return Weights(client);
  }
};

TEST(Sync, FourTrainersMatchOneOnTheCombinedBatchAndRunsMatchBitForBit) {
  const Cluster cluster(1);
  Client alone = cluster.Connect();
  Regression::Create(alone, {});
  for (int step = 0; step < Regression::kSteps; ++step) Regression::Step(alone, step, {0, 1, 2, 3});
  const Floats together = Regression::TrainInSync(3);
  EXPECT_THAT(together, Pointwise(FloatNear(1e-5), Regression::Weights(alone)));
  EXPECT_TRUE(SameBits(together, Regression::TrainInSync(3)));
  EXPECT_TRUE(SameBits(together, Regression::TrainInSync(2)));
}

TEST(Sync, ReducesByMeanSumOrSamplesBesideAnAsynchronousTable) {
  const Cluster cluster(2);
  RunTrainers(cluster, 2, [](Client& client, uint32_t rank) {
    v1::OptimizerConfig clipped = SGD({.lr = 1});
    clipped.set_clip_norm(5);
    Must(client.Create({Scalar("mean", Sync()), Scalar("sum", ModeOf("reduction: SUM")),
                        Scalar("weighted", ModeOf("reduction: BY_SAMPLES")), Scalar("half", Sync()),
                        Scalar("none", Sync()),
                        Parameter("clipped", {1}, Constant(0), clipped).In(Sync()),
                        EmbeddingTable("free", 1, SGD({.lr = 1}), Constant(0))}));
    const Floats gradient = {rank == 0 ? 4.F : 8.F};
    const std::vector<uint64_t> ids = {7};
    Floats mean(1);
    Version version;
    Output output("mean", mean);
    output.version = &version;
    Must(client.PushPull({{"mean", gradient},
                          {"sum", gradient},
                          {"weighted", gradient},
                          {"clipped", gradient},
                          {"free", ids, gradient},
                          Input::Absent("none"),
                          rank == 0 ? Input("half", gradient) : Input::Absent("half")},
                         {output}, {.samples = rank == 0 ? 3U : 1U}));
    EXPECT_THAT(mean, ElementsAre(-6));
    EXPECT_EQ(version.number, 1);
  });
  Client client = cluster.Connect();
  EXPECT_THAT(Pulled(client, "sum"), ElementsAre(-12));
  EXPECT_THAT(Pulled(client, "weighted"), ElementsAre(-5));
  EXPECT_THAT(Pulled(client, "half"), ElementsAre(-2));
  EXPECT_THAT(Pulled(client, "clipped"), ElementsAre(-4.5));
  EXPECT_THAT(Pulled(client, "free", {7}), ElementsAre(-12));
  EXPECT_THAT(cluster.Steps("free"), Each(2));
  EXPECT_THAT(cluster.Steps("none"), Each(0));
  EXPECT_EQ(Must(client.Describe("mean")).samples(), 4);
}

TEST(Sync, TrainersWithUnequalBatchesAllFinishAndTheMeanUsesTheRealCount) {
  const Cluster cluster(3);
  RunTrainers(cluster, 3, [](Client& client, uint32_t rank) {
    Must(client.Create(Scalar("w", Sync({.trainers = 3}))));
    for (int i = 0; i < (rank == 2 ? 97 : 100); ++i)
      Must(client.Push("w", Floats{rank == 2 ? 4.F : 1.F}));
  });
  Client client = cluster.Connect();
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(-((97 * 2) + 3)));
  EXPECT_THAT(cluster.Steps("w"), Each(100));
}

TEST(Sync, OthersGoOnWithoutAKilledOrPausedTrainerWhichCanRejoin) {
  const Cluster cluster(3);
  Client client = cluster.Connect();
  Counting::Create(client, ModeOf("trainers: 3 dead_seconds: 1"));
  std::vector<Process> trainers;
  for (const char* name : {"a", "b", "c"}) trainers.push_back(StartTrainer(cluster, name));
  const auto goes_on_with = [&](size_t members) {
    Await([&] { return CountMembers(cluster) == members; });
    const uint64_t step = cluster.Steps("w")[0];
    Await([&] { return cluster.Steps("w")[0] > step + 3; });
  };
  goes_on_with(3);
  trainers[2].Kill();
  goes_on_with(2);
  trainers[2] = StartTrainer(cluster, "c again");
  goes_on_with(3);
  trainers[0].Pause();
  goes_on_with(2);
  trainers[0].Resume();
  goes_on_with(3);
  for (Process& trainer : trainers) {
    trainer.Signal(SIGTERM);
    EXPECT_EQ(trainer.Wait(), 0);
  }
  const std::vector<uint64_t> steps = cluster.Steps("w");
  EXPECT_THAT(steps, Each(steps[0]));
  // Each of the two faults can leave some of one gradient out.
  EXPECT_THAT(Must(Counting().Counts(client)), Each(FloatNear(static_cast<float>(steps[0]), 1)));
  EXPECT_THAT(cluster.Log(0), HasSubstr("trainer 'c' is dropped"));
}

// Two members of "w", after their first round.
class Pair : public ::testing::Test {
 protected:
  void Start(std::string_view mode = "") {
    Must(first_.Create(Scalar("w", ModeOf(absl::StrCat("trainers: 2 ", mode)))));
    std::future<absl::Status> pushed = first_.PushAsync({{"w", one_}});
    Must(second_.Push("w", one_));
    Must(pushed.get());
  }

  Cluster cluster_{3};
  Client first_ = cluster_.Connect({.name = "first", .rank = 0});
  Client second_ = cluster_.Connect({.name = "second", .rank = 1});
  const Floats one_ = {1};
  const Floats three_ = {3};
};

TEST_F(Pair, AWaitingTrainerTiesNothingUpAndOutlastsManyKeepalivePeriods) {
  Start("dead_seconds: 1");
  std::future<absl::Status> pushed = first_.PushAsync({{"w", one_}});
  AwaitWaitFor(cluster_, "trainer 'second' (rank 1)");
  const v1::ShardStatus status = cluster_.Status()[0];
  ASSERT_THAT(status.trainers(), SizeIs(2));
  EXPECT_EQ(status.trainers(0).step(), 2);
  EXPECT_EQ(status.trainers(1).lag(), 1);
  EXPECT_THAT(Pulled(second_, "w"), ElementsAre(-1));
  EXPECT_OK(Admin(second_).SaveSnapshot("meanwhile"));
  // Only gRPC's own keepalive needs real time. The simulation has a trainer wait for minutes.
  EXPECT_EQ(pushed.wait_for(std::chrono::seconds(TestedTransport() == Transport::kGrpc ? 22 : 0)),
            std::future_status::timeout);
  EXPECT_EQ(CountMembers(cluster_), 2);
  EXPECT_OK(second_.Push("w", three_));
  EXPECT_OK(pushed.get());
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-3));
}

TEST_F(Pair, AnIdleMemberIsDroppedAfterItsLimit) {
  Start("idle_seconds: 1.5");
  EXPECT_OK(first_.Push("w", three_));
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-4));
  EXPECT_EQ(CountMembers(cluster_), 1);
}

TEST_F(Pair, APausedMemberIsNotWaitedForUntilItsNextPush) {
  Start("idle_seconds: 1e6");
  ASSERT_OK(second_.Pause());
  EXPECT_OK(first_.Push("w", one_));
  std::future<absl::Status> pushed = second_.PushAsync({{"w", three_}});
  AwaitWaitFor(cluster_, "first");
  EXPECT_OK(first_.Push("w", one_));
  EXPECT_OK(pushed.get());
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-4));
}

TEST_F(Pair, TheLastMemberComesBackFromAPauseWithoutAFirstRound) {
  Start("gather_seconds: 1e6");
  second_ = cluster_.Connect();
  ASSERT_OK(first_.Pause());
  EXPECT_OK(first_.Push("w", one_));
}

TEST_F(Pair, ATimeoutNamesTheTrainerAndThePushIsStillAppliedOnce) {
  Start();
  Client third = cluster_.Connect({.timeout = absl::Seconds(2)});
  const absl::Status status = third.Push("w", Floats{7});
  EXPECT_STATUS(status, Code::kDeadlineExceeded, "trainer 'first' (rank 0)");
  EXPECT_TRUE(Client::IsKept(status));
  std::future<absl::Status> pushed = first_.PushAsync({{"w", one_}});
  EXPECT_OK(second_.Push("w", one_));
  EXPECT_OK(pushed.get());
  EXPECT_OK(third.Flush());
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-4));
}

TEST_F(Pair, AQuorumClosesTheRoundAndTheLateTrainerIsTold) {
  Start("quorum: 1");
  EXPECT_OK(first_.Push("w", one_));
  std::vector<StaleGradient> stale;
  EXPECT_OK(second_.Push({{"w", three_}}, {.stale = &stale}));
  ASSERT_THAT(stale, SizeIs(1));
  EXPECT_EQ(stale[0].name, "w");
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-2));
  EXPECT_OK(second_.Push({{"w", three_}}, {.stale = &stale}));
  EXPECT_THAT(stale, IsEmpty());
  EXPECT_THAT(Pulled(first_, "w"), ElementsAre(-5));
  EXPECT_THAT(cluster_.Steps("w"), Each(3));
}

TEST_F(Pair, TrainersThatWaitForEachOtherAreFreed) {
  Start("idle_seconds: 1e6");
  Must(first_.Create(Scalar("v", ModeOf("trainers: 2 idle_seconds: 1e6"))));
  for (const bool crossed : {false, true}) {
    std::future<absl::Status> w = first_.PushAsync({{crossed ? "w" : "v", one_}});
    std::future<absl::Status> v = first_.PushAsync({{crossed ? "v" : "w", one_}});
    std::future<absl::Status> paused =
        std::async(std::launch::async, [&] { return crossed ? first_.Pause() : absl::OkStatus(); });
    EXPECT_OK(second_.Push("v", one_));
    EXPECT_OK(second_.Push("w", one_));
    if (crossed) Must(second_.Pause());
    EXPECT_OK(w.get());
    EXPECT_OK(v.get());
    EXPECT_OK(paused.get());
  }
}

TEST(Sync, TheFirstRoundWaitsForItsTrainersOnlySoLong) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  Must(client.Create(Scalar("w", ModeOf("trainers: 3 gather_seconds: 1"))));
  const Floats gradient = {2};
  std::future<absl::Status> pushed = client.PushAsync({{"w", gradient}});
  AwaitWaitFor(cluster, "2 more trainers");
  EXPECT_OK(pushed.get());
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(-2));
}

// The counting workload under SUM, with one gradient waiting in the second round.
class OpenRound : public ::testing::Test {
 protected:
  OpenRound() {
    Counting::Create(first_, ModeOf("trainers: 2 reduction: SUM"));
    waiting_ = std::async(std::launch::async, [&] {
      Must(counting_.Push(first_, {.record = "batch 1"}));
      return counting_.Push(first_, {.record = "batch 2"});
    });
    Must(counting_.Push(second_));
    AwaitWaitFor(cluster_, "(rank 1)");
    Must(Admin(second_).SaveSnapshot("open"));
  }

  Cluster cluster_{3};
  Client first_ = cluster_.Connect({.rank = 0});
  Client second_ = cluster_.Connect({.rank = 1});
  const Counting counting_;
  std::future<absl::Status> waiting_;
};

TEST_F(OpenRound, SurvivesARestartOfEveryShard) {
  for (int shard = 0; shard < 3; ++shard) cluster_.Stop(shard);
  for (int shard = 0; shard < 3; ++shard) cluster_.Start(shard);
  EXPECT_OK(counting_.Push(second_));
  EXPECT_OK(waiting_.get());
  EXPECT_EQ(counting_.Count(second_), 4);
  EXPECT_EQ(Must(first_.Record("w")), "batch 2");
  EXPECT_EQ(Must(second_.Record("w")), std::nullopt);
}

TEST_F(OpenRound, GoesOnAfterACrashThatItsTrainersAreToldOf) {
  cluster_.Kill(1);
  cluster_.Start(1);
  cluster_.AwaitServing();
  EXPECT_STATUS(counting_.Push(second_), Code::kDataLoss);
  EXPECT_OK(counting_.Push(second_));
  EXPECT_OK(waiting_.get());
  EXPECT_THAT(cluster_.Steps("w"), Each(2));
  EXPECT_EQ(std::ranges::max(Must(counting_.Counts(second_))), 4);
}

TEST_F(OpenRound, IsInTheSnapshotOnAnyShardCountUnlessItsRankPushesAgain) {
  const TemporaryDirectory directory;
  Must(Admin(second_).CopySnapshot(Must(Admin(second_).FindSnapshot("open")), directory / "copy"));
  Must(Admin(second_).Export(directory / "weights"));
  Must(second_.Pause());
  Must(waiting_.get());
  const Cluster other(2);
  for (const uint32_t first_rank : {0, 1}) {
    Client admin = other.Connect({.rank = 0});
    Must(Admin(admin).RestoreFrom(directory / "copy"));
    EXPECT_EQ(counting_.Count(admin), 2);
    EXPECT_EQ(Must(admin.Record("w")), "batch 1");
    RunTrainers(other, 2, [&](Client& /*unranked*/, uint32_t rank) {
      Client client = other.Connect({.rank = first_rank + rank});
      Must(counting_.Push(client));
    });
    EXPECT_EQ(counting_.Count(admin), first_rank == 0 ? 4 : 5);
    EXPECT_THAT(other.Steps("rows"), Each(2));
  }
}

TEST(Sync, ARoundThatCannotFitIsRefusedAndNothingSteps) {
  const Cluster cluster(1, {"--max-memory=64MiB"});
  Client client = cluster.Connect();
  EXPECT_STATUS(
      client.Create(Parameter("w", {1 << 20}, Constant(0), SGD()).In(Sync({.trainers = 8}))),
      Code::kResourceExhausted, "a round of");
  Must(client.Create(EmbeddingTable("t", 1024, SGD()).In(Sync())));
  const std::vector<uint64_t> ids = Sequence(8192);
  const absl::Status refusal = client.Push("t", ids, Floats(ids.size() * 1024, 1));
  EXPECT_STATUS(refusal, Code::kResourceExhausted, "--max-memory");
  EXPECT_FALSE(Client::WasApplied(refusal));
  EXPECT_THAT(cluster.Steps("t"), Each(0));
  EXPECT_EQ(Must(client.Describe("t")).rows(), 0);
  EXPECT_OK(client.Push("t", Sequence(1), Floats(1024, 1)));
}

TEST(Sync, AModeThatMakesNoSenseOrDiffersIsRefused) {
  const Cluster cluster(1);
  Client client = cluster.Connect();
  EXPECT_STATUS(client.Create(Scalar("w", Sync({.trainers = 2, .quorum = 3}))),
                Code::kInvalidArgument, "mode.quorum");
  EXPECT_STATUS(client.Create(Scalar("w", ModeOf("dead_seconds: 0"))), Code::kInvalidArgument,
                "mode.dead_seconds");
  EXPECT_STATUS(client.Create(Parameter("w", {1}, Constant(0), {}).In(Sync())),
                Code::kInvalidArgument, "needs an optimizer");
  Must(client.Create(Scalar("w", Sync())));
  EXPECT_STATUS(client.Create(Scalar("w", {})), Code::kAlreadyExists, "mode");
}

TEST(Sync, AnUpdaterSendsWordOfTheGradientsThatABatchLacks) {
  const Cluster cluster(2);
  RunTrainers(cluster, 2, [&](Client& /*client*/, uint32_t rank) {
    v1::UpdaterConfig config = Must(ParseUpdaterConfig(
        "optimizer { sgd { lr: 1 } } mode { kind: SYNC } trainers: 2 bucket_bytes: 1"));
    config.set_endpoint(cluster.address());
    Updater updater = Must(Updater::Open(config));
    Floats a(1);
    Floats b(1);
    Must(updater.AddParameter("a", {1}, a));
    Must(updater.AddParameter("b", {1}, b));
    Must(updater.Start());
    const Floats gradient = {2};
    Must(updater.Update(rank == 0 ? "a" : "b", gradient));
    Must(updater.FinishBatch());
    EXPECT_THAT((Floats{a[0], b[0]}), Each(-1));
  });
}

}  // namespace
}  // namespace paramd::testing
