#ifndef PARAMD_SERVER_CLUSTER_MIRROR_H_
#define PARAMD_SERVER_CLUSTER_MIRROR_H_

#include <atomic>
#include <memory>

#include "server/cluster/journal.h"
#include "server/cluster/roster.h"
#include "server/cluster/shard.h"

namespace paramd {

// A primary's dealings with one standby: it seeds it in the background, and keeps its journal. To
// destroy it is to go on without the standby, which the map must allow.
class Mirror {
 public:
  // `changed` is called when the stage rises, or the journal fails.
  Mirror(Shard& shard, const Roster& roster, uint32_t index, const v1::Process& standby,
         std::function<void()> changed);
  ~Mirror();

  const v1::Process& standby() const { return standby_; }
  Journal& journal() const { return *journal_; }
  v1::Seat::Stage stage() const { return stage_; }

 private:
  absl::Status Seed();
  void Reach(v1::Seat::Stage stage);

  Shard& shard_;
  const v1::Process standby_;
  const std::function<void()> changed_;
  std::shared_ptr<Journal> journal_;
  std::atomic<v1::Seat::Stage> stage_ = v1::Seat::SEEDING;
  Notification ended_;
  Task seeder_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CLUSTER_MIRROR_H_
