// Shared memory, bare sockets, gRPC and the encodings, on real daemons.

#include <array>
#include <bit>
#include <cmath>
#include <deque>

#include "proto/base/environment.h"
#include "tests/support/cluster.h"

namespace paramd::testing {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr std::array kTransports = {Transport::kAuto, Transport::kTcp, Transport::kGrpc};

// Some steps on tensors of odd sizes, from memory that `allocate` gives. Returns all that it has
// read.
Floats Train(Client& client, absl::FunctionRef<absl::Span<float>(const Floats&)> allocate) {
  const std::vector<uint64_t> sizes = {1, 7, 1531, 70'001, 1'300'003};
  std::vector<uint64_t> ids = Sequence(20'000, 0, 3);
  std::ranges::copy(Sequence(5000), ids.begin());
  std::vector<Input> inputs = {{"t", ids, allocate(RandomValues(ids.size() * 7, 0))}};
  std::vector<Output> outputs = {{"t", ids, allocate(Floats(ids.size() * 7))}};
  Must(client.Create(EmbeddingTable("t", 7, Adagrad())));
  for (const uint64_t size : sizes) {
    Must(client.Create(Parameter(absl::StrCat(size), {size}, Gaussian(0, 1), Adam())));
    inputs.emplace_back(absl::StrCat(size), allocate(RandomValues(size, size)));
    outputs.emplace_back(absl::StrCat(size), allocate(Floats(size)));
  }
  Floats read;
  for (int step = 0; step < 4; ++step) {
    Must(step % 2 == 0 ? client.PushPull(inputs, outputs) : client.Pull(outputs));
    for (const Output& output : outputs) {
      const auto* first = reinterpret_cast<const float*>(output.values.bytes.data());
      read.insert(read.end(), first, first + (output.values.bytes.size() / sizeof(float)));
    }
  }
  return read;
}

Floats Train(const Cluster& cluster, ClientOptions options) {
  options.job = absl::StrCat(RandomId());
  Client client = Must(Client::Connect(cluster.address(), options));
  std::deque<Floats> memory;
  return Train(client,
               [&](const Floats& values) { return absl::MakeSpan(memory.emplace_back(values)); });
}

TEST(Transports, AllGiveTheSameBitsAndSoDoSharedBuffers) {
  const Cluster cluster(2);
  const Floats expected = Train(cluster, {.transport = Transport::kGrpc});
  for (const Transport transport : kTransports) {
    EXPECT_TRUE(SameBits(Train(cluster, {.transport = transport}), expected));
    Client client = Must(Client::Connect(
        cluster.address(), {.job = absl::StrCat(RandomId()), .transport = transport}));
    // More buffers than a connection shares, and the second time in place of freed ones.
    for (int round = 0; round < 2; ++round) {
      std::vector<SharedBuffer> buffers;
      const Floats read = Train(client, [&](const Floats& values) {
        const absl::Span<float> memory =
            buffers.emplace_back(Must(SharedBuffer::Allocate(AsBytes(values).size()))).As<float>();
        std::ranges::copy(values, memory.begin());
        return memory;
      });
      EXPECT_TRUE(SameBits(read, expected));
      for (const v1::TensorInfo& info : Must(client.List()))
        Must(client.Remove(info.definition().name()));
    }
  }
}

TEST(Transports, AShardThatWakesLateCannotTouchASharedBuffer) {
  constexpr size_t kSize = 100'000;
  const Cluster cluster(1);
  Client client = cluster.Connect({.timeout = absl::Seconds(1)});
  Must(client.Create(Parameter("w", {kSize}, Constant(0), SGD({.lr = 1}))));
  const SharedBuffer buffer = Must(SharedBuffer::Allocate(2 * kSize * sizeof(float)));
  const absl::Span<float> all = buffer.As<float>();
  std::ranges::fill(all, 1);
  const auto step = [&] {
    return client.PushPull({{"w", all.first(kSize)}}, {{"w", all.last(kSize)}});
  };
  ASSERT_OK(step());
  cluster.Pause(0);
  EXPECT_STATUS(step(), Code::kDeadlineExceeded);
  std::ranges::fill(all, 5);
  cluster.Resume(0);
  ASSERT_OK(client.Flush());
  EXPECT_THAT(all, Each(5));
  ASSERT_OK(step());
  EXPECT_THAT(all.last(kSize), Each(-7));
}

TEST(Encodings, StayCloseToTheExactRunOnEveryTransport) {
  const Cluster cluster(2);
  const Floats exact = Train(cluster, {});
  for (const v1::Encoding encoding : {v1::BFLOAT16, v1::FLOAT16, v1::INT8}) {
    const ClientOptions options{.gradient_encoding = encoding,
                                .weight_encoding = encoding == v1::INT8 ? v1::PLAIN : encoding};
    const Floats shared = Train(cluster, options);
    EXPECT_THAT(shared, Pointwise(FloatNear(0.03), exact));
    EXPECT_FALSE(SameBits(shared, exact));
    for (ClientOptions other = options;
         const Transport transport : {Transport::kTcp, Transport::kGrpc}) {
      other.transport = transport;
      EXPECT_TRUE(SameBits(Train(cluster, other), shared));
    }
  }
}

TEST(Encodings, EightBitsLoseNothingOverTimeAndTheShardKeepsFloat32) {
  const Cluster cluster(1);
  Client client = cluster.Connect({.gradient_encoding = v1::INT8, .weight_encoding = v1::BFLOAT16});
  Must(client.Create(Parameter("w", {2}, Constant(0), SGD({.lr = 1}))));
  // Rounding alone would drop the second element every time.
  for (int i = 0; i < 1001; ++i) Must(client.Push("w", Floats{1, 0.001}));
  Client exact = cluster.Connect();
  EXPECT_THAT(Pulled(exact, "w"), ElementsAre(FloatNear(-1001, 0.01), FloatNear(-1.001, 0.01)));
  EXPECT_EQ(Pulled(client, "w")[0], -1000);
}

TEST(Encodings, RefuseWhatTheyCannotHold) {
  const Cluster cluster(1);
  Must(cluster.Connect().Create(Parameter("w", {1}, Constant(0), SGD())));
  EXPECT_STATUS(cluster.Connect({.gradient_encoding = v1::FLOAT16}).Push("w", Floats{1e5}),
                Code::kInvalidArgument, "too large for float16");
  for (const v1::Encoding encoding : {v1::BFLOAT16, v1::FLOAT16, v1::INT8}) {
    EXPECT_STATUS(cluster.Connect({.gradient_encoding = encoding}).Push("w", Floats{NAN}),
                  Code::kInvalidArgument, "must be finite");
  }
  EXPECT_STATUS(Client::Connect(cluster.address(), {.weight_encoding = v1::INT8}),
                Code::kInvalidArgument);
  EXPECT_THAT(cluster.Steps("w"), Each(0));
}

}  // namespace
}  // namespace paramd::testing
