#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/cords.h"
#include "proto/limits.h"
#include "proto/net/address.h"
#include "proto/placement.h"
#include "tests/support/matchers.h"

namespace paramd::testing {
namespace {

TEST(Placement, UsesThePublishedHashes) {
  // The first outputs of SplitMix64 from seed 1234567, and FNV-1a of "a".
  EXPECT_EQ(Mix(1234567), 6457827717110365317U);
  EXPECT_EQ(Mix(1234567 + kGolden), 3203168211198807973U);
  EXPECT_EQ(HashName("a"), Mix(0xAF63DC4C8601EC8C));
}

TEST(Placement, GivesEverySlotToOneShard) {
  for (const uint32_t shards : {1, 3, 7, 100, 1024}) {
    uint32_t next = 0;
    for (uint32_t shard = 0; shard < shards; ++shard) {
      const std::vector<uint32_t> run = RunsOf(EqualRun(shard, shards));
      ASSERT_EQ(run.size(), 2);
      EXPECT_EQ(std::exchange(next, run[1]), run[0]);
    }
    EXPECT_EQ(next, kSlots);
  }
}

TEST(CordReader, SplitsIntoWholeUnitsWhereverChunksEnd) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed=", seed));
    std::mt19937_64 random(seed);
    std::string text(5000, '\0');
    std::iota(text.begin(), text.end(), 0);
    absl::Cord cord;
    for (size_t first = 0; first < text.size();) {
      const std::string_view chunk = std::string_view(text).substr(first, 512 + (random() % 300));
      cord.Append(absl::MakeCordFromExternal(chunk, [] {}));
      first += chunk.size();
    }
    const size_t unit = 1 + (random() % 900);
    CordReader reader(cord);
    Segments segments;
    reader.Split(text.size(), unit, segments);
    std::string joined;
    for (const Bytes segment : segments) {
      EXPECT_EQ(joined.size() % unit, 0);
      joined += AsText(segment);
    }
    EXPECT_EQ(joined, text);
  }
}

TEST(Names, CannotLeaveADirectoryOrForgeALogLine) {
  for (const std::string_view name : {"", "..", "../x", "a/b", ".hidden", "-rf", "a b"}) {
    EXPECT_STATUS(CheckPlainName("snapshot", name), Code::kInvalidArgument, "is no snapshot name");
  }
  EXPECT_OK(CheckPlainName("snapshot", "epoch-3_final.v2"));
  EXPECT_OK(CheckTensorName("层/0.weight:0"));
  EXPECT_STATUS(CheckTensorName("a\nb"), Code::kInvalidArgument, R"('a\nb')");
  EXPECT_STATUS(CheckTensorName("\xFF"), Code::kInvalidArgument, R"('\xff')");
}

TEST(Addresses, AreReadAsPeopleTypeThem) {
  EXPECT_EQ(Must(Address::Parse(" LocalHost:7400 ")).ToString(), "localhost:7400");
  EXPECT_EQ(Must(Address::Parse("[::1]:80")).host, "::1");
  for (const std::string_view text :
       {"", "7400", "host", ":1", "host:0", "host:65536", "::1:80", "http://host:1"}) {
    EXPECT_STATUS(Address::Parse(text), Code::kInvalidArgument, "write HOST:PORT") << text;
  }
}

}  // namespace
}  // namespace paramd::testing
