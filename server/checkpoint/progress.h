#ifndef PARAMD_SERVER_CHECKPOINT_PROGRESS_H_
#define PARAMD_SERVER_CHECKPOINT_PROGRESS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "proto/storage/snapshot_files.h"

namespace paramd {

// How far a shard's long work has come, for progress bars. Thread-safe.
class Progress {
 public:
  // Counts one piece of work for as long as it lives.
  class Scope {
   public:
    // If `interruptible`, the work fails once the shard is stopping.
    Scope(Progress& progress, uint64_t bytes, bool interruptible)
        : progress_(progress), bytes_(bytes), interruptible_(interruptible) {
      progress_.total_ += bytes_;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      progress_.done_ -= done_;
      progress_.total_ -= bytes_;
    }

    OnBytes on_bytes() {
      return [this](uint64_t bytes) {
        done_ += bytes;
        progress_.done_ += bytes;
        return interruptible_ && progress_.interrupted_
                   ? absl::UnavailableError("the shard is stopping")
                   : absl::OkStatus();
      };
    }

   private:
    Progress& progress_;
    const uint64_t bytes_;
    const bool interruptible_;
    std::atomic<uint64_t> done_ = 0;
  };

  uint64_t total() const { return total_; }
  uint64_t done() const { return std::min<uint64_t>(done_, total_); }
  void Interrupt() { interrupted_ = true; }

 private:
  std::atomic<uint64_t> done_ = 0;
  std::atomic<uint64_t> total_ = 0;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_PROGRESS_H_
