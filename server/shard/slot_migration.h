#ifndef PARAMD_SERVER_SHARD_SLOT_MIGRATION_H_
#define PARAMD_SERVER_SHARD_SLOT_MIGRATION_H_

#include <map>
#include <memory>

#include "server/checkpoint/progress.h"
#include "server/job/jobs.h"
#include "server/log/log_receiver.h"
#include "server/log/log_shipper.h"
#include "server/peers/peer_clients.h"

namespace paramd {

// One shard's part in one resize: the shippers that take its slots elsewhere, and the receivers
// that bring others here. Thread-safe once Start has returned.
class SlotMigration {
 public:
  SlotMigration(const v1::PeerRequest::Move& move, const v1::Placement& present, uint32_t shard,
                const LogReceiver::Replay& replay);
  ~SlotMigration() { Close(); }

  uint64_t id() const { return id_; }

  // Notes that the shard takes this step. False if it has taken it, or a later one.
  bool Advance(v1::PeerRequest::Move::Step step) {
    if (step <= last_step_) return false;
    last_step_ = step;
    return true;
  }

  // No job may be added meanwhile.
  void Start(Jobs& jobs, const PeerClients& peers, Progress& progress);
  // Waits until the other shards have the stored pages.
  absl::Status Await();
  // With the jobs closed: waits until those shards, and their standbys, have everything.
  absl::Status HandOver(absl::Span<const JobPtr> jobs);

  absl::Status Take(uint32_t sender, const v1::PeerRequest::LogBatch& batch,
                    v1::LogBatchReply& response);

  // Fails the shippers. It can be called at any time.
  void Interrupt();
  // Also returns only once nothing comes or goes.
  void Close();

 private:
  struct Outflow {
    SlotSet slots;
    std::string label;
    std::shared_ptr<LogShipper> shipper;
  };

  absl::Status Flush(absl::Time deadline);

  const uint64_t id_;
  v1::PeerRequest::Move::Step last_step_ = v1::PeerRequest::Move::EXPECT;
  // Guards the making of the shippers against Interrupt.
  Mutex mu_;
  // By shard.
  std::map<uint32_t, Outflow> outflows_;
  std::map<uint32_t, LogReceiver> inflows_;
  Task copy_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SLOT_MIGRATION_H_
