// Numbered pushes, cuts and claims, one message at a time.

#include <atomic>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/base/mutex.h"
#include "tests/support/matchers.h"
#include "tests/support/nodes.h"

namespace paramd::testing {
namespace {

class Cuts : public ::testing::Test {
 protected:
  Cuts() { nodes_.CreateCounter(); }

  absl::Status Send(uint32_t shard, const v1::PushRequest& push) {
    v1::Values reply;
    return nodes_.node(shard).Push({}, push, reply);
  }
  absl::Status Push(uint32_t shard, uint64_t sequence) {
    return Send(shard, nodes_.CountingPush(shard, 7, sequence));
  }
  uint64_t Step(uint32_t shard) {
    return Must(nodes_.Ask(&Node::Describe, "names: 't'", shard)).tensors(0).step();
  }

  Nodes nodes_{2, [](NodeOptions& options) {
                 options.cut.silence = absl::Milliseconds(20);
                 options.cut.hold = absl::Milliseconds(200);
                 options.claim = absl::Milliseconds(200);
               }};
};

TEST_F(Cuts, ARepeatIsAcknowledgedAndAGapRefused) {
  for (const uint64_t sequence : {1, 1, 2, 1, 2}) ASSERT_OK(Push(0, sequence));
  EXPECT_STATUS(Push(0, 4), Code::kFailedPrecondition, "the last whole one on this shard is 2");
  v1::PushRequest after_a_refusal = nodes_.CountingPush(0, 7, 4);
  after_a_refusal.set_skipped(1);
  ASSERT_OK(Send(0, after_a_refusal));
  EXPECT_THAT(Must(nodes_.Counts(0)), Each(3));
  EXPECT_EQ(Step(0), 3);
}

TEST_F(Cuts, PartsAreTakenInOrderAndSurviveAStop) {
  v1::PushRequest first = nodes_.CountingPush(0, 7, 1);
  first.set_more(true);
  v1::PushRequest second;
  second.set_trainer(7);
  second.set_sequence(1);
  second.set_part(1);
  EXPECT_STATUS(Send(0, second), Code::kFailedPrecondition, "has part 0 next");
  ASSERT_OK(Send(0, first));
  EXPECT_STATUS(Push(0, 2), Code::kFailedPrecondition, "out of order");

  ASSERT_OK(nodes_.Stop());
  ASSERT_OK(nodes_.Start());
  for (const v1::PushRequest& part : {first, second, second}) ASSERT_OK(Send(0, part));
  ASSERT_OK(Push(1, 1));
  EXPECT_THAT(Must(nodes_.Counts()), Each(1));
  EXPECT_EQ(Step(0), 1);
  EXPECT_EQ(Step(1), 1);
}

TEST_F(Cuts, ThePushOfASilentTrainerCountsEverywhereIsNamedAndCanStillFinish) {
  ASSERT_OK(Push(0, 1));
  const v1::Manifest manifest = Must(nodes_.Ask(&Node::SaveSnapshot, "name: 's'"));
  ASSERT_THAT(manifest.trainers(), SizeIs(1));
  EXPECT_TRUE(manifest.trainers(0).partial());
  EXPECT_EQ(Step(1), 1);
  EXPECT_THAT(Must(nodes_.Counts(1)), Each(0));

  ASSERT_OK(Push(1, 1));
  EXPECT_THAT(Must(nodes_.Counts()), Each(1));
  EXPECT_EQ(Step(1), 1);
  EXPECT_FALSE(Must(nodes_.Ask(&Node::SaveSnapshot, "name: 'later'")).trainers(0).partial());
}

TEST_F(Cuts, AHoldExpiresIfTheLeaderFallsSilent) {
  nodes_.drops = [](uint32_t /*shard*/, const v1::PeerRequest& request) {
    return request.has_drain() || request.has_act();
  };
  EXPECT_STATUS(nodes_.Ask(&Node::Digest, ""), Code::kUnavailable, "shard 1");
  ASSERT_OK(Push(1, 1));
  EXPECT_THAT(Must(nodes_.Counts(1)), Each(1));
}

TEST_F(Cuts, AShardThatMissesTheDecisionAsksTheLeader) {
  std::atomic<bool> missed = false;
  nodes_.drops = [&](uint32_t /*shard*/, const v1::PeerRequest& request) {
    return request.has_act() && !missed.exchange(true);
  };
  EXPECT_STATUS(nodes_.Ask(&Node::Set, "name: 't' lr: 5"), Code::kUnavailable);
  nodes_.Count(1);
  EXPECT_THAT(Must(nodes_.Counts()), Each(5));
  EXPECT_FALSE(Must(nodes_.Ask(&Node::GetCluster, "")).has_loss());
  nodes_.Drop();
}

TEST_F(Cuts, AShardThatStopsBeforeItCanActCatchesUpAtItsStart) {
  nodes_.Count(1);
  Must(nodes_.Ask(&Node::SaveSnapshot, "name: 's'"));
  nodes_.Count(1);
  nodes_.drops = [](uint32_t /*shard*/, const v1::PeerRequest& request) {
    return request.has_act() || request.has_join();
  };
  EXPECT_STATUS(nodes_.Ask(&Node::Restore, "name: 's'"), Code::kUnavailable);
  ASSERT_OK(nodes_.Stop());
  nodes_.drops = {};
  ASSERT_OK(nodes_.Start());
  EXPECT_THAT(Must(nodes_.Counts()), Each(1));
  EXPECT_FALSE(Must(nodes_.Ask(&Node::GetCluster, "")).has_loss());
}

TEST_F(Cuts, AShardThatRestartsBetweenAnyTwoStepsOfTheLeaderLosesNothing) {
  nodes_.Count(1);
  Must(nodes_.Ask(&Node::SaveSnapshot, "name: 's'"));
  // The leader's background work calls shard 1 too, so a restart may still be under way when the
  // test's own call returns. Setting the countdown waits for that.
  Mutex mu;
  bool restarting = false;
  int countdown = 0;
  const auto set_countdown = [&](int steps) {
    const MutexLock lock(mu);
    mu.Await([&] { return !restarting; });
    return std::exchange(countdown, steps);
  };
  nodes_.drops = [&](uint32_t shard, const v1::PeerRequest& /*request*/) {
    if (shard != 1) return false;
    {
      const MutexLock lock(mu);
      // The stop waits for the shard's own call to the leader, which must therefore not wait for
      // it.
      if (restarting) return true;
      if (countdown == 0) return false;
      if (--countdown > 0) return false;
      restarting = true;
    }
    nodes_.Replace(1);
    const MutexLock lock(mu);
    restarting = false;
    return false;
  };
  uint64_t pushes = 0;
  for (int work = 0; work < 3; ++work) {
    for (int steps = 1, left = 0; left == 0; ++steps) {
      SCOPED_TRACE(absl::StrCat("work ", work, ", step ", steps));
      // A push that only the leader has seen.
      ASSERT_OK(Push(0, ++pushes));
      if (work == 2) nodes_.Replace(1);  // So that the leader runs a rejoin cut.
      set_countdown(steps);
      const std::string create = absl::StrCat("definitions { dim: 1 name: 'n", pushes, "' }");
      (work == 0 ? nodes_.Ask(&Node::Create, create).status()
                 : nodes_.Ask(&Node::Digest, "").status())
          .IgnoreError();
      left = set_countdown(0);
      ASSERT_OK(nodes_.Ask(&Node::Create, create));
      ASSERT_OK(Push(1, pushes));
      ASSERT_THAT(Must(nodes_.Counts()), Each(1 + pushes));
      ASSERT_EQ(Step(1), 1 + pushes);
      ASSERT_FALSE(Must(nodes_.Ask(&Node::GetCluster, "")).has_loss());
    }
  }
  nodes_.Drop();
}

TEST_F(Cuts, ASaveThatIsResentAfterItsRemovalIsRefused) {
  Must(nodes_.Ask(&Node::SaveSnapshot, "name: 's' id: 5"));
  EXPECT_OK(nodes_.Ask(&Node::SaveSnapshot, "name: 's' id: 5"));
  Must(nodes_.Ask(&Node::SaveSnapshot, "name: 'newer'"));
  Must(nodes_.Ask(&Node::RemoveSnapshot, "name: 's'"));
  EXPECT_STATUS(nodes_.Ask(&Node::SaveSnapshot, "name: 's' id: 5"), Code::kAlreadyExists);
}

TEST_F(Cuts, ANameIsUnusableUntilItsBlocksAreInAndADeadCreatorsClaimLapses) {
  const std::string define = "definitions { name: 'w' shape: 1 } publish: true creator: ";
  const v1::CreateResponse::Result first = Must(nodes_.Ask(&Node::Create, define + "1")).results(0);
  EXPECT_EQ(first.outcome(), v1::CreateResponse::CLAIMED);
  EXPECT_STATUS(nodes_.Ask(&Node::Describe, "names: 'w'"), Code::kNotFound);

  absl::StatusOr<v1::CreateResponse> second;
  while (absl::IsUnavailable((second = nodes_.Ask(&Node::Create, define + "2")).status()))
    absl::SleepFor(absl::Milliseconds(10));
  const uint64_t generation = Must(second).results(0).tensor().generation();
  EXPECT_GT(generation, first.tensor().generation());
  const uint32_t holder = EqualRun(0, 2)[BlockSlot(HashName("w"), 0)] ? 0 : 1;
  const std::string upload = "kind: INITIAL values: 'abcd' pieces { generation: ";
  EXPECT_STATUS(
      nodes_.Ask(&Node::Push, absl::StrCat(upload, first.tensor().generation(), "}"), holder),
      Code::kAborted);
  ASSERT_OK(nodes_.Ask(&Node::Push, absl::StrCat(upload, generation, "}"), holder));
  EXPECT_EQ(Must(nodes_.Ask(&Node::Create, define + "2")).results(0).outcome(),
            v1::CreateResponse::CREATED);
  EXPECT_EQ(Must(nodes_.Ask(&Node::Pull, "pieces { name: 'w' }", holder)).values(), "abcd");
}

TEST_F(Cuts, AnOldCopyOfADataDirectoryCountsAsACrash) {
  nodes_.Count(1);
  ASSERT_OK(nodes_.Stop());
  const std::string old = nodes_.disk(1).Contents("/data/shutdown");
  ASSERT_OK(nodes_.Start());
  nodes_.Count(1);
  ASSERT_OK(nodes_.Stop());
  nodes_.disk(1).Overwrite("/data/shutdown", old);
  ASSERT_OK(nodes_.Start());
  EXPECT_THAT(Must(nodes_.Ask(&Node::GetCluster, "")).loss().description(), HasSubstr("shard 1"));
  EXPECT_EQ(Step(1), 2);
}

}  // namespace
}  // namespace paramd::testing
