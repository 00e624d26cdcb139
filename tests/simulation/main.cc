// ./dev simulate: runs seeds, each in a process of its own, and adds up what they have done.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "client/ctl/command_line.h"
#include "proto/base/environment.h"
#include "proto/base/machine.h"
#include "tests/simulation/run.h"

namespace paramd::sim {
namespace {

// A seed that computes for so long is in a loop.
constexpr unsigned kMostSeconds = 120;

struct Settings {
  uint64_t seed = 1;
  uint64_t count = 0;
  uint64_t jobs = UsableCores();
  std::string log;
  bool keep_going = false;
};

// A run leaks its killed processes, and a bug can crash it, so it gets a child. `totals` is in
// memory that the two share.
pid_t StartSeed(uint64_t seed, const Settings& settings, Totals& totals) {
  (void)std::fflush(stdout);
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(kMostSeconds);
  // A crash must not take the end of the log with it.
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const absl::Status status = RunSeed(seed, settings.log, totals);
  if (!status.ok()) absl::PrintF("seed %d: %s\n", seed, status.message());
  (void)std::fflush(stdout);
  _exit(status.ok() ? 0 : 1);
}

int Simulate(const Settings& settings) {
  void* shared = mmap(nullptr, settings.count * sizeof(Totals), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  const absl::Span<Totals> results(static_cast<Totals*>(shared), settings.count);

  const absl::Time start = Now();
  std::map<pid_t, uint64_t> running;
  Totals totals;
  uint64_t started = 0;
  uint64_t failed = 0;
  while (true) {
    const bool goes_on = started < settings.count && (failed == 0 || settings.keep_going);
    if (goes_on && running.size() < settings.jobs) {
      running[StartSeed(settings.seed + started, settings, results[started])] = started;
      ++started;
      continue;
    }
    if (running.empty()) break;
    int status = 0;
    const uint64_t index = running.extract(wait(&status)).mapped();
    totals += results[index];
    if (status == 0) continue;
    ++failed;
    const uint64_t seed = settings.seed + index;
    if (WIFSIGNALED(status))
      absl::PrintF("seed %d: ended by SIG%s\n", seed, sigabbrev_np(WTERMSIG(status)));
    absl::PrintF("  to replay it: ./dev simulate --seed %d\n", seed);
  }

  const double seconds = absl::ToDoubleSeconds(Now() - start);
  absl::PrintF("%.1f s on %d cores: %.0f simulated seconds a second\n", seconds,
               std::min(settings.jobs, started), totals.simulated_seconds / seconds);
  absl::PrintF(
      "%d seeds, %d failed, %d faults, %d takeovers, %d resizes, %d restores, %d checks, %d "
      "messages, %d bytes, "
      "%.0f simulated seconds, trace %016x\n",
      started, failed, totals.faults, totals.takeovers, totals.resizes, totals.restores,
      totals.checks, totals.messages, totals.bytes, totals.simulated_seconds, totals.trace);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace paramd::sim

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using paramd::AddOption;
  using paramd::WholeNumber;
  paramd::sim::Settings settings;
  CLI::App app("Runs clusters under faults in virtual time, and checks paramd's promises.",
               "./dev simulate");
  const CLI::Option* seed = AddOption(app, "--seed", settings.seed, WholeNumber(0, INT64_MAX),
                                      "The first seed (default: 1)");
  AddOption(app, "--count", settings.count, WholeNumber(1, 100'000'000),
            "How many seeds to run (default: 1 with --seed, and else 200)");
  AddOption(app, "--jobs", settings.jobs, WholeNumber(1, 1024),
            "How many to run at once (default: one for each core)");
  app.add_option("--log", settings.log,
                 "What to print of a run (default: info for one seed, and else off)")
      ->check(CLI::IsMember({"off", "warn", "info", "debug", "trace"}));
  app.add_flag("--keep-going", settings.keep_going, "Go on after a seed has failed");
  CLI11_PARSE(app, argc, argv);
  if (settings.count == 0) settings.count = seed->empty() ? 200 : 1;
  if (settings.log.empty()) settings.log = settings.count == 1 ? "info" : "off";
  return paramd::sim::Simulate(settings);
}
