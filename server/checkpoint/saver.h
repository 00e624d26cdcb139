#ifndef PARAMD_SERVER_CHECKPOINT_SAVER_H_
#define PARAMD_SERVER_CHECKPOINT_SAVER_H_

#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "proto/base/executor.h"
#include "proto/peer.pb.h"
#include "server/checkpoint/archive.h"
#include "server/checkpoint/capture.h"
#include "server/checkpoint/progress.h"
#include "server/runtime/options.h"

namespace paramd {

// Runs a shard's captures, one at a time. One that a cut starts goes on by itself, so writers never
// wait for a leader that has died. Thread-safe.
class Saver {
 public:
  // What a state stream is of.
  struct Extent {
    uint64_t ledger_version = 0;
    uint32_t shards = 1;
    SlotSet slots;
    // The tensors may hold more than these.
    bool filtered = false;
  };

  Saver(const NodeOptions& options, const Archive& archive, Progress& progress)
      : options_(options), archive_(archive), progress_(progress) {}
  ~Saver() { Abort(); }

  // Starts the save or the digest that `act` asks for. Nothing may be changing the jobs.
  void Start(uint64_t serial, const v1::PeerRequest::Act& act, absl::Span<const JobPtr> jobs,
             const Extent& extent);

  // Waits for what the cut with this serial started.
  absl::StatusOr<v1::FinishReply> Finish(uint64_t serial);

  // Ends the capture under way, if any, and returns once it has let go of its tensors.
  void Abort();

  // The disk that a stop takes at most for so much state, with its framing and the file system's
  // own.
  static uint64_t StopBytes(uint64_t state_bytes) {
    return state_bytes + (state_bytes / 128) + (uint64_t{256} << 10);
  }

  absl::Status WriteShutdownFile(absl::Span<const JobPtr> jobs, const Extent& extent) const;

 private:
  using Result = Future<absl::StatusOr<v1::FinishReply>>;

  std::shared_ptr<Capture> Freeze(absl::Span<const JobPtr> jobs, bool with_drafts,
                                  const Extent& extent) const;
  absl::StatusOr<v1::FinishReply> Run(const v1::PeerRequest::Act& act, Capture& capture) const;

  const NodeOptions& options_;
  const Archive& archive_;
  Progress& progress_;

  Mutex mu_;
  uint64_t serial_ ABSL_GUARDED_BY(mu_) = 0;
  std::weak_ptr<Capture> capture_ ABSL_GUARDED_BY(mu_);
  Result result_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_SAVER_H_
