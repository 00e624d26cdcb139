// Runs the C++ blocks of the docs.

#include "client/admin.h"
#include "client/client.h"
#include "client/updater/updater.h"
#include "tests/support/cluster.h"

namespace paramd::testing {
namespace {

absl::Status ClientPage(const std::string& address) {
#include "tests/docs/client.inc"
  return absl::OkStatus();
}

absl::Status UpdaterPage(const std::string& address) {
#include "tests/docs/updater.inc"
  return absl::OkStatus();
}

TEST(Docs, TheExamplesRunAndTrain) {
  for (const auto& [example, job] : {std::pair(&ClientPage, "ads"), {&UpdaterPage, "default"}}) {
    const Cluster cluster(2);
    ASSERT_OK(example(cluster.address()));
    EXPECT_GT(Must(cluster.Connect({.job = job}).Describe("items")).step(), 0);
  }
}

}  // namespace
}  // namespace paramd::testing
