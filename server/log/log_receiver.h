#ifndef PARAMD_SERVER_LOG_LOG_RECEIVER_H_
#define PARAMD_SERVER_LOG_LOG_RECEIVER_H_

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/environment.h"
#include "proto/base/mutex.h"
#include "proto/peer.pb.h"

namespace paramd {

// The far end of a LogShipper. It replays each event once, in order. Thread-safe.
class LogReceiver {
 public:
  using Replay = std::function<absl::Status(const v1::Event&)>;

  // If it `stages`, a job's events are replayed only once their commit has come.
  // A replay fails if it goes on for long without a change in `progress`.
  LogReceiver(
      Replay replay, bool stages, std::function<uint64_t()> progress = [] { return 0; })
      : replay_(std::move(replay)), stages_(stages), progress_(std::move(progress)) {}

  absl::Status Take(const v1::PeerRequest::LogBatch& batch, v1::LogBatchReply& response);

  // Answers every later batch with `why`, and returns once it replays none.
  void Refuse(absl::Status why);
  // Takes no batch until Reopen, provided that the shipper has had its last word or been silent
  // for a while, or that it is to close `in_any_case`.
  bool Close(bool in_any_case);
  void Reopen();
  // After Refuse: returns once the shipper's shard no longer answers pulls.
  void AwaitStale();

  // Why a replay has failed. The copy is then of no use.
  absl::Status failure() const;
  bool handed_over() const { return handed_over_; }
  // As in PeerRequest.LogBatch. The map may not say so yet, or not to this process.
  bool required() const { return required_; }

 private:
  absl::Status Stage(const v1::Event& event);
  absl::Status CheckMoving(uint64_t batch);

  const Replay replay_;
  const bool stages_;
  const std::function<uint64_t()> progress_;
  std::atomic<bool> handed_over_ = false;
  std::atomic<bool> required_ = false;

  // Held through a batch. It guards what follows.
  TimedMutex work_;
  uint64_t batch_ = 0;
  absl::Time heard_ = Now();
  bool closed_ = false;
  absl::Status refusal_;
  std::map<std::string, std::vector<v1::Event>> staged_;

  mutable Mutex mu_;
  absl::Status failure_ ABSL_GUARDED_BY(mu_);
  // The batch and the progress that a repeat last found, and since when they are so.
  std::pair<uint64_t, uint64_t> found_ ABSL_GUARDED_BY(mu_);
  absl::Time moved_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LOG_LOG_RECEIVER_H_
