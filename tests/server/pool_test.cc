#include <random>
#include <set>

#include "server/membership/placements.h"
#include "server/membership/seating.h"
#include "server/store/table.h"
#include "server/store/tensor.h"
#include "tests/support/configs.h"
#include "tests/support/matchers.h"

namespace paramd::testing {
namespace {

TEST(Rebalance, EvensTheShardsOutAndMovesTheFewestSlots) {
  std::mt19937_64 random(1);
  v1::Placement placement = FirstPlacement(3);
  for (int i = 0; i < 200; ++i) {
    const uint32_t shards = 1 + (random() % (i % 10 == 0 ? 1024 : 12));
    const v1::Placement next = Rebalance(placement, shards);
    EXPECT_EQ(next.slots(0), kLeader);
    // A shard can keep no more than an even share, and only so many can keep one more.
    size_t kept = 0;
    size_t most = 0;
    size_t above = 0;
    for (uint32_t shard = 0; shard < shards; ++shard) {
      const SlotSet had = SlotsOf(placement, shard);
      const SlotSet has = SlotsOf(next, shard);
      EXPECT_LE(has.count() - (kSlots / shards), 1);
      EXPECT_EQ(SlotsOfRuns(RunsOf(has)), has);
      kept += (had & has).count();
      most += std::min<size_t>(had.count(), kSlots / shards);
      above += had.count() > kSlots / shards ? 1 : 0;
    }
    EXPECT_EQ(kept, most + std::min<size_t>(above, kSlots % shards));
    placement = next;
  }
}

Processes OnHosts(std::string_view hosts) {
  Processes processes;
  for (const char host : hosts) {
    v1::Process& process = processes.emplace_back();
    process.set_address(absl::StrCat("process:", processes.size()));
    process.set_host({&host, 1});
  }
  return processes;
}

TEST(Seating, GivesEveryShardAStandbyOnAnotherHostIfThatCanBeDone) {
  for (const std::string_view hosts : {"aabb", "abcb", "abcabc", "aaabbb", "abccab"}) {
    const Processes processes = OnHosts(hosts);
    v1::ClusterMap map;
    ASSERT_OK(AddSeats(hosts.size() / 2, processes, map));
    for (int shard = 0; shard < map.seats_size(); ++shard) {
      SetStandby(shard, ChooseStandby(map, processes, shard).value_or(v1::Process()), map);
      EXPECT_THAT(map.seats(shard).standby().host(),
                  ::testing::Not(::testing::AnyOf("", map.seats(shard).primary().host())))
          << hosts;
    }
  }
}

// The rows and counts that have not expired.
std::set<std::vector<std::byte>> Contents(const Tensor& table) {
  std::set<std::vector<std::byte>> rows;
  Tensor::Cursor cursor;
  std::vector<std::byte> page;
  while (const std::optional<uint32_t> block = table.CopyNext(cursor, ~SlotSet(), page)) {
    for (Bytes rest = page; !rest.empty();) {
      const Bytes row = rest.first(table.spec().StoredRowBytes(*block));
      rows.emplace(row.begin(), row.end());
      rest.remove_prefix(row.size());
    }
    page.clear();
  }
  return rows;
}

TEST(Table, IsCopiedExactlyWhileItAdmitsAndForgetsRows) {
  MemoryBudget budget(uint64_t{1} << 30);
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random(seed);
    const Spec spec = Must(Spec::Create(FromText<v1::Definition>(
        absl::StrCat("name: 't' dim: 2 optimizer { adagrad {} } admit_after: ", seed % 4,
                     " expire_after: ", seed % 3 * 20))));
    const auto make = [&] {
      return Must(Tensor::Create(spec, OwnedSlots::Whole(), budget, Tensor::Start::kFresh));
    };
    const std::shared_ptr<Tensor> original = make();
    const std::shared_ptr<Tensor> copy = make();
    uint64_t steps = 0;
    const auto change = [&](std::initializer_list<Tensor*> tables) {
      std::set<uint64_t> chosen;
      while (chosen.size() < 200) chosen.insert(random() % 4000);
      const std::vector ids(chosen.begin(), chosen.end());
      const Floats values(2 * ids.size(), static_cast<float>(random() % 7));
      const Change made{random() % 8 == 0 ? v1::PushRequest::ASSIGN : v1::PushRequest::GRADIENT,
                        v1::FLOAT32, spec.optimizer.Prepare({.step = steps + 1})};
      // Some are late, as with several trainers.
      Selection selection{.ids = ids, .steps = steps - std::min<uint64_t>(steps, random() % 3)};
      for (Tensor* table : tables) {
        table->Apply(made, selection, {AsBytes(values)}, nullptr);
        selection.replayed = true;
        selection.watermark = table->watermark();
      }
      steps += made.is_step() ? 1 : 0;
    };
    while (steps < 50) change({original.get()});
    Tensor::Cursor cursor;
    std::vector<std::byte> page;
    while (const auto block = original->CopyNext(cursor, ~SlotSet(), page)) {
      ASSERT_OK(copy->Insert(*block, std::exchange(page, {})));
      if (random() % 2 == 0) change({original.get(), copy.get()});
    }
    EXPECT_TRUE(Contents(*original) == Contents(*copy)) << "seed=" << seed;
  }
}

}  // namespace
}  // namespace paramd::testing
