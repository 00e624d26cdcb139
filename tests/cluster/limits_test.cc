// Quotas, tables that do not grow for ever, and trainers that are forgotten, on real daemons.

#include <map>

#include "client/admin.h"
#include "proto/net/network.h"
#include "tests/support/configs.h"
#include "tests/support/counting.h"
#include "tests/support/trainers.h"

namespace paramd::testing {
namespace {

NewTensor Table(uint32_t dim, uint32_t admit_after, uint64_t expire_after) {
  NewTensor table = EmbeddingTable("t", dim, SGD({.lr = 1}), Constant(0));
  table.definition.set_admit_after(admit_after);
  table.definition.set_expire_after(expire_after);
  return table;
}

TEST(Quota, AJobThatFillsItsOwnLeavesTheOthersAlone) {
  const Cluster cluster(1, {"--max-memory=128MiB", "--quota=greedy=8MiB"});
  Client greedy = cluster.Connect({.job = "greedy"});
  Must(greedy.Create(Table(256, 0, 0)));
  const std::vector<uint64_t> ids = Sequence(50'000);
  EXPECT_STATUS(greedy.Push("t", ids, Floats(ids.size() * 256, 1)), Code::kResourceExhausted,
                "new rows");
  EXPECT_STATUS(greedy.Create(Parameter("w", {1 << 20}, Constant(0), SGD())),
                Code::kResourceExhausted, "its --quota");
  EXPECT_LE(Must(greedy.Describe("t")).bytes(), 8 << 20);
  EXPECT_OK(Admin(greedy).SaveSnapshot("full"));
  EXPECT_OK(Admin(greedy).Restore("full"));
  EXPECT_OK(cluster.Connect().Create(Parameter("w", {8 << 20}, Constant(0), SGD())));
  absl::Status saved;
  for (int i = 0; i < 32; ++i) saved.Update(Admin(greedy).SaveSnapshot(absl::StrCat(i)).status());
  EXPECT_STATUS(saved, Code::kResourceExhausted, "32 named snapshots");
  std::vector<NewTensor> many;
  many.reserve(kMaxTensors / 2);
  for (int i = 0; i < kMaxTensors / 2; ++i)
    many.push_back(Parameter(absl::StrCat(i), {0}, Constant(0), {}));
  EXPECT_STATUS(greedy.Create(many), Code::kResourceExhausted, "a job with a quota");
}

// Too simple to be wrong: it never frees anything.
class Model {
 public:
  Model(uint32_t admit_after, uint64_t expire_after)
      : admit_after_(admit_after), expire_after_(expire_after) {}

  float Read(uint64_t id) { return Live(rows_[id]).value; }

  void Push(const std::vector<uint64_t>& ids) {
    for (const uint64_t id : std::set(ids.begin(), ids.end())) {
      Cell& row = Live(rows_[id]);
      if (Cell& count = Live(counts_[id]); row.value == 0) {
        count = {count.value + 1, steps_ + 1};
        if (count.value < static_cast<float>(admit_after_)) continue;
        count = {};
      }
      row = {row.value - static_cast<float>(std::ranges::count(ids, id)), steps_ + 1};
    }
    ++steps_;
  }

 private:
  struct Cell {
    float value = 0;
    uint64_t written = 0;
  };

  Cell& Live(Cell& cell) const {
    return expire_after_ > 0 && steps_ - cell.written >= expire_after_ ? cell = {} : cell;
  }

  const uint32_t admit_after_;
  const uint64_t expire_after_;
  std::map<uint64_t, Cell> rows_;
  std::map<uint64_t, Cell> counts_;
  uint64_t steps_ = 0;
};

TEST(Tables, AdmitAndExpireAsAModelDoesThroughARestoreOntoOtherShards) {
  for (const auto& [admit_after, expire_after] :
       {std::pair(3U, 0U), std::pair(0U, 7U), std::pair(2U, 9U)}) {
    SCOPED_TRACE(absl::StrCat(admit_after, " ", expire_after));
    const Cluster one(1);
    const Cluster three(3);
    Client steady = one.Connect();
    Client moved = three.Connect();
    Must(steady.Create(Table(1, admit_after, expire_after)));
    Model model(admit_after, expire_after);
    std::mt19937_64 random(admit_after);
    const std::vector<uint64_t> all = Sequence(6000);
    for (int step = 0; step < 120; ++step) {
      std::vector<uint64_t> ids(random() % 900);
      for (uint64_t& id : ids) id = random() % all.size();
      model.Push(ids);
      Must(steady.Push("t", ids, Floats(ids.size(), 1)));
      if (step > 50) Must(moved.Push("t", ids, Floats(ids.size(), 1)));
      if (step == 50) {
        const TemporaryDirectory directory;
        Must(Admin(steady).CopySnapshot(Must(Admin(steady).SaveSnapshot("half")),
                                        directory / "copy"));
        Must(Admin(moved).RestoreFrom(directory / "copy"));
      }
      Floats expected(all.size());
      std::ranges::transform(all, expected.begin(), [&](uint64_t id) { return model.Read(id); });
      ASSERT_EQ(Pulled(step >= 50 ? moved : steady, "t", all), expected) << "step " << step;
    }
    EXPECT_EQ(Must(Admin(moved).Digest()), Must(Admin(steady).Digest()));
  }
}

TEST(Tables, ReuseTheMemoryOfExpiredRows) {
  const Cluster cluster(1, {"--max-memory=72MiB"});
  Client client = cluster.Connect();
  Must(client.Create(Table(16, 2, 4)));
  const Floats ones(size_t{10'000} * 16, 1);
  uint64_t settled = 0;
  // Without expiry, the rows would take 100 MiB.
  for (uint64_t step = 0; step < 300; ++step) {
    Must(client.Push("t", Sequence(10'000, step * 5000), ones));
    if (step == 100) settled = Must(client.Describe("t")).bytes();
  }
  EXPECT_LE(Must(client.Describe("t")).bytes(), settled * 5 / 4);
  EXPECT_THAT(Pulled(client, "t", {299 * 5000}), Each(-1));
}

class Forgetting : public ::testing::Test {
 protected:
  Forgetting() { Must(idle_.Create(Parameter("w", {1}, Constant(0), SGD({.lr = 1})))); }

  void Crowd(int trainers) {
    for (int i = 0; i < trainers; ++i) Must(cluster_.Connect().Push("w", Floats{0}));
    Await([&] { return cluster_.Status()[0].trainers_size() <= 64; });
  }

  Cluster cluster_{2, {"--max-connections=64"}};
  Client idle_ = cluster_.Connect();
};

TEST_F(Forgetting, AnIdleClientGoesOnAsANewTrainerAlsoAfterARestart) {
  Must(idle_.Push("w", Floats{1}));
  const uint64_t before = idle_.trainer_id();
  Crowd(200);
  cluster_.Stop(1);
  cluster_.Start(1);
  Pulled(idle_, "w");
  EXPECT_OK(idle_.Push("w", Floats{1}));
  EXPECT_NE(idle_.trainer_id(), before);
  EXPECT_THAT(Pulled(idle_, "w"), ElementsAre(-2));
  EXPECT_THAT(cluster_.Steps("w"), Each(202));
  EXPECT_LE(Must(Admin(idle_).SaveSnapshot("few")).trainers_size(), 65);
}

TEST_F(Forgetting, ARepeatFromAForgottenTrainerIsRefusedRatherThanApplied) {
  const auto push = [&](std::string_view text) {
    absl::Status status;
    v1::Values reply;
    for (int shard = 0; shard < 2; ++shard) {
      status.Update(
          Network::Grpc()
              .Dial(cluster_.address(shard))
              ->Call("Paramd/Push",
                     FromText<v1::PushRequest>(absl::StrCat("steps { name: 'w' } ", text)),
                     absl::InfiniteFuture(), reply));
    }
    return status;
  };
  const std::array repeats = {"trainer: 1 sequence: 1 caller { horizon: 0 }",
                              "trainer: 2 sequence: 2"};
  for (const char* text : repeats) ASSERT_OK(push(text));
  Crowd(100);
  for (const char* text : repeats) EXPECT_STATUS(push(text), Code::kOutOfRange, "forgotten");
  EXPECT_THAT(cluster_.Steps("w"), Each(102));
}

TEST_F(Forgetting, AKeptPushIsNotSentAgainAndTheClientSaysSo) {
  Client late = cluster_.Connect({.timeout = absl::Seconds(1)});
  Must(late.Push("w", Floats{1}));
  cluster_.Pause(1);
  EXPECT_STATUS(late.Push("w", Floats{1}), Code::kDeadlineExceeded);
  cluster_.Resume(1);
  Crowd(100);
  EXPECT_STATUS(late.Flush(), Code::kFailedPrecondition, "forgotten");
  EXPECT_OK(late.Push("w", Floats{1}));
  EXPECT_THAT(cluster_.Steps("w"), Each(103));
}

}  // namespace
}  // namespace paramd::testing
