// Jobs beside each other, and their rounds and rows, in virtual time.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "client/modes.h"
#include "client/optimizers.h"
#include "gmock/gmock.h"
#include "optimizer/config.h"
#include "tests/simulation/scenario.h"

namespace paramd::sim {
namespace {

TEST(Jobs, ARestoreDoesNotHoldUpAnotherJobsRounds) {
  Scenario::Run(
      {.shards = 2,
       .options = {.data_dir = "/data",
                   .disk_timeout = absl::Hours(1),
                   .max_memory_bytes = 1 << 30,
                   .snapshot_interval = absl::ZeroDuration()}},
      [](Scenario& s) {
        s.Must(s.admin.SaveSnapshot("slow"));
        const std::vector<float> one = {1};
        const NewTensor weight = Parameter("w", {1}, Constant(0), SGD({.lr = 1})).In(Sync());

        // Shard 1 loads the snapshot for as long as the test lasts.
        Notification loading;
        s.cluster.on_peer_call = [&](Machine& machine, const v1::PeerRequest& request) {
          if (!request.act().has_adopt()) return;
          machine.disk.SetFault(SimulatedDisk::Fault::kHung, "/data/snapshots");
          loading.Notify();
        };
        Process& doomed = s.scheduler.AddProcess("doomed", "doomed");
        Notification joined;
        s.scheduler.Spawn(doomed, [&] {
          Client trainer = s.Must(s.cluster.Connect({.job = "other", .rank = 1}));
          s.Must(trainer.Create(weight));
          s.Must(trainer.Push("w", one));
          joined.Notify();
          Sleep(absl::InfiniteDuration());
        });
        joined.Wait();
        const Future restored([&] { return s.admin.Restore("slow"); });
        loading.Wait();
        s.scheduler.Kill(doomed);

        // This trainer attaches, is let in, and goes on without the dead one, which takes two cuts.
        Client trainer =
            s.Must(s.cluster.Connect({.job = "other", .rank = 0, .timeout = absl::Seconds(30)}));
        s.Must(trainer.Create(weight));
        for (int step = 0; step < 3; ++step) s.Must(trainer.Push("w", one));
        EXPECT_FALSE(restored.WaitFor(absl::ZeroDuration()));
        s.cluster.Primary(1).disk.SetFault(SimulatedDisk::Fault::kNone);
        s.Must(restored.Get());
      });
}

TEST(Jobs, CutsDoNotOverlapOnAShardOfTheFirstRelease) {
  Scenario::Run({.shards = 2}, [](Scenario& s) {
    s.cluster.on_peer_reply = [](const v1::PeerRequest& request, v1::PeerResponse& response) {
      if (!request.has_report()) return;
      v1::PeerResponse::GetReflection()->MutableUnknownFields(&response)->DeleteByNumber(
          v1::ReportReply::kOverlapsFieldNumber);
    };
    // Such a shard refuses a step whose serial is below the highest that it has seen.
    uint64_t highest = 0;
    Notification draining;
    s.cluster.on_peer_call = [&](Machine& /*machine*/, const v1::PeerRequest& request) {
      if (!request.has_hold() && !request.has_drain() && !request.has_act() && !request.has_adopt())
        return;
      EXPECT_GE(request.serial(), highest);
      highest = std::max(highest, request.serial());
      if (!request.has_drain()) return;
      draining.Notify();
      Sleep(absl::Seconds(1));
    };
    Client other = s.Must(s.cluster.Connect({.job = "other"}));
    const Future digest([&] { return s.admin.Digest(); });
    draining.Wait();
    s.Must(other.Create(Parameter("w", {1}, Constant(0), SGD({.lr = 1}))));
    s.Must(digest.Get());
  });
}

TEST(Jobs, ALateCopyOfACallUndoesNothingThatHasComeSince) {
  Scenario::Run({.shards = 1}, [](Scenario& s) {
    const auto send = [&]<typename Request, typename Response>(
                          absl::Status (Node::*method)(const Call&, const Request&, Response&),
                          const std::string& text) {
      Request request;
      s.Must(ParseText(text, request));
      request.mutable_caller()->set_protocol(kProtocolVersion);
      Response response;
      s.Must((*s.cluster.Primary(0).daemon->node.*method)({}, request, response));
    };
    s.Must(s.admin.SaveSnapshot("s"));
    const auto first_calls = [&] {
      send(&Node::Restore, "id: 1 name: 's'");
      send(&Node::Alter, "id: 2 alterations { name: 't' expire_after: 0 }");
      send(&Node::Alter, "id: 3 alterations { name: 't' expire_after: 7 }");
      send(&Node::Set, "id: 4 name: 't' lr: 5");
    };
    first_calls();
    send(&Node::Restore, "id: 5 name: 's'");
    send(&Node::Alter, "id: 6 alterations { name: 't' expire_after: 9 }");
    send(&Node::Set, "id: 7 name: 't' lr: 2");
    EXPECT_EQ(s.Counted(), 0);
    s.Must(s.Count());

    first_calls();
    s.Must(s.Count());
    EXPECT_EQ(s.Counted(), 4);
    EXPECT_EQ(s.Must(s.client.Describe("t")).definition().expire_after(), 9);
  });
}

TEST(Jobs, AJobWithoutTensorsIsFreedAndCanStartAgain) {
  Scenario::Run({.shards = 2, .pool = 4}, [](Scenario& s) {
    const auto jobs_on = [&](uint32_t shard) {
      return s.Must(s.cluster.Primary(shard).daemon->node->Oversee({}, /*whole_cluster=*/false))
          .shards(0)
          .jobs_size();
    };
    s.Must(s.Count());
    s.Must(s.client.Remove("t"));
    EXPECT_EQ(jobs_on(0) + jobs_on(1), 0);
    s.cluster.Kill(s.cluster.Primary(1));
    s.Must(s.client.List());
    EXPECT_EQ(jobs_on(1), 0);
    s.Must(s.client.Create(EmbeddingTable("t", 1, SGD({.lr = 1}), Constant(0))));
    s.Must(s.Count());
    EXPECT_EQ(s.Counted(), 1);
  });
}

TEST(Jobs, ATrainerThatWaitsForAnotherIsNeverTakenForDead) {
  Scenario::Run({.shards = 2}, [](Scenario& s) {
    v1::Mode mode = Sync({.trainers = 2});
    mode.set_dead_seconds(1);
    mode.set_idle_seconds(1e6);
    s.Must(s.client.Create(Parameter("w", {1}, Constant(0), SGD({.lr = 1})).In(mode)));
    Client other = s.Must(s.cluster.Connect());
    const std::vector<float> one = {1};
    const Future pushed([&] {
      s.Must(other.Push("w", one));
      return other.Push("w", one);
    });
    s.Must(s.client.Push("w", one));
    EXPECT_FALSE(pushed.WaitFor(absl::Minutes(9)));
    s.Must(s.client.Push("w", one));
    s.Must(pushed.Get());
    EXPECT_EQ(s.Must(s.client.Describe("w")).step(), 2);
  });
}

TEST(Jobs, RowsThatHaveExpiredStaySoIfTheStepCountGoesBackDuringAResize) {
  Scenario::Run({.shards = 2, .pool = 2}, [](Scenario& s) {
    v1::Alteration expiring;
    expiring.set_name("t");
    expiring.set_expire_after(2);
    s.Must(s.client.Alter({expiring}));
    s.Must(s.Count());
    // No row of shard 1 is written again, so that shard does not free them by itself.
    const std::vector<uint64_t> id = {
        *std::ranges::find_if(s.ids, [](uint64_t id) { return EqualRun(0, 2).test(RowSlot(id)); })};
    const std::vector<float> one = {1};
    for (int step = 0; step < 2; ++step) s.Must(s.client.Push("t", id, one));

    // The rows are on their way to shard 0 when the count goes back.
    Notification sent;
    Notification rewound;
    s.cluster.on_peer_call = [&](Machine& /*machine*/, const v1::PeerRequest& request) {
      if (request.log_batch().events().empty()) return;
      sent.Notify();
      rewound.Wait();
    };
    Client other = s.Must(s.cluster.Connect());
    const Future resized([&] { return Admin(other).Resize(1); });
    sent.Wait();
    s.Must(s.client.AssignState("t", id, one, /*step=*/1));
    rewound.Notify();
    s.Must(resized.Get());
    EXPECT_EQ(std::ranges::count(s.Must(s.client.Contains("t", s.ids)), true), 1);
  });
}

}  // namespace

}  // namespace paramd::sim
