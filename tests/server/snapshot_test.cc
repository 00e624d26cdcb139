// Copy-on-write, and which snapshots are kept.

#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "server/checkpoint/capture.h"
#include "server/checkpoint/retention.h"
#include "tests/support/configs.h"

namespace paramd::testing {
namespace {

TEST(Capture, MakesWritersWaitAtItsBoundAndSavesTheirPagesAsTheyWere) {
  constexpr int kBlocks = 32;
  constexpr int kQueueBlocks = 4;
  MemoryBudget budget(uint64_t{1} << 30);
  const Spec spec = Must(Spec::Create(
      FromText<v1::Definition>("name: 'w' shape: [32, 262144] init { constant { value: 1 } }")));
  const std::shared_ptr<Tensor> tensor =
      Must(Tensor::Create(spec, OwnedSlots::Whole(), budget, Tensor::Start::kFresh));
  const JobSettings settings{.budget = &budget};
  const auto job = std::make_shared<Job>("job", settings);
  job->EditCatalog([&](Catalog& catalog) {
    Entry entry(tensor);
    entry.generation = 1;
    catalog.Add(std::move(entry));
    return true;
  });
  Capture capture({job}, false, kQueueBlocks * kBlockBytes);

  std::atomic<int> written = 0;
  const std::jthread writer([&] {
    const Floats twos(kBlockBytes / sizeof(float), 2);
    for (uint32_t block = kBlocks; block-- > 0; ++written) {
      tensor->Apply({.kind = v1::PushRequest::ASSIGN}, {block}, {AsBytes(twos)}, nullptr);
    }
  });
  while (written < kQueueBlocks) absl::SleepFor(absl::Milliseconds(1));

  std::vector<uint32_t> order;
  ASSERT_OK(capture.Run([&](MutableBytes batch) {
    EXPECT_LE(written, order.size() + kQueueBlocks + 1);
    for (Bytes rest = batch; !rest.empty();) {
      RecordHeader header;
      const Bytes page = PopRecord(rest, header);
      EXPECT_EQ(ReadUnaligned<float>(page.data()), 1);
      order.push_back(header.block);
    }
    return absl::OkStatus();
  }));
  EXPECT_THAT(absl::MakeSpan(order).first(3), ElementsAre(31, 30, 29));
  EXPECT_THAT(std::set(order.begin(), order.end()), SizeIs(kBlocks));
  EXPECT_THAT(order, SizeIs(kBlocks));
}

v1::Manifest& AddSnapshot(v1::Ledger& ledger, absl::Time time, bool automatic = true) {
  v1::Manifest& manifest = *ledger.add_snapshots();
  manifest.set_id(absl::ToUnixSeconds(time) + 1);
  manifest.set_job("job");
  manifest.set_automatic(automatic);
  manifest.set_unix_micros(absl::ToUnixMicros(time));
  manifest.add_parts()->set_bytes(100);
  return manifest;
}

TEST(Retention, KeepsTheLastTwoAndOnesAboutAnHourAndADayOld) {
  v1::Ledger ledger;
  AddSnapshot(ledger, absl::UnixEpoch(), /*automatic=*/false);
  for (absl::Time now = absl::UnixEpoch() + absl::Minutes(5);
       now < absl::UnixEpoch() + absl::Hours(7 * 24); now += absl::Minutes(5)) {
    AddSnapshot(ledger, now);
    DropSnapshots(ExpiredSnapshots(ledger, now, UINT64_MAX), ledger);
    ASSERT_FALSE(ledger.snapshots(0).automatic());
    ASSERT_LE(ledger.snapshots_size(), 7);
    if (now < absl::UnixEpoch() + absl::Hours(25)) continue;
    const auto has_one_aged = [&](absl::Duration low, absl::Duration high) {
      return std::ranges::any_of(ledger.snapshots(), [&](const v1::Manifest& manifest) {
        const absl::Duration age = now - absl::FromUnixMicros(manifest.unix_micros());
        return manifest.automatic() && age >= low && age <= high;
      });
    };
    ASSERT_TRUE(has_one_aged(absl::Minutes(0), absl::Minutes(0)) &&
                has_one_aged(absl::Minutes(5), absl::Minutes(5)));
    ASSERT_TRUE(has_one_aged(absl::Hours(1), absl::Hours(2)) &&
                has_one_aged(absl::Hours(24), absl::Hours(48)));
  }
}

TEST(Retention, DropsTheOldestOverBudgetButNeverANamedOneOrTheLastGoodOne) {
  v1::Ledger ledger;
  AddSnapshot(ledger, absl::FromUnixSeconds(0), /*automatic=*/false);
  AddSnapshot(ledger, absl::FromUnixSeconds(1));
  AddSnapshot(ledger, absl::FromUnixSeconds(2));
  AddSnapshot(ledger, absl::FromUnixSeconds(3)).add_lost("w");
  AddSnapshot(ledger, absl::FromUnixSeconds(4)).add_lost("w");
  const absl::Time now = absl::FromUnixSeconds(5);
  EXPECT_THAT(ExpiredSnapshots(ledger, now, 400), IsEmpty());
  EXPECT_THAT(ExpiredSnapshots(ledger, now, 399), ElementsAre(2));
  EXPECT_THAT(ExpiredSnapshots(ledger, now, 0), ElementsAre(2, 4));
}

}  // namespace
}  // namespace paramd::testing
