// What a pool assumes of etcd. The simulated etcd and a real one both have to pass.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "gmock/gmock.h"
#include "proto/base/executor.h"
#include "server/membership/etcd.h"
#include "server/membership/placements.h"
#include "tests/simulation/etcd.h"
#include "tests/simulation/network.h"

namespace paramd::sim {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

v1::Process ProcessAt(const std::string& address, uint64_t incarnation = 1) {
  v1::Process process;
  process.set_address(address);
  process.set_incarnation(incarnation);
  return process;
}

v1::ClusterMap MapOfVersion(uint64_t version) {
  v1::ClusterMap map;
  map.set_cluster(1);
  map.set_version(version);
  *map.mutable_placement() = FirstPlacement(1);
  *map.add_seats()->mutable_primary() = ProcessAt("a:1");
  return map;
}

std::vector<std::string> AddressesIn(const MetadataStore::Listing& listing) {
  std::vector<std::string> addresses;
  for (const v1::Process& process : listing.processes) addresses.push_back(process.address());
  return addresses;
}

// Gives `test` two stores with the same keys. They use the etcd that PARAMD_TEST_ETCD names, as
// etcd_contract_test.py does, or else the simulated one.
void WithStores(absl::FunctionRef<void(MetadataStore&, MetadataStore&)> test) {
  const auto run = [&](std::string_view endpoint, Network& network) {
    const EtcdOptions options{{std::string(endpoint)}, absl::StrCat("/contract-", RandomId())};
    test(*MakeEtcdMetadataStore(options, network), *MakeEtcdMetadataStore(options, network));
  };
  const char* real = std::getenv("PARAMD_TEST_ETCD");  // NOLINT(concurrency-mt-unsafe)
  if (real != nullptr) return run(real, Network::Grpc());
  Scheduler scheduler(/*seed=*/1, /*preemption=*/0);
  Wires wires(scheduler);
  SimulatedNetwork network(wires);
  const SimulatedEtcd etcd(wires);
  EXPECT_EQ(scheduler.Run([&] { run(SimulatedEtcd::kAddress, network); }), absl::OkStatus());
}

void AwaitAddresses(MetadataStore& store, const std::vector<std::string>& wanted) {
  for (const absl::Time limit = Now() + absl::Minutes(1);
       AddressesIn(store.Read().value()) != wanted; Sleep(absl::Milliseconds(50)))
    ASSERT_LT(Now(), limit);
}

TEST(MetadataStoreContract, ASwapSucceedsOnlyFromThePresentRevision) {
  WithStores([](MetadataStore& one, MetadataStore& other) {
    EXPECT_EQ(one.Read().value().map_revision, 0);
    EXPECT_TRUE(one.Swap(0, MapOfVersion(1)).value());
    EXPECT_FALSE(other.Swap(0, MapOfVersion(7)).value());
    const MetadataStore::Listing first = other.Read().value();
    EXPECT_EQ(first.map.version(), 1);
    EXPECT_EQ(first.map_revision, first.revision);
    EXPECT_TRUE(other.Swap(first.map_revision, MapOfVersion(2)).value());
    EXPECT_FALSE(one.Swap(first.map_revision, MapOfVersion(7)).value());
    EXPECT_EQ(one.Read().value().revision, first.revision + 1);
  });
}

TEST(MetadataStoreContract, OnlyARegistrationThatDiffersUsesARevision) {
  WithStores([](MetadataStore& one, MetadataStore& other) {
    EXPECT_EQ(one.Renew().value(), 0);
    ASSERT_TRUE(one.Register(ProcessAt("b:1")).ok());
    ASSERT_TRUE(other.Register(ProcessAt("a:1")).ok());
    const MetadataStore::Listing listing = one.Read().value();
    EXPECT_THAT(AddressesIn(listing), ElementsAre("a:1", "b:1"));
    ASSERT_TRUE(one.Register(ProcessAt("b:1")).ok());
    EXPECT_EQ(one.Renew().value(), listing.revision);
    ASSERT_TRUE(one.Register(ProcessAt("b:1", 2)).ok());
    EXPECT_EQ(one.Renew().value(), listing.revision + 1);
  });
}

TEST(MetadataStoreContract, ALeaseLastsWhileItIsRenewedAndThenEndsForGood) {
  WithStores([](MetadataStore& renewed, MetadataStore& silent) {
    ASSERT_TRUE(renewed.Register(ProcessAt("a:1")).ok());
    ASSERT_TRUE(silent.Register(ProcessAt("b:1")).ok());
    for (const absl::Time limit = Now() + absl::Minutes(1);
         renewed.Read().value().processes.size() == 2; Sleep(absl::Milliseconds(100))) {
      ASSERT_GT(renewed.Renew().value(), 0);
      ASSERT_LT(Now(), limit);
    }
    EXPECT_THAT(AddressesIn(renewed.Read().value()), ElementsAre("a:1"));
    EXPECT_EQ(silent.Renew().value(), 0);
    ASSERT_TRUE(silent.Register(ProcessAt("b:1")).ok());
    renewed.Leave();
    EXPECT_THAT(AddressesIn(silent.Read().value()), ElementsAre("b:1"));
  });
}

TEST(MetadataStoreContract, AKeyGoesWithTheLeaseOfItsLatestWriter) {
  WithStores([](MetadataStore& before, MetadataStore& after) {
    ASSERT_TRUE(before.Register(ProcessAt("a:1")).ok());
    ASSERT_TRUE(after.Register(ProcessAt("a:1")).ok());
    before.Leave();
    EXPECT_THAT(AddressesIn(after.Read().value()), ElementsAre("a:1"));
    AwaitAddresses(after, {});
  });
}

TEST(MetadataStoreContract, AWatchGivesEveryChangeInOrder) {
  WithStores([](MetadataStore& watcher, MetadataStore& writer) {
    std::vector<MetadataStore::Listing> seen;
    Notification started;
    Notification ended;
    const auto take = [&](const MetadataStore::Listing& listing) {
      seen.push_back(listing);
      started.Notify();
      if (listing.map.version() == 1 && listing.processes.empty()) ended.Notify();
    };
    const Future watch([&] { return watcher.Watch(take, [&] { return ended.notified(); }); });
    started.Wait();
    EXPECT_TRUE(writer.Register(ProcessAt("a:1")).ok());
    EXPECT_TRUE(writer.Swap(0, MapOfVersion(1)).value());
    writer.Leave();
    EXPECT_EQ(watch.Get(), absl::OkStatus());
    EXPECT_THAT(seen.front().processes, IsEmpty());
    EXPECT_EQ(seen.back().revision, seen.front().revision + 3);
    EXPECT_TRUE(std::ranges::is_sorted(seen, {}, &MetadataStore::Listing::revision));
  });
}

}  // namespace

}  // namespace paramd::sim
