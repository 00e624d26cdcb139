// Creating, pushing and pulling, through real daemons.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/support/cluster.h"
#include "tests/support/counting.h"
#include "tests/support/flaky_proxy.h"

namespace paramd::testing {
namespace {

using IdList = std::vector<uint64_t>;

void InParallel(int threads, const std::function<void(int)>& work) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (int i = 0; i < threads; ++i) running.emplace_back(work, i);
}

TEST(Retries, ThroughAProxyThatDropsRepliesApplyEachPushOnce) {
  const Cluster cluster(3);
  const FlakyProxy proxy(cluster.address(), /*period=*/25, /*seed=*/1);
  Client client = Must(Client::Connect(
      proxy.address(), {.transport = std::max(TestedTransport(), Transport::kTcp)}));
  const IdList ids = Sequence(30);
  const Floats ones(ids.size(), 1);
  // One name on each shard, so that the proxy's shard has dense weights too.
  for (const std::string name : {"a", "b", "c", "d", "e", "f"})
    ASSERT_OK(client.Create(Parameter(name, {30}, Floats(30), SGD({.lr = 1}))));
  ASSERT_OK(client.Create(EmbeddingTable("rows", 1, SGD({.lr = 1}), Constant(0))));
  Floats fresh(ids.size());
  for (int push = 1; push <= 1000; ++push) {
    ASSERT_OK(client.PushPull({{"a", ones},
                               {"b", ones},
                               {"c", ones},
                               {"d", ones},
                               {"e", ones},
                               {"f", ones},
                               {"rows", ids, ones}},
                              {{"rows", ids, fresh}}));
    ASSERT_THAT(fresh, Each(-push));
  }
  for (const std::string name : {"a", "b", "c", "d", "e", "f"})
    EXPECT_THAT(Pulled(client, name), Each(-1000));
  EXPECT_GT(proxy.replies_dropped(), 20);
}

TEST(Retries, APushThatTimesOutNamesItsShardAndIsFinishedFromACopy) {
  const Cluster cluster(3);
  // Far more than the sockets hold, so that gRPC is stuck with the caller's memory.
  constexpr uint64_t kElements = 40'000'000;
  Client client = cluster.Connect({.timeout = absl::Seconds(3)});
  ASSERT_OK(cluster.Connect().Create(Parameter("w", {kElements}, Constant(0), SGD({.lr = 1}))));
  Floats gradient(kElements, 1);
  ASSERT_OK(client.Pull("w", gradient));
  std::ranges::fill(gradient, 1);

  cluster.Pause(2);
  const absl::Status late = client.Push("w", gradient);
  EXPECT_STATUS(late, Code::kDeadlineExceeded, "shard 2 (" + cluster.address(2));
  EXPECT_THAT(late.message(), HasSubstr("the push is kept"));
  std::ranges::fill(gradient, 100);
  EXPECT_STATUS(client.Push("w", gradient), Code::kDeadlineExceeded, "this push was not sent");
  cluster.Resume(2);
  Await([&] { return client.Flush().ok(); });
  Client reader = cluster.Connect();
  EXPECT_EQ(std::ranges::count(Pulled(reader, "w"), -1), kElements);
}

TEST(Tables, SumRepeatedIdsAndReturnRowsInTheCallersOrder) {
  const Cluster cluster(3);
  Client client = cluster.Connect();
  ASSERT_OK(client.Create(
      EmbeddingTable("t", 1, Adagrad({.lr = 1, .initial_accumulator_value = 16}), Constant(0))));
  ASSERT_OK(client.Push("t", IdList{7, 7, 3}, Floats{1, 2, -std::sqrt(48.F)}));
  const auto near = [](float value) { return ::testing::FloatEq(value); };
  EXPECT_THAT(Pulled(client, "t", IdList{3, 7, 3}),
              ElementsAre(near(std::sqrt(0.75F)), near(-0.6F), near(std::sqrt(0.75F))));
  EXPECT_EQ(Must(client.Describe("t")).step(), 1);
}

TEST(Tables, StoreNothingForAPullAndTakeAnyId) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  ASSERT_OK(client.Create(EmbeddingTable("t", 5, SGD({.lr = 1}))));
  const IdList ids = {0, UINT64_MAX, uint64_t{1} << 63};
  Floats expected = Pulled(client, "t", ids);
  EXPECT_EQ(Must(client.Describe("t")).rows(), 0);
  ASSERT_OK(client.Push("t", ids, Floats(15, 1)));
  ASSERT_OK(client.Push("t", IdList{}, Floats{}));
  for (float& value : expected) value -= 1;
  EXPECT_EQ(Pulled(client, "t", ids), expected);
  EXPECT_EQ(Must(client.Describe("t")).rows(), 3);
  EXPECT_EQ(Must(client.Describe("t")).step(), 2);
}

TEST(BadInput, IsRefusedWithItsCauseAndChangesNothing) {
  const Cluster cluster(3);
  Client client = cluster.Connect({.name = "worker-7"});
  Counting::Create(client);
  ASSERT_OK(client.Create(Parameter("frozen", {1}, Floats{1}, {})));
  const std::string digest = Must(Admin(client).Digest());

  Floats gradient(Counting::kElements, 1);
  const IdList ids = {1};
  const Floats row(Counting::kDim, 1);
  for (const float bad : {NAN, INFINITY, 1e38F}) {
    gradient.back() = bad;
    EXPECT_STATUS(client.Push({{"rows", ids, row}, {"w", gradient}}), Code::kInvalidArgument,
                  "from 'worker-7'");
  }
  EXPECT_STATUS(client.Push("rows", IdList{1, 1}, Floats(8, 1.5e19F)), Code::kInvalidArgument,
                "gradient of 'rows' holds 3e+19");
  EXPECT_STATUS(client.Push("w", row), Code::kInvalidArgument,
                "4 elements were given for 'w'; its shape [786437] needs");
  EXPECT_STATUS(client.Push("rows", IdList{1, 2}, row), Code::kInvalidArgument,
                "2 rows of dim 4 need 8");
  EXPECT_STATUS(client.Push("rows", ids, std::vector<double>(4)), Code::kInvalidArgument,
                "holds float32, not float64");
  EXPECT_STATUS(client.Push("rows", row), Code::kInvalidArgument, "needs ids");
  EXPECT_STATUS(client.Push({{"rows", ids, row}, {"nope", row}}), Code::kNotFound, "'nope'");
  EXPECT_STATUS(client.Push({{"rows", ids, row}, {"frozen", Floats{1}}}), Code::kInvalidArgument,
                "not trainable");
  EXPECT_STATUS(client.Push({{"rows", ids, row}}, {.lr = -1}), Code::kInvalidArgument, "lr is -1");
  EXPECT_STATUS(client.Create(Parameter("x", {2}, Floats{1}, SGD())), Code::kInvalidArgument,
                "needs 2");
  EXPECT_STATUS(client.Create(Parameter("x", {1}, Floats{1}, Adam({.beta1 = 2}))),
                Code::kInvalidArgument, "[0, 1)");
  EXPECT_STATUS(client.Create(Parameter("x", {uint64_t{1} << 37}, Constant(0), Adam())),
                Code::kResourceExhausted, "--max-memory");
  EXPECT_EQ(Must(Admin(client).Digest()), digest);
  EXPECT_OK(client.Push("rows", ids, row));
}

TEST(BadInput, APushWithARemovedTensorChangesNoOther) {
  const Cluster cluster(3);
  Client client = cluster.Connect();
  const Counting counting;
  Counting::Create(client);
  counting.PushTimes(client, 1);
  ASSERT_OK(cluster.Connect().Remove("rows"));
  EXPECT_STATUS(counting.Push(client), Code::kNotFound, "'rows'");
  EXPECT_THAT(Pulled(client, "w"), Each(-1));
  ASSERT_OK(client.Push("w", Floats(Counting::kElements, 1)));
  EXPECT_THAT(Pulled(client, "w"), Each(-2));
}

TEST(Creation, OneOfManyCreatorsWinsAndTrainedWeightsStay) {
  const Cluster cluster(3);
  constexpr uint64_t kElements = Counting::kElements;
  std::vector<Floats> seen(16);
  InParallel(16, [&](int i) {
    Client client = cluster.Connect();
    EXPECT_OK(client.Create(
        Parameter("w", {kElements}, Floats(kElements, static_cast<float>(i)), SGD({.lr = 1}))));
    seen[i] = Pulled(client, "w");
  });
  const float winner = seen[0][0];
  for (const Floats& values : seen) EXPECT_EQ(std::ranges::count(values, winner), kElements);

  const Floats ones(kElements, 1);
  Client trainer = cluster.Connect();
  for (int step = 0; step < 500; ++step) ASSERT_OK(trainer.Push("w", ones));
  std::string log;
  Client restarted = cluster.Connect({.log = [&](std::string_view line) { log += line; }});
  ASSERT_OK(restarted.Create(Parameter("w", {kElements}, ones, SGD({.lr = 1}))));
  EXPECT_EQ(log, "attached to 'w' at step 500");
  EXPECT_EQ(std::ranges::count(Pulled(restarted, "w"), winner - 500), kElements);
  EXPECT_STATUS(restarted.Create(Parameter("w", {2}, Floats(2), SGD({.lr = 1}))),
                Code::kAlreadyExists, "shape[0]: 786437 -> 2");
  EXPECT_STATUS(restarted.Create(Parameter("w", {kElements}, ones, SGD({.lr = 2}))),
                Code::kAlreadyExists, "sgd.lr: 1 -> 2");
  EXPECT_STATUS(restarted.Create(Parameter("w", {kElements}, ones, Adam())), Code::kAlreadyExists,
                "adam");
}

TEST(Creation, JobsHaveTheirOwnNames) {
  const Cluster cluster(2);
  Client ads = cluster.Connect({.job = "ads"});
  Client search = cluster.Connect({.job = "search"});
  ASSERT_OK(ads.Create(Parameter("fc.weight", {1}, Floats{1}, SGD())));
  EXPECT_STATUS(search.Describe("fc.weight"), Code::kNotFound);
  ASSERT_OK(search.Create({Parameter("fc.weight", {2}, Floats{2, 3}, Adam()),
                           Parameter("empty", {0, 3}, Floats{}, SGD()),
                           Parameter("scalar", {}, Floats{4}, SGD())}));
  ASSERT_OK(ads.Remove("fc.weight"));
  EXPECT_THAT(Must(ads.List()), IsEmpty());
  EXPECT_THAT(Pulled(search, "fc.weight"), ElementsAre(2, 3));
  EXPECT_THAT(Pulled(search, "scalar"), ElementsAre(4));
  EXPECT_OK(search.Push("empty", Floats{}));
}

void ExpectBalanced(const Cluster& cluster, const std::function<void()>& fill) {
  const std::vector<v1::ShardStatus> before = cluster.Status();
  fill();
  std::vector<double> bytes;
  for (const v1::ShardStatus& after : cluster.Status()) {
    bytes.push_back(
        static_cast<double>(after.memory_bytes() - before[after.shard()].memory_bytes()));
  }
  EXPECT_LT(std::ranges::max(bytes), 1.1 * std::ranges::min(bytes));
}

TEST(Placement, IsEvenForOneHugeTensorAndForPatternedIds) {
  const Cluster cluster(5);
  // A connection counts as memory, and one that had just been closed might or might not.
  Client client = cluster.Connect();
  ExpectBalanced(cluster, [&] {
    std::vector tensors = {Parameter("huge", {50'000'000}, Constant(0), SGD())};
    for (int i = 0; i < 100; ++i)
      tensors.push_back(Parameter(absl::StrCat("tiny", i), {10}, Constant(0), SGD()));
    Must(client.Create(tensors));
  });
  for (const uint64_t stride : {uint64_t{1}, uint64_t{5}, uint64_t{4096}, uint64_t{1} << 40}) {
    ExpectBalanced(cluster, [&] {
      const std::string name = absl::StrCat("stride", stride);
      Must(client.Create(EmbeddingTable(name, 16, SGD())));
      Must(client.Assign(name, Sequence(1'000'000, 0, stride), Floats(16'000'000)));
    });
  }
}

TEST(Concurrency, NoUpdateIsLostAndNoBlockOrRowIsSeenTorn) {
  const Cluster cluster(3);
  const Counting counting;
  Client shared = cluster.Connect();
  Counting::Create(shared);
  std::atomic<int> writers = 4;
  InParallel(6, [&](int i) {
    if (i < 4) {
      Client own = cluster.Connect();
      counting.PushTimes(i < 2 ? shared : own, 50);
      --writers;
    }
    while (i >= 4 && writers > 0) {
      const Floats counts = Must(counting.Counts(shared));
      for (size_t j = 1; j < counts.size(); ++j) {
        const bool starts = j < Counting::kElements
                                ? j % (kBlockBytes / 4) == 0
                                : (j - Counting::kElements) % Counting::kDim == 0;
        if (!starts && counts[j] != counts[j - 1]) FAIL() << "torn at " << j;
      }
    }
  });
  EXPECT_EQ(counting.Count(shared), 200);
}

TEST(Concurrency, AsynchronousCallsRunInOrder) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  ASSERT_OK(client.Create(Parameter("w", {1}, Floats{0}, SGD({.lr = 1}))));
  const Floats one = {1};
  Floats seen(20);
  std::vector<std::future<absl::Status>> calls;
  for (float& out : seen) {
    calls.push_back(client.PushAsync({{"w", one}}, {.lr = 2}));
    calls.push_back(client.PushPullAsync({{"w", one}}, {{"w", absl::MakeSpan(&out, 1)}}));
  }
  Floats last(1);
  ASSERT_OK(client.PullAsync({{"w", last}}).get());
  for (std::future<absl::Status>& call : calls) EXPECT_OK(call.get());
  for (int i = 0; i < 20; ++i) EXPECT_EQ(seen[i], -3 * (i + 1));
  EXPECT_THAT(last, ElementsAre(-60));
}

TEST(MemoryLimit, APushIsAppliedWithoutItsNewRowsAndSaysSo) {
  Cluster cluster(1, {"--max-memory=64MiB"});
  Client client = cluster.Connect();
  ASSERT_OK(client.Create(EmbeddingTable("t", 32, SGD({.lr = 1}), Constant(0))));
  const IdList ids = Sequence(250'000);
  const Floats ones(ids.size() * 32, 1);
  EXPECT_STATUS(client.Push("t", ids, ones), Code::kResourceExhausted, "new rows");
  const absl::Status second = client.Push("t", ids, ones);
  const uint64_t rows = Must(client.Describe("t")).rows();
  EXPECT_STATUS(second, Code::kResourceExhausted,
                absl::StrCat("without ", ids.size() - rows, " new rows"));
  EXPECT_EQ(std::ranges::count(Pulled(client, "t", ids), -2), rows * 32);
  EXPECT_LE(cluster.Status()[0].memory_bytes(), 24 << 20);
  // A full shard can still be saved, restored and restarted.
  ASSERT_OK(Admin(client).SaveSnapshot("full"));
  EXPECT_OK(Admin(client).Restore("full"));
  cluster.Stop(0);
  cluster.Start(0);
  EXPECT_EQ(Must(client.Describe("t")).rows(), rows);
  ASSERT_OK(client.Remove("t"));
  EXPECT_LE(cluster.Status()[0].memory_bytes(), 1 << 20) << "only the connection is left";
}

template <typename T>
void ExpectIntegersWork(Client& client) {
  const std::string name = TypeName(TypeOf<T>());
  const T most = std::numeric_limits<T>::max();
  ASSERT_OK(client.Create({Parameter(name, {2}, std::vector<T>{1, 2}, {}),
                           EmbeddingTable(name + "s", 1, {}, Constant(10), TypeOf<T>())}));
  ASSERT_OK(client.Assign(name, std::vector<T>{most, most - 5}));
  ASSERT_OK(client.Add(
      {{name, std::vector<T>{1, 4}}, {name + "s", IdList{8, 9, 8}, std::vector<T>{1, 2, 3}}}));
  std::vector<T> dense(2);
  std::vector<T> rows(3);
  ASSERT_OK(client.Pull({{name, dense}, {name + "s", IdList{7, 8, 9}, rows}}));
  EXPECT_THAT(dense, ElementsAre(std::numeric_limits<T>::min(), most - 1));
  EXPECT_THAT(rows, ElementsAre(10, 14, 12));
  EXPECT_STATUS(client.Push(name, dense), Code::kInvalidArgument, "not trainable");
}

TEST(ParameterOptions, IntegersCanBeStoredAssignedAddedToAndPulled) {
  const Cluster cluster(2);
  Client client = cluster.Connect();
  ExpectIntegersWork<int32_t>(client);
  ExpectIntegersWork<uint32_t>(client);
  ExpectIntegersWork<int64_t>(client);
  ExpectIntegersWork<uint64_t>(client);
}

TEST(ParameterOptions, GradientsOfSharedNamesAreSummedIntoOneStep) {
  const Cluster cluster(3);
  Client client = cluster.Connect();
  const v1::OptimizerConfig optimizer = Adagrad({.lr = 1, .initial_accumulator_value = 16});
  const Floats zero = {0};
  const NewTensor dense = Parameter("in", {1}, zero, optimizer);
  const NewTensor table = EmbeddingTable("t", 1, optimizer, Constant(0));
  ASSERT_OK(client.Create(
      {SharedName("out", dense.definition), dense, table, SharedName("u", table.definition)}));
  Client other = cluster.Connect();
  ASSERT_OK(other.Push({{"in", Floats{1}},
                        {"out", Floats{2}},
                        {"t", IdList{4}, Floats{1}},
                        {"u", IdList{4}, Floats{2}}}));
  EXPECT_FLOAT_EQ(Pulled(client, "out")[0], -0.6F);
  EXPECT_FLOAT_EQ(Pulled(client, "u", IdList{4})[0], -0.6F);
  EXPECT_EQ(Must(client.Describe("in")).step(), 1);

  NewTensor wrong = SharedName("wrong", dense.definition);
  wrong.definition.add_shape(2);
  EXPECT_STATUS(client.Create(wrong), Code::kInvalidArgument,
                "cannot share 'in', which is float32 [1]");
  EXPECT_STATUS(client.Remove("in"), Code::kFailedPrecondition, "has the second name 'out'");
}

TEST(ParameterOptions, AssignKeepsOptimizerStateUnlessToldToResetIt) {
  const Cluster cluster(1);
  Client client = cluster.Connect();
  const IdList id = {1};
  const Floats zero = {0};
  const Floats one = {1};
  const v1::OptimizerConfig optimizer = SGD({.lr = 1, .momentum = 0.5});
  ASSERT_OK(
      client.Create({Parameter("w", {1}, zero, optimizer), EmbeddingTable("t", 1, optimizer)}));
  for (const bool reset : {true, false}) {
    ASSERT_OK(client.Push({{"w", one}, {"t", id, one}}));
    ASSERT_OK(client.Assign({{"w", zero}, {"t", id, zero}}, reset));
    ASSERT_OK(client.Push({{"w", zero}, {"t", id, zero}}));
    EXPECT_THAT(Pulled(client, "w"), ElementsAre(reset ? 0 : -0.5));
    EXPECT_THAT(Pulled(client, "t", id), ElementsAre(reset ? 0 : -0.5));
  }
}

}  // namespace
}  // namespace paramd::testing
