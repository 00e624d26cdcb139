#include "server/api/http/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <vector>

#include "absl/strings/ascii.h"

namespace paramd {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

class Families {
 public:
  // A name that ends in _total is a counter's.
  template <typename Number>
  void Add(const std::string& name, const char* help, const Labels& labels, Number value) {
    ClientMetric& metric = Metric(
        name, help, name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge, labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  void Add(const std::string& name, const char* help, const Labels& labels,
           const v1::Histogram& given) {
    ClientMetric::Histogram& histogram =
        Metric(name, help, MetricType::Histogram, labels).histogram;
    histogram.sample_sum = given.sum();
    for (int i = 0; i < given.counts_size(); ++i) {
      histogram.sample_count += given.counts(i);
      histogram.bucket.push_back(
          {histogram.sample_count,
           i < given.bounds_size() ? given.bounds(i) : std::numeric_limits<double>::infinity()});
    }
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  ClientMetric& Metric(const std::string& name, const char* help, MetricType type,
                       const Labels& labels) {
    auto family = std::ranges::find(families_, "paramd_" + name, &prometheus::MetricFamily::name);
    if (family == families_.end())
      family = families_.insert(family, {"paramd_" + name, help, type, {}});
    ClientMetric& metric = family->metric.emplace_back();
    metric.label = labels;
    return metric;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddJob(const v1::Overview::Job& job, Families& all) {
  // Prometheus has a label "job" of its own.
  const Labels labels = {{"paramd_job", job.name()}};
  const v1::Traffic& traffic = job.traffic();
  all.Add("pushes_total", "Pushes begun.", labels, traffic.pushes());
  all.Add("pulls_total", "Pull messages answered.", labels, traffic.pulls());
  all.Add("received_bytes_total", "Bytes of gradients and values received.", labels,
          traffic.bytes_in());
  all.Add("sent_bytes_total", "Bytes of weights sent.", labels, traffic.bytes_out());
  all.Add("push_seconds", "Time to answer a message of a push, with any wait for other trainers.",
          labels, traffic.push_seconds());
  all.Add("pull_seconds", "Time to answer a message of a pull.", labels, traffic.pull_seconds());
  all.Add("staleness_versions", "How many versions a push was behind.", labels,
          traffic.staleness());
  all.Add("stale_gradients_total", "Gradients dropped or damped, as stale or late.", labels,
          traffic.stale_gradients());
  all.Add("skipped_rows_total", "New rows left out at the memory limit.", labels,
          traffic.rows_skipped());
  all.Add("dropped_trainers_total", "Trainers dropped from their rounds. The leader counts them.",
          labels, traffic.trainers_dropped());
  all.Add("job_memory_bytes", "The job's weights and optimizer state on this shard.", labels,
          job.bytes());
  all.Add("job_quota_bytes", "The most that the job may have on this shard.", labels,
          job.quota_bytes());
  all.Add("rows", "Rows stored on this shard.", labels, job.rows());
  const v1::ShardStatus& status = job.status();
  all.Add("tensors", "Parameters and tables.", labels, status.tensors());
  all.Add("lost_tensors", "Tensors of which this shard has lost its share.", labels,
          status.lost_size());
  all.Add("trainers", "Trainers in a round, or heard from in the last minute.", labels,
          status.trainers_size());
  double wait = 0;
  for (const v1::Wait& waiting : status.waits()) wait = std::max(wait, waiting.seconds());
  all.Add("longest_wait_seconds", "For how long trainers have been waiting for another.", labels,
          wait);
  all.Add("snapshot_timestamp_seconds", "When the newest snapshot was taken, or 0.", labels,
          static_cast<double>(status.newest_snapshot().unix_micros()) / 1e6);
  all.Add("snapshot_backed_up", "Whether this shard's part of it is in the backup directory.",
          labels, status.backed_up());
  all.Add("loss_timestamp_seconds", "When a crash last lost pushes, or 0.", labels,
          static_cast<double>(status.loss().unix_micros()) / 1e6);
}

void AddPool(const v1::ShardStatus& status, Families& all) {
  const v1::PoolStatus& pool = status.pool();
  const bool standby = status.state() == v1::ShardStatus::STANDBY;
  const bool spare = status.state() == v1::ShardStatus::SPARE;
  all.Add("role", "What the process is in its pool.",
          {{"role", standby || spare ? (spare ? "spare" : "standby") : "primary"}}, 1);
  all.Add("etcd_up", "Whether the process can use etcd.", {}, pool.etcd_error().empty());
  const auto seats = pool.map().seats() | std::views::take(pool.map().placement().shards());
  all.Add("unprotected_shards", "Shards of the cluster without a standby that can take over.", {},
          std::ranges::count(seats, v1::Seat::SEEDING, &v1::Seat::stage));
  all.Add("shards", "Shards of the cluster.", {}, seats.size());
  all.Add("promotions_total", "How often a standby of the cluster has taken over.", {},
          pool.map().promotions());
  all.Add("moving_slots", "The slots that the resize under way moves.", {}, pool.slots_moving());
}

}  // namespace

std::string FormatMetrics(const v1::Overview& overview) {
  Families all;
  const v1::ShardStatus& status = overview.status();
  all.Add("build_info", "The daemon's version, and its place.",
          {{"version", status.version()}, {"shard", std::to_string(status.shard())}}, 1);
  all.Add("serving", "Whether the shard serves.", {}, status.state() == v1::ShardStatus::SERVING);
  for (int kind = 0; kind < v1::Problem::Kind_ARRAYSIZE; ++kind) {
    all.Add("problem",
            "Whether something of this kind is stuck or failing. `paramctl status` says why.",
            {{"kind", absl::AsciiStrToLower(v1::Problem::Kind_Name(kind))}},
            std::ranges::count(status.problems(), kind, &v1::Problem::kind));
  }
  if (status.has_pool()) AddPool(status, all);
  all.Add("memory_bytes", "Tensors, and the gradients and connections of trainers.", {},
          status.memory_bytes());
  all.Add("memory_limit_bytes", "Their share of --max-memory.", {}, status.memory_limit_bytes());
  all.Add("snapshot_failures_total",
          "Automatic snapshots that have failed. The leader counts them.", {},
          overview.snapshot_failures());
  for (const auto& [cause, count] :
       std::map(overview.refusals().begin(), overview.refusals().end())) {
    all.Add("refusals_total", "Calls and connections refused.", {{"cause", cause}}, count);
  }
  for (const v1::Overview::Job& job : overview.jobs()) AddJob(job, all);
  return all.Text();
}

}  // namespace paramd
