#ifndef PARAMD_TESTS_SIMULATION_ETCD_H_
#define PARAMD_TESTS_SIMULATION_ETCD_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/etcd.pb.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/wires.h"

namespace paramd::sim {

// As much of etcd as proto/etcd.proto has. The real etcd client talks to it over the wires, and
// metadata_store_test.cc holds it to the same contract as a real one.
class SimulatedEtcd {
 public:
  static constexpr std::string_view kAddress = "etcd:2379";

  explicit SimulatedEtcd(Wires& wires);

  Process& process() const { return process_; }

  // At its quota, etcd refuses puts and new leases, and still prolongs and revokes leases.
  void set_full(bool full) { full_ = full; }
  // Its members have no leader for so long. The new leader starts all leases afresh.
  void HoldElection(absl::Duration duration);

  // As if it had been started on an empty data directory.
  void Wipe();

  // Is called after each put, with the process that has made it.
  std::function<void(const etcd::KeyValue&, const Process&)> on_put = [](auto&&...) {};

 private:
  struct Entry {
    etcd::KeyValue stored;
    int64_t lease = 0;
  };
  struct Lease {
    absl::Duration ttl;
    absl::Time expiry;
  };

  absl::Status Serve(const StreamPtr& stream);
  template <typename Request, typename Response>
  absl::Status Answer(const StreamPtr& stream,
                      absl::Status (SimulatedEtcd::*method)(const Request&, const Process&,
                                                            Response&));
  absl::Status Range(const etcd::RangeRequest& request, const Process& client,
                     etcd::RangeResponse& response);
  absl::Status Txn(const etcd::TxnRequest& request, const Process& client,
                   etcd::TxnResponse& response);
  absl::Status Grant(const etcd::LeaseGrantRequest& request, const Process& client,
                     etcd::LeaseResponse& response);
  absl::Status KeepAlive(const etcd::LeaseRequest& request, const Process& client,
                         etcd::LeaseResponse& response);
  absl::Status Revoke(const etcd::LeaseRequest& request, const Process& client,
                      etcd::Response& response);
  absl::Status Watch(const StreamPtr& stream);

  bool Holds(const etcd::TxnRequest::Compare& compare) const;
  void EndLease(int64_t id);
  void ExpireLeases();

  Wires& wires_;
  Scheduler& scheduler_;
  Process& process_;
  bool full_ = false;
  int elections_ = 0;
  int64_t revision_ = 1;
  int64_t last_lease_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<int64_t, Lease> leases_;
  std::vector<etcd::WatchResponse::Event> history_;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_ETCD_H_
