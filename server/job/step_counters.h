#ifndef PARAMD_SERVER_JOB_STEP_COUNTERS_H_
#define PARAMD_SERVER_JOB_STEP_COUNTERS_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "optimizer/optimizer.h"

namespace paramd {

// What a tensor's pushes have added up to. It is counted when a push begins, or a round is sealed,
// and so is the same on every shard at a cut.
struct StepCounters {
  // The step parameter of the next step.
  StepParams Next(uint64_t its_samples, std::optional<double> its_lr) const {
    return {.step = step + 1,
            .samples_before = samples,
            .samples = its_samples,
            .lr = its_lr ? its_lr : lr};
  }
  void CountStep(uint64_t its_samples) {
    ++step;
    samples += its_samples;
  }

  // Around each change of the weights.
  void BeginVersion() {
    ++version;
    ++unsettled;
  }
  void SettleVersion() { unsettled -= std::min<uint64_t>(unsettled, 1); }
  // The weights include at least so many changes.
  uint64_t settled() const { return version - std::min(unsettled, version); }

  bool IsStill(uint64_t had) const { return had == version && blurred != version; }

  // The rate that an operator has set.
  std::optional<double> lr;
  uint64_t step = 0;
  uint64_t samples = 0;
  uint64_t version = 0;
  uint64_t unsettled = 0;
  // The weights have changed after this version was reported, by a push that came very late.
  std::optional<uint64_t> blurred;
  // By rank.
  std::map<uint32_t, std::string> records;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_STEP_COUNTERS_H_
