// Cuts the power, or fills the disk, at every file operation in turn.

#include <algorithm>
#include <functional>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "tests/support/matchers.h"
#include "tests/support/nodes.h"

namespace paramd::testing {
namespace {

using Survivors = FakeFileSystem::Survivors;
using Action = std::function<absl::Status(Nodes&)>;

constexpr uint32_t kShards = 2;

absl::Status Save(Nodes& nodes, const std::string& name) {
  return nodes.Ask(&Node::SaveSnapshot, absl::StrCat("name: '", name, "'")).status();
}

// Snapshot "one" has a count of 1, "two" of 2, and the live state of 3.
void Prepare(Nodes& nodes) {
  nodes.CreateCounter();
  for (const std::string name : {"one", "two"}) {
    nodes.Count(1);
    Must(Save(nodes, name));
  }
  nodes.Count(1);
}

// Every listed snapshot is whole, and all shards show the same count, which is returned.
absl::StatusOr<float> CountIfWhole(Nodes& nodes) {
  ASSIGN_OR_RETURN(const v1::SnapshotList list, nodes.Ask(&Node::ListSnapshots, ""));
  for (const v1::Manifest& manifest : list.snapshots()) {
    RETURN_IF_ERROR(
        nodes.Ask(&Node::VerifySnapshot, absl::StrCat("name: '", manifest.name(), "'")).status());
  }
  if (list.snapshots().empty()) return absl::DataLossError("no snapshot is left");
  ASSIGN_OR_RETURN(const Floats counts, nodes.Counts());
  if (std::ranges::min(counts) != std::ranges::max(counts))
    return absl::DataLossError("the state is a mix");
  return counts[0];
}

// Fails one shard's disk at each operation of `action`, then cuts the power of all. The count must
// come back as `after`, or as `before` unless the action was acknowledged.
absl::Status CrashEverywhere(const Action& action, float before, float after,
                             bool plant_bug = false) {
  std::set<float> seen;
  for (const Survivors survivors :
       {Survivors::kNothing, Survivors::kNames, Survivors::kEverything}) {
    for (uint32_t victim = 0; victim < kShards; ++victim) {
      for (int operations = 0, more = 1; more != 0; ++operations) {
        Nodes nodes(kShards);
        Prepare(nodes);
        if (plant_bug) nodes.disk(victim).IgnoreSyncs();
        nodes.disk(victim).FailAfter(operations);
        const bool acknowledged = action(nodes).ok();
        more = nodes.disk(victim).failed() ? 1 : 0;
        nodes.Drop();
        for (uint32_t shard = 0; shard < kShards; ++shard) nodes.disk(shard).Reboot(survivors);

        const std::string where =
            absl::StrCat("shard ", victim, ", operation ", operations, ", survivors ", survivors);
        RETURN_IF_ERROR(Within(where, nodes.Start()));
        const absl::StatusOr<float> count = CountIfWhole(nodes);
        RETURN_IF_ERROR(Within(where, count.status()));
        if (*count != after && (acknowledged || *count != before))
          return absl::DataLossError(absl::StrCat(where, ": the count is ", *count));
        seen.insert(*count);
      }
    }
  }
  return seen == std::set{before, after} ? absl::OkStatus()
                                         : absl::UnknownError("one of the outcomes never came up");
}

TEST(PowerLoss, DuringASaveLeavesTheOldSnapshotOrTheNew) {
  EXPECT_OK(CrashEverywhere([](Nodes& nodes) { return Save(nodes, "three"); }, 2, 3));
}

TEST(PowerLoss, HarnessCatchesAMissingSync) {
  EXPECT_STATUS(
      CrashEverywhere([](Nodes& nodes) { return Save(nodes, "three"); }, 2, 3, /*plant_bug=*/true),
      Code::kDataLoss);
}

TEST(PowerLoss, DuringPruningLeavesAWholeSnapshot) {
  // "two" is off the list, but stays on disk until "three" has taken its place.
  const Action prune = [](Nodes& nodes) {
    RETURN_IF_ERROR(nodes.Ask(&Node::RemoveSnapshot, "name: 'two'").status());
    RETURN_IF_ERROR(Save(nodes, "three"));
    return nodes.Ask(&Node::RemoveSnapshot, "name: 'one'").status();
  };
  EXPECT_OK(CrashEverywhere(prune, 2, 3));
}

TEST(PowerLoss, DuringARestoreLeavesTheOldStateOrTheNew) {
  EXPECT_OK(CrashEverywhere(
      [](Nodes& nodes) { return nodes.Ask(&Node::Restore, "name: 'one'").status(); }, 2, 1));
}

TEST(PowerLoss, DuringAnUploadedRestoreLeavesTheOldStateOrTheNew) {
  const Action upload = [](Nodes& nodes) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::Manifest one, nodes.Ask(&Node::VerifySnapshot, "name: 'one'"));
    for (uint32_t shard = 0; shard < kShards; ++shard) {
      ASSIGN_OR_RETURN(const v1::PartChunk chunk,
                       nodes.Ask(&Node::ReadPart,
                                 absl::StrCat("snapshot: ", one.id(), " part: ", shard,
                                              " bytes: ", one.parts(shard).bytes()),
                                 shard));
      RETURN_IF_ERROR(nodes
                          .Ask(&Node::WritePart,
                               absl::StrCat("restore: 5 part: ", shard, " ", OneLine(chunk)), shard)
                          .status());
    }
    return nodes.Ask(&Node::Restore, absl::StrCat("id: 5 uploaded {", OneLine(one), "}")).status();
  };
  EXPECT_OK(CrashEverywhere(upload, 2, 1));
}

TEST(PowerLoss, DuringAStopOrAStartIsNeverSilent) {
  for (int operations = 0, more = 1; more != 0; ++operations) {
    SCOPED_TRACE(operations);
    Nodes nodes(1);
    Prepare(nodes);
    nodes.disk().FailAfter(operations);
    const bool stopped = nodes.Stop().ok();
    if (nodes.Start().ok()) nodes.Count(1);
    const bool served = Must(nodes.disk().Exists("/data/shutdown.used"));
    more = nodes.disk().failed() ? 1 : 0;
    nodes.Drop();
    nodes.disk().Reboot(Survivors::kNothing);
    ASSERT_OK(nodes.Start());

    const float count = Must(CountIfWhole(nodes));
    EXPECT_TRUE(count == 3 || (count == 2 && !stopped)) << count;
    const bool told = Must(nodes.Ask(&Node::GetCluster, "")).has_loss();
    if (count == 2 || more == 0) {
      EXPECT_TRUE(told && (served || count == 2));
    }
  }
}

TEST(FullDisk, FailsTheSaveAndNothingElse) {
  for (uint32_t victim = 0; victim < kShards; ++victim) {
    for (int operations = 0, more = 1; more != 0; ++operations) {
      SCOPED_TRACE(absl::StrCat("shard ", victim, ", operation ", operations));
      Nodes nodes(kShards);
      Prepare(nodes);
      nodes.disk(victim).FailAfter(operations, absl::ResourceExhaustedError("no space left"));
      const absl::Status saved = Save(nodes, "three");
      more = nodes.disk(victim).failed() ? 1 : 0;
      if (!saved.ok()) {
        EXPECT_STATUS(saved, Code::kResourceExhausted, absl::StrCat("shard ", victim));
      }
      nodes.Count(1);
      EXPECT_EQ(Must(CountIfWhole(nodes)), 4);
      nodes.disk(victim).Mend();
      EXPECT_OK(Save(nodes, "four"));
      EXPECT_THAT(Must(nodes.disk(victim).List("/data/snapshots/default")),
                  SizeIs(saved.ok() ? 4 : 3));
    }
  }
}

// Each way of changing one bit of a byte, or of cutting the file short or making it longer.
void ForEachDamage(FakeFileSystem& disk, const Path& file, const std::function<void()>& check) {
  const std::string whole = disk.Contents(file);
  for (size_t i = 0; i < whole.size(); ++i) {
    SCOPED_TRACE(absl::StrCat(file.string(), " at byte ", i));
    std::string flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << (i % 8)));
    for (const std::string& damaged :
         {flipped, whole.substr(0, i), whole + whole.substr(0, i + 1)}) {
      disk.Overwrite(file, damaged);
      check();
    }
  }
  disk.Overwrite(file, whole);
}

TEST(Damage, OfAnyByteOfASnapshotIsRefusedByName) {
  Nodes nodes(1);
  Must(nodes.Ask(&Node::Create,
                 "definitions { name: 'w' shape: 3 optimizer { adam {} } init { uniform {} } }"));
  Prepare(nodes);
  FakeFileSystem& disk = nodes.disk();
  const Path directory =
      Path("/data/snapshots/default") / Must(disk.List("/data/snapshots/default"))[0];
  ForEachDamage(disk, directory / "part-0000", [&] {
    EXPECT_STATUS(nodes.Ask(&Node::Restore, "name: 'one'"), Code::kDataLoss,
                  "part-0000 is damaged");
  });
  ForEachDamage(disk, directory / "manifest", [&] {
    EXPECT_STATUS(ReadManifest(disk, directory), Code::kDataLoss, "manifest is damaged");
  });
  EXPECT_THAT(Must(nodes.Counts()), Each(3));
  ASSERT_OK(nodes.Ask(&Node::Restore, "name: 'one'"));
  EXPECT_THAT(Must(nodes.Counts()), Each(1));
}

TEST(Damage, OfTheNewestStateFallsBackToAnOlderOneAndSaysSo) {
  Nodes nodes(1);
  Prepare(nodes);
  ASSERT_OK(nodes.Stop());
  const Path two =
      Path("/data/snapshots/default") / Must(nodes.disk().List("/data/snapshots/default"))[1];
  for (const Path& file : {Path("/data/shutdown"), two / "part-0000"}) {
    nodes.disk().Overwrite(file, nodes.disk().Contents(file).substr(0, 400));
  }
  ASSERT_OK(nodes.Start());
  EXPECT_THAT(Must(nodes.Counts()), Each(1));
  EXPECT_THAT(Must(nodes.Ask(&Node::GetCluster, "")).loss().description(),
              HasSubstr("went back to snapshot 'one'"));
}

TEST(Damage, OfTheLedgerKeepsTheShardFromStarting) {
  Nodes nodes(1);
  Prepare(nodes);
  ASSERT_OK(nodes.Stop());
  const Path ledger = Path("/data/ledger") / Must(nodes.disk().List("/data/ledger"))[0];
  ForEachDamage(nodes.disk(), ledger,
                [&] { EXPECT_STATUS(nodes.Start(), Code::kDataLoss, "is damaged"); });
  ASSERT_OK(nodes.disk().Remove("/data/ledger"));
  EXPECT_STATUS(nodes.Start(), Code::kDataLoss, "holds saved state but no ledger");
}

}  // namespace
}  // namespace paramd::testing
