// Snapshots whose saves, parts and restores meet a takeover or a faulty network.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/optimizers.h"
#include "gmock/gmock.h"
#include "tests/simulation/scenario.h"

namespace paramd::sim {
namespace {

using Fault = SimulatedDisk::Fault;

const ClusterPlan kPairAndSpare = {.shards = 1, .pool = 3};

// Has a spare take over that has all pushes, but whose fetches of snapshots have never started.
void TakeOverWithoutSnapshots(Scenario& s, Machine& primary) {
  s.cluster.on_peer_call = [](Machine& /*machine*/, const v1::PeerRequest& request) {
    if (request.has_fetch() && request.standby() != 0) Sleep(absl::InfiniteDuration());
  };
  const std::string first = s.cluster.Standby(0).address;
  s.cluster.Kill(s.cluster.Standby(0));
  s.Await([&] {
    const v1::Seat& seat = s.cluster.map().seats(0);
    return seat.stage() == v1::Seat::SYNCED && seat.standby().address() != first;
  });
  s.cluster.Kill(primary);
}

TEST(Snapshots, APartThatOnlyASpareHasIsFetched) {
  Scenario::Run(kPairAndSpare, [](Scenario& s) {
    s.Must(s.Count());
    s.Must(s.admin.SaveSnapshot("one"));
    Machine& first_standby = s.cluster.Standby(0);
    Machine& primary = s.cluster.Primary(0);
    TakeOverWithoutSnapshots(s, primary);
    s.Must(s.Count());
    // One of the two becomes the standby, so the other is a spare. Only that one keeps the part.
    s.Must(first_standby.disk.Remove("/data/snapshots"));
    s.cluster.on_peer_call = [](auto&&...) {};
    s.cluster.Start(first_standby);
    s.Await([&] { return s.cluster.map().seats(0).stage() == v1::Seat::READY; });
    s.cluster.Start(primary);
    s.AwaitWhole();
    s.Must(s.admin.Restore("one"));
    EXPECT_EQ(s.Counted(), 1);
  });
}

TEST(Snapshots, ARestoreWaitsForAPartThatTheNewPrimaryLacks) {
  Scenario::Run({.shards = 2, .pool = 4}, [](Scenario& s) {
    s.Must(s.Count());
    s.Must(s.admin.SaveSnapshot("one"));
    s.Must(s.Count());
    // The restore is decided. Then shard 1 goes to a standby that lacks the part, and the only
    // process that has it is down for a while.
    Machine& primary = s.cluster.Primary(1);
    Machine& standby = s.cluster.Standby(1);
    Notification decided;
    s.cluster.on_peer_call = [&](Machine& machine, const v1::PeerRequest& request) {
      if (&machine != &primary || !request.act().has_adopt() || decided.notified()) return;
      s.Must(standby.disk.Remove("/data/snapshots"));
      decided.Notify();
      s.cluster.Kill(primary);
    };
    const Task restart([&] {
      decided.Wait();
      Sleep(absl::Seconds(10));
      s.cluster.Start(primary);
    });
    s.Must(s.admin.Restore("one"));
    EXPECT_EQ(s.Counted(), 1);
  });
}

TEST(Snapshots, ASaveThatIsTriedAgainKeepsNoPartOfItsFirstCut) {
  Scenario::Run({.shards = 1, .pool = 2}, [](Scenario& s) {
    // The standby has the part, and the primary dies before it commits the snapshot.
    Machine& primary = s.cluster.Primary(0);
    Machine& standby = s.cluster.Standby(0);
    s.cluster.on_peer_call = [&](Machine& /*machine*/, const v1::PeerRequest& request) {
      if (request.fetch().manifests().empty() || !primary.is_up()) return;
      v1::PeerResponse response;
      s.Must(standby.daemon->node->HandlePeer({}, request, response));
      s.cluster.Kill(primary);
    };
    const uint64_t id = s.Must(s.admin.SaveSnapshot("twice")).id();
    // The dead primary has the first try's directory, which must not be taken for the snapshot's.
    const std::vector<std::string> kept = s.Must(primary.disk.List("/data/snapshots/default"));
    EXPECT_THAT(kept, ::testing::ElementsAre(::testing::Ne(absl::StrFormat("twice.%016x", id))));
    s.cluster.Start(primary);
    s.AwaitWhole();
    s.cluster.Kill(standby);
    s.Must(s.admin.VerifySnapshot("twice"));
  });
}

// A leader of the first release gave a snapshot the id of its request.
TEST(Snapshots, ASaveThatIsSentAgainIsKnownByEitherId) {
  Scenario::Run({.shards = 1}, [](Scenario& s) {
    const v1::Manifest saved = s.Must(s.admin.SaveSnapshot("once"));
    for (const uint64_t id : {saved.id(), saved.request_id()}) {
      v1::SnapshotRequest again;
      again.mutable_caller()->set_protocol(kProtocolVersion);
      again.set_name("once");
      again.set_id(id);
      v1::Manifest answer;
      s.Must(s.cluster.Primary(0).daemon->node->SaveSnapshot({}, again, answer));
      EXPECT_EQ(answer.id(), saved.id());
    }
  });
}

TEST(Snapshots, AStandbyThatCouldNotFetchTriesAgain) {
  Scenario::Run({.shards = 1, .pool = 2}, [](Scenario& s) {
    SimulatedDisk& disk = s.cluster.Standby(0).disk;
    disk.SetFault(Fault::kFull, "/data/snapshots");
    s.Must(s.Count());
    s.Must(s.admin.SaveSnapshot("one"));
    EXPECT_THAT(s.Problems(), ::testing::ElementsAre(v1::Problem::STANDBY_SNAPSHOTS));
    disk.SetFault(Fault::kNone);
    s.Await([&] { return s.Problems().empty(); });
    s.cluster.Kill(s.cluster.Primary(0));
    s.Must(s.admin.VerifySnapshot("one"));
  });
}

TEST(Snapshots, AStepOfACutThatComesTwiceIsTakenOnce) {
  Scenario::Run({.shards = 2}, [](Scenario& s) {
    s.Must(s.Count());
    std::vector<v1::PeerRequest> steps;
    s.cluster.on_peer_call = [&](Machine& machine, const v1::PeerRequest& request) {
      if (request.has_hold() || request.has_drain() || request.has_act()) steps.push_back(request);
      if (!request.has_finish()) return;
      for (const v1::PeerRequest& step : steps) {
        v1::PeerResponse response;
        EXPECT_FALSE(machine.daemon->node->HandlePeer({}, step, response).ok());
      }
    };
    s.Must(s.admin.SaveSnapshot("one"));
    EXPECT_EQ(steps.size(), 3);
    s.Must(s.admin.Restore("one"));
    EXPECT_EQ(s.Counted(), 1);
  });
}

TEST(Snapshots, ASaveCanStartWhileSlotsThatHaveMovedAreFreed) {
  Scenario::Run(
      {.shards = 2, .pool = 6},
      [](Scenario& s) {
        for (int table = 0; table < 8; ++table) {
          s.Must(s.client.Create(EmbeddingTable(absl::StrCat("u", table), 1, SGD())));
          s.Must(
              s.client.Push(absl::StrCat("u", table), s.ids, std::vector<float>(s.ids.size(), 1)));
        }
        const std::string digest = s.Must(s.admin.Digest());
        // A resize waits for the primaries to free them, and a standby may be later.
        Process& standby = s.cluster.Standby(1).daemon->process;
        s.cluster.on_peer_call = [&](Machine& /*machine*/, const v1::PeerRequest& request) {
          if (request.move().step() == v1::PeerRequest::Move::TIDY) s.scheduler.Pause(standby);
        };
        s.Must(s.admin.Resize(3));
        s.scheduler.After(absl::Milliseconds(5), [&] { s.scheduler.Resume(standby); });
        for (int digests = 0; digests < 5; ++digests) EXPECT_EQ(s.Must(s.admin.Digest()), digest);
      },
      /*seeds=*/10);
}

TEST(Snapshots, ADirectoryWhoseSyncHasFailedIsMadeDurableByTheNextTry) {
  testing::FakeFileSystem files;
  files.FailAfter(1);
  ASSERT_FALSE(MakeDirectories(files, "/ledger").ok());
  files.Mend();
  ASSERT_EQ(WriteMessageFile(files, "/ledger/1", RecordKind::kLedger, v1::Ledger()),
            absl::OkStatus());
  files.Reboot(testing::FakeFileSystem::Survivors::kNothing);
  EXPECT_TRUE(files.Exists("/ledger/1").value_or(false));
}

}  // namespace

}  // namespace paramd::sim
