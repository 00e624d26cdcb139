#ifndef PARAMD_SERVER_SHARD_SLOT_COLLECTOR_H_
#define PARAMD_SERVER_SHARD_SLOT_COLLECTOR_H_

#include <atomic>

#include "proto/base/executor.h"
#include "server/job/job.h"

namespace paramd {

// Frees what a shard's tensors have of slots that it no longer holds, in the background. It takes a
// quarter of a core, so that pushes get their locks. Thread-safe.
class SlotCollector {
 public:
  // No two calls at once.
  void Start(absl::Span<const JobPtr> jobs);
  // Whether the tensors have nothing but what is held.
  bool done() const { return done_; }
  void Await(bool hurry);
  // Leaves the rest undone, for good.
  void Interrupt() { interrupted_ = true; }

 private:
  void Run(const std::vector<std::weak_ptr<Tensor>>& tensors);

  std::atomic<bool> done_ = true;
  std::atomic<bool> hurried_ = false;
  std::atomic<bool> interrupted_ = false;
  Mutex mu_;
  Task work_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_SLOT_COLLECTOR_H_
