// Bounded staleness, stale pushes, versions and local steps, on real daemons.

#include "absl/time/clock.h"
#include "client/admin.h"
#include "client/updater/config.h"
#include "client/updater/updater.h"
#include "proto/net/network.h"
#include "tests/support/configs.h"
#include "tests/support/counting.h"
#include "tests/support/trainers.h"

namespace paramd::testing {
namespace {

// Each trainer counts its pushes in an element of its own, in each of four blocks, so every read
// records how many pushes of each other trainer it has seen on every shard.
TEST(Bounded, NoReadInARecordedHistoryIsStalerThanTheBound) {
  constexpr uint32_t kTrainers = 4;
  constexpr int kBound = 2;
  constexpr int kPushes = 60;
  constexpr size_t kBlock = kBlockBytes / sizeof(float);
  const Cluster cluster(3);
  std::array<std::vector<int>, kTrainers> history;
  RunTrainers(cluster, kTrainers, [&](Client& client, uint32_t rank) {
    Must(client.Create(
        Parameter("w", {4, kBlock}, Constant(0), SGD({.lr = 1})).In(Bounded(kBound))));
    Floats gradient(4 * kBlock);
    Floats weights(gradient.size());
    for (size_t block = 0; block < 4; ++block) gradient[(block * kBlock) + rank] = -1;
    std::mt19937 random(rank);
    for (int clock = 1; clock <= kPushes; ++clock) {
      if (rank == static_cast<uint32_t>(clock / 20))
        absl::SleepFor(absl::Milliseconds(random() % 60));
      Must(client.PushPull({{"w", gradient}}, {{"w", weights}}));
      int behind = 0;
      for (size_t i = 0; i < size_t{4} * kTrainers; ++i)
        behind = std::max(
            behind, clock - static_cast<int>(weights[(i / kTrainers * kBlock) + (i % kTrainers)]));
      history[rank].push_back(behind);
    }
  });
  int worst = 0;
  for (const std::vector<int>& reads : history) worst = std::max(worst, std::ranges::max(reads));
  EXPECT_EQ(worst, kBound);
  EXPECT_THAT(cluster.Steps("w"), Each(kTrainers * kPushes));
}

TEST(Bounded, TheFastestWaitsAndStatusShowsTheLag) {
  const Cluster cluster(2);
  Client fast = cluster.Connect({.rank = 0});
  Client slow = cluster.Connect({.name = "slow", .rank = 1});
  Counting::Create(fast, Bounded(3, 2));
  const Counting counting;
  std::future<void> running = std::async(std::launch::async, [&] { counting.PushTimes(fast, 10); });
  Must(counting.Push(slow));
  AwaitWaitFor(cluster, "slow");
  EXPECT_EQ(cluster.Status()[0].trainers(1).lag(), 4);
  Must(slow.Pause());
  running.get();
  EXPECT_EQ(counting.Count(slow), 11);
}

TEST(Async, AStalePushIsDroppedOrDampedOnEveryShardAlikeAndItsTrainerIsTold) {
  for (const v1::Mode::OnStale action : {v1::Mode::DROP, v1::Mode::DAMP}) {
    const Cluster cluster(3);
    Client fresh = cluster.Connect();
    Client behind = cluster.Connect();
    Counting::Create(fresh, Async(1, action));
    const Counting counting;
    EXPECT_EQ(counting.Count(behind), 0);
    counting.PushTimes(fresh, 3);
    std::vector<StaleGradient> stale;
    EXPECT_OK(counting.Push(behind, {.stale = &stale}));
    const double damping = action == v1::Mode::DROP ? 0 : 0.5;
    ASSERT_THAT(stale, SizeIs(2));
    EXPECT_EQ(stale[0].staleness, 3);
    EXPECT_EQ(stale[0].damping, damping);
    EXPECT_THAT(Must(counting.Counts(behind)), Each(3 + damping));
    EXPECT_THAT(cluster.Steps("w"), Each(action == v1::Mode::DROP ? 3 : 4));
    EXPECT_OK(counting.Push(behind, {.stale = &stale}));
    EXPECT_THAT(stale, IsEmpty());
  }
}

TEST(Async, RacingTrainersNeverSplitADroppedPush) {
  const Cluster cluster(3);
  const Counting counting;
  RunTrainers(cluster, 4, [&](Client& client, uint32_t /*rank*/) {
    Counting::Create(client, Async(1));
    for (int i = 0; i < 40; ++i) {
      Must(counting.Counts(client));
      Must(counting.Push(client));
    }
  });
  Client client = cluster.Connect();
  const std::vector<uint64_t> steps = cluster.Steps("w");
  EXPECT_THAT(steps, Each(steps[0]));
  EXPECT_THAT(Pulled(client, "w"), Each(-static_cast<float>(steps[0])));
}

class Versions : public ::testing::Test {
 protected:
  Versions() { Counting::Create(client_); }

  Version Read(uint64_t at_least = 0, std::optional<Version> have = std::nullopt) {
    Version version;
    Output output("w", weights_);
    output.at_least = at_least;
    output.have = have;
    output.version = &version;
    Must(client_.Pull({output}));
    return version;
  }

  Cluster cluster_{3};
  Client client_ = cluster_.Connect();
  const Counting counting_;
  Floats weights_ = Floats(Counting::kElements);
};

TEST_F(Versions, APullWaitsForALeastVersion) {
  std::future<Version> read = std::async(std::launch::async, [&] { return Read(3); });
  Client other = cluster_.Connect({.timeout = absl::Seconds(2)});
  counting_.PushTimes(other, 2);
  Floats unused(Counting::kElements);
  Output output("w", unused);
  output.at_least = 3;
  EXPECT_STATUS(other.Pull({output}), Code::kDeadlineExceeded, "is at version 2, and not yet at 3");
  counting_.PushTimes(other, 1);
  EXPECT_EQ(read.get().number, 3);
  EXPECT_THAT(weights_, Each(-3));
}

TEST_F(Versions, WeightsThatTheCallerHasAreNotSent) {
  const Version first = Read();
  std::ranges::fill(weights_, 42);
  EXPECT_EQ(Read(0, first), first);
  EXPECT_THAT(weights_, Each(42));
  counting_.PushTimes(client_, 1);
  EXPECT_EQ(Read(0, first).number, 1);
  EXPECT_THAT(weights_, Each(-1));
  Must(client_.Remove("w"));
  Counting::Create(client_);
  EXPECT_EQ(Read(0, first).number, first.number);
  EXPECT_THAT(weights_, Each(0));
}

TEST_F(Versions, NoneComesUpTwiceThroughAssignmentsRestoresAndCrashes) {
  uint64_t last = 0;
  const auto expect_newer = [&] {
    const uint64_t before = std::exchange(last, Read().number);
    EXPECT_GT(last, before);
  };
  Must(Admin(client_).SaveSnapshot("zero"));
  counting_.PushTimes(client_, 2);
  expect_newer();
  Must(client_.Assign("w", weights_));
  expect_newer();
  cluster_.Stop(1);
  cluster_.Start(1);
  EXPECT_EQ(Read().number, last);
  Must(Admin(client_).Restore("zero"));
  expect_newer();
  Must(Admin(client_).Restore("zero", {.shard = 2}));
  expect_newer();
  for (int shard = 0; shard < 3; ++shard) cluster_.Kill(shard);
  for (int shard = 0; shard < 3; ++shard) cluster_.Start(shard);
  client_ = cluster_.Connect();
  expect_newer();
}

TEST_F(Versions, APushWhoseTrainerHasDiedHoldsNoVersionBack) {
  v1::PushRequest half =
      FromText<v1::PushRequest>("trainer: 1 sequence: 1 more: true steps { name: 'w' }");
  v1::Values reply;
  for (int shard = 0; shard < 3; ++shard)
    Must(Network::Grpc()
             .Dial(cluster_.address(shard))
             ->Call("Paramd/Push", half, absl::InfiniteFuture(), reply));
  EXPECT_EQ(Read(1).number, 1);
  half.set_part(1);
  Must(Network::Grpc()
           .Dial(cluster_.address(0))
           ->Call("Paramd/Push", half, absl::InfiniteFuture(), reply));
  EXPECT_EQ(Must(client_.Describe("w")).version(), 1);
}

// An updater whose every batch takes 1 from its one weight.
struct LocalTrainer {
  LocalTrainer(const Cluster& cluster, std::string_view local_steps)
      : updater(Must(Updater::Open(Must(ParseUpdaterConfig(
            absl::StrCat("optimizer { sgd { lr: 1 } } endpoint: '", cluster.address(),
                         "' local_steps {", local_steps, "}")))))) {
    Must(updater.AddParameter("w", {1}, weights));
    Must(updater.AddTable("t", 1, Constant(0)));
    Must(updater.Start());
  }

  float Train(int batches) {
    const Floats one = {1};
    const std::vector<uint64_t> ids = {5};
    for (int i = 0; i < batches; ++i) {
      Must(updater.Update("w", one));
      Must(updater.Update("t", ids, one));
      Must(updater.FinishBatch());
    }
    return weights[0];
  }

  Floats weights = {0};
  Updater updater;
};

TEST(LocalSteps, DeltaSyncAddsEachTrainersChangeAndReturnsTheSum) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  LocalTrainer a(cluster, "every: 3");
  LocalTrainer b(cluster, "every: 3");
  EXPECT_EQ(a.Train(2), -2);
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(0));
  EXPECT_THAT(Pulled(client, "t", {5}), ElementsAre(-2));
  EXPECT_EQ(b.Train(3), -3);
  EXPECT_EQ(a.Train(1), -6);
  EXPECT_EQ(b.Train(1), -4);
  ASSERT_OK(b.updater.Pause());
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(-7));
}

TEST(LocalSteps, ElasticAveragingMovesEachTowardsTheOther) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  LocalTrainer a(cluster, "every: 4 elastic: 0.25");
  EXPECT_EQ(a.Train(4), -3);
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(-1));
  EXPECT_EQ(a.Train(4), -5.5);
  EXPECT_THAT(Pulled(client, "w"), ElementsAre(-2.5));
}

}  // namespace
}  // namespace paramd::testing
