// Standbys, takeovers and etcd, in virtual time. A test can wait for minutes to see nothing happen.

#include <cstdint>

#include "absl/time/time.h"
#include "client/optimizers.h"
#include "gmock/gmock.h"
#include "tests/simulation/scenario.h"

namespace paramd::sim {
namespace {

using ::testing::HasSubstr;

const ClusterPlan kPair = {.shards = 1, .pool = 2};
constexpr absl::Duration kLong = absl::Minutes(10);

TEST(Failover, TrainingGoesOnWithoutEtcdAndNothingFailsOverAfterwards) {
  Scenario::Run(kPair, [](Scenario& s) {
    const uint64_t version = s.cluster.map().version();
    s.scheduler.Pause(s.cluster.etcd().process());
    Sleep(kLong);
    s.Must(s.Count());
    s.Must(s.admin.SaveSnapshot("meanwhile"));
    s.scheduler.Resume(s.cluster.etcd().process());
    Sleep(kLong);
    EXPECT_EQ(s.cluster.map().version(), version);
    s.cluster.Kill(s.cluster.Primary(0));
    s.Must(s.Count());
    EXPECT_EQ(s.Counted(), 2);
  });
}

TEST(Failover, AStandbyThatIsBehindDoesNotTakeOver) {
  Scenario::Run(kPair, [](Scenario& s) {
    Machine& primary = s.cluster.Primary(0);
    Process& standby = s.cluster.Standby(0).daemon->process;
    s.Must(s.Count());
    s.Must(s.admin.SaveSnapshot("first"));
    s.scheduler.Pause(standby);
    s.Must(s.Count());
    s.cluster.Kill(primary);
    s.scheduler.Resume(standby);
    Sleep(kLong);
    EXPECT_EQ(s.cluster.map().promotions(), 0);
    s.cluster.Start(primary);
    EXPECT_THAT(s.Count().message(), HasSubstr("went back to snapshot 'first'"));
    EXPECT_EQ(s.Counted(), 1);
  });
}

TEST(Failover, DataIsNeverGivenToAnotherCluster) {
  Scenario::Run({.shards = 1, .pool = 3}, [](Scenario& s) {
    s.Must(s.Count());
    Machine& primary = s.cluster.Primary(0);
    // The primary stops last, and the spare first, so that the shard is not handed over.
    Machine& standby = s.cluster.Standby(0);
    const auto stop = [&](Machine& machine) {
      s.cluster.Stop(machine);
      s.Must(s.cluster.AwaitExit(*machine.daemon));
    };
    for (Machine& machine : s.cluster.machines()) {
      if (&machine != &primary && &machine != &standby) stop(machine);
    }
    stop(standby);
    stop(primary);
    const uint64_t old_cluster = s.cluster.map().cluster();
    const bool stored = s.Must(primary.disk.Exists("/data/shutdown"));
    s.cluster.etcd().Wipe();
    for (Machine& machine : s.cluster.machines()) s.cluster.Start(machine);
    Sleep(kLong);
    // The spare had no data, and has formed a new cluster by itself.
    EXPECT_NE(s.cluster.map().cluster(), old_cluster);
    EXPECT_FALSE(s.cluster.map().seats(0).has_standby());
    EXPECT_TRUE(stored && s.Must(primary.disk.Exists("/data/shutdown")));
  });
}

TEST(Failover, AStandbyGetsAllOfATensorThatIsAlteredWhileItIsSeeded) {
  Scenario::Run(
      kPair,
      [](Scenario& s) {
        // The copy of this one comes first, and takes several batches.
        s.Must(s.client.Create(Parameter("large", {3'000'000}, Constant(1), SGD())));
        s.Must(s.Count());
        Machine& standby = s.cluster.Standby(0);
        s.cluster.Kill(standby);
        s.Await([&] { return !s.cluster.map().seats(0).has_standby(); });

        Notification seeding;
        Notification altered;
        s.cluster.on_peer_call = [&](Machine& /*machine*/, const v1::PeerRequest& request) {
          if (request.log_batch().events().empty()) return;
          seeding.Notify();
          altered.Wait();
        };
        s.cluster.Start(standby);
        seeding.Wait();
        v1::Alteration alteration;
        alteration.set_name("t");
        *alteration.mutable_optimizer() = SGD({.lr = 1, .momentum = 0.5});
        s.Must(s.client.Alter({alteration}));
        altered.Notify();

        s.AwaitWhole();
        s.cluster.Kill(s.cluster.Primary(0));
        EXPECT_EQ(s.Counted(), 1);
      },
      /*seeds=*/1);
}

TEST(Failover, NoPageIsSeededWhileTheShardIsHalfWayThroughAnAlteration) {
  Scenario::Run({.shards = 2, .pool = 4}, [](Scenario& s) {
    s.Must(s.client.Create(Parameter("large", {6'000'000}, Constant(1), SGD())));
    s.Must(s.Count());
    Machine& primary = s.cluster.Primary(1);
    Machine& standby = s.cluster.Standby(1);
    s.cluster.Kill(standby);
    s.Await([&] { return !s.cluster.map().seats(1).has_standby(); });

    // The seeding goes on once the primary is writing the ledger, which takes it a second.
    Notification seeding;
    Notification altering;
    s.cluster.on_peer_call = [&](Machine& machine, const v1::PeerRequest& request) {
      if (&machine == &primary && request.act().has_adopt() && !altering.notified()) {
        primary.disk.SetFault(SimulatedDisk::Fault::kHung);
        altering.Notify();
      }
      if (&machine != &standby || request.log_batch().events().empty()) return;
      seeding.Notify();
      altering.Wait();
    };
    s.cluster.Start(standby);
    seeding.Wait();
    v1::Alteration alteration;
    alteration.set_name("t");
    *alteration.mutable_optimizer() = SGD({.lr = 1, .momentum = 0.5});
    const Future altered([&] { return s.client.Alter({alteration}); });
    altering.Wait();
    Sleep(absl::Seconds(1));
    primary.disk.SetFault(SimulatedDisk::Fault::kNone);
    s.Must(altered.Get());

    s.AwaitWhole();
    s.cluster.Kill(primary);
    EXPECT_EQ(s.Counted(), 1);
  });
}

// Shards whose versions differed would take every gradient for stale.
TEST(Failover, VersionsAgreeAfterACrashEvenIfTheLeadersClockHasGoneBack) {
  Scenario::Run({.shards = 2}, [](Scenario& s) {
    s.Must(s.admin.SaveSnapshot("s"));
    for (int push = 0; push < 5; ++push) s.Must(s.Count());
    const uint64_t before = s.Must(s.client.Describe("t")).version();
    s.cluster.Primary(0).daemon->process.wall_offset -= absl::Hours(1);
    Machine& crashed = s.cluster.Primary(1);
    s.cluster.Kill(crashed);
    s.cluster.Start(crashed);
    s.AwaitWhole();
    EXPECT_TRUE(absl::IsDataLoss(s.Count()));
    EXPECT_GT(s.Must(s.client.Describe("t")).version(), before + 1);
  });
}

TEST(Failover, AStandbyThatCannotWriteItsLedgerKeepsTheOneThatItHas) {
  Scenario::Run(kPair, [](Scenario& s) {
    s.Must(s.admin.SaveSnapshot("s"));
    Machine& standby = s.cluster.Standby(0);
    s.cluster.Kill(standby);
    s.Await([&] { return !s.cluster.map().seats(0).has_standby(); });
    standby.disk.SetFault(SimulatedDisk::Fault::kFull, "/data/ledger");
    s.cluster.Start(standby);
    Sleep(absl::Seconds(10));
    EXPECT_FALSE(s.Must(standby.disk.List("/data/ledger")).empty());
  });
}

TEST(Failover, AShardThatHasWaitedForTheLeaderEndsThatProblem) {
  Scenario::Run({.shards = 3}, [](Scenario& s) {
    for (int stops = 0; stops < 20; ++stops) {
      Machine& machine = s.scheduler.Pick(s.cluster.machines());
      Machine& other = s.scheduler.Pick(s.cluster.machines());
      for (Machine* stopped : {&machine, &other}) s.cluster.Stop(*stopped);
      for (Machine* stopped : {&machine, &other}) s.Must(s.cluster.AwaitExit(*stopped->daemon));
      s.cluster.Start(machine);
      Sleep(s.scheduler.Between(absl::Seconds(1), absl::Seconds(2)));
      s.cluster.Start(other);
      // The saves keep cuts under way at the moment when a shard looks whether it still waits.
      for (int save = 0; save < 10; ++save)
        s.Must(s.admin.SaveSnapshot("latest", /*replace=*/true));
      s.Await([&] { return s.Problems().empty(); });
    }
  });
}

}  // namespace

}  // namespace paramd::sim
