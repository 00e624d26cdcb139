// A trainer for tests to kill and pause: counting_trainer ADDRESS NAME. It pushes until SIGTERM,
// and then leaves.

#include <csignal>

#include "tests/support/counting.h"

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape)
  static volatile std::sig_atomic_t stop = 0;
  (void)std::signal(SIGTERM, [](int /*signal*/) { stop = 1; });
  paramd::Client client =
      paramd::Client::Connect(argv[1], {.name = argv[2],
                                        .transport = paramd::testing::TestedTransport(),
                                        .log = [](std::string_view /*line*/) {}})
          .value();
  const paramd::testing::Counting counting;
  while (stop == 0) {
    const absl::Status status = counting.Push(client);
    if (!absl::IsDataLoss(status) && !absl::IsAborted(status)) paramd::testing::Must(status);
  }
}
