#ifndef PARAMD_SERVER_JOB_TRAFFIC_H_
#define PARAMD_SERVER_JOB_TRAFFIC_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "proto/admin.pb.h"

namespace paramd {

// Counts whole numbers in buckets whose bounds double. Thread-safe.
class Histogram {
 public:
  static constexpr size_t kBounds = 22;

  // Bucket i holds those up to 2^i - 1.
  void Add(uint64_t units) {
    buckets_[std::min<size_t>(std::bit_width(units), kBounds)].fetch_add(1,
                                                                         std::memory_order_relaxed);
    sum_.fetch_add(units, std::memory_order_relaxed);
  }

  void Report(double unit, v1::Histogram& out) const {
    for (size_t i = 0; i < buckets_.size(); ++i) {
      if (i < kBounds) out.add_bounds(static_cast<double>((uint64_t{1} << i) - 1) * unit);
      out.add_counts(buckets_[i]);
    }
    out.set_sum(static_cast<double>(sum_) * unit);
  }

 private:
  std::array<std::atomic<uint64_t>, kBounds + 1> buckets_{};
  std::atomic<uint64_t> sum_ = 0;
};

// What one job's trainers have asked of this shard since it started. Thread-safe.
struct Traffic {
  void Report(v1::Traffic& out) const {
    out.set_pushes(pushes);
    out.set_pulls(pulls);
    out.set_bytes_in(bytes_in);
    out.set_bytes_out(bytes_out);
    out.set_rows_skipped(rows_skipped);
    out.set_stale_gradients(stale_gradients);
    out.set_trainers_dropped(trainers_dropped);
    push_micros.Report(1e-6, *out.mutable_push_seconds());
    pull_micros.Report(1e-6, *out.mutable_pull_seconds());
    staleness.Report(1, *out.mutable_staleness());
  }

  std::atomic<uint64_t> pushes = 0;
  std::atomic<uint64_t> pulls = 0;
  std::atomic<uint64_t> bytes_in = 0;
  std::atomic<uint64_t> bytes_out = 0;
  std::atomic<uint64_t> rows_skipped = 0;
  std::atomic<uint64_t> stale_gradients = 0;
  std::atomic<uint64_t> trainers_dropped = 0;
  Histogram push_micros;
  Histogram pull_micros;
  Histogram staleness;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_TRAFFIC_H_
