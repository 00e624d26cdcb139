#ifndef PARAMD_SERVER_LOG_LOG_SHIPPER_H_
#define PARAMD_SERVER_LOG_LOG_SHIPPER_H_

#include <deque>
#include <memory>

#include "proto/base/environment.h"
#include "server/log/change_log.h"
#include "server/peers/peer_channel.h"
#include "server/peers/peer_clients.h"

namespace paramd {

// Sends a shard's events to one LogReceiver, in batches, and in order. When it has none, it sends
// an empty batch as a sign of life. Thread-safe.
class LogShipper final : public LogSink {
 public:
  // For so long after a batch has set out, a receiver that has taken it does not take over.
  static constexpr absl::Duration kFreshness = absl::Milliseconds(500);

  // `envelope` has the stream's name in its `log_batch`. `failed` is called if the shipper
  // fails.
  LogShipper(
      const PeerClients& peers, const std::string& address, v1::PeerRequest envelope,
      std::optional<SlotSet> slots, std::function<void()> failed = [] {});
  ~LogShipper() override { Release(); }

  void Append(v1::Event event) override;
  void AwaitRoom() override;
  bool closed() const override { return closed_; }

  // For bulk copies, so that pushes do not queue behind them. It waits only a moment, or pushes
  // could keep a copy from ever ending.
  void AwaitLull();
  // Waits until the receiver has all that was appended.
  absl::Status Flush(absl::Time deadline);
  // Makes another call of the receiver's process, for as long as the shipper lasts.
  template <typename Request>
  absl::StatusOr<ReplyTo<Request>> Ask(Request request,
                                       absl::Time deadline = absl::InfiniteFuture(),
                                       v1::PeerRequest envelope = {}) {
    envelope.MergeFrom(envelope_);
    return asks_->Call(std::move(envelope), std::move(request), deadline);
  }

  // From now on the receiver may be taken for up to date. So the shipper no longer gives up on
  // it by itself, and nothing is to be acknowledged without Confirm.
  void Require();
  bool required() const;
  // Waits until the receiver has all that was appended, and has lately shown that it has not taken
  // over. Or else until the shipper is released.
  absl::Status Confirm(absl::Time deadline);

  // Why it has failed, if it has.
  absl::Status status() const;
  // For how long calls have been failing, or nothing has come back.
  absl::Duration silence() const;
  // The receiver has failed to answer several times, and for too long.
  bool IsLost() const;

  // UNAVAILABLE if the receiver is required and lost, so that nothing can be acknowledged.
  absl::Status CheckFlowing() const;

  // Each of these closes the shipper. After Fail, Confirm still waits for one of the others.
  // Release says that nobody relies on the receiver any more, and Disown that this shard is
  // another's now.
  void Fail(absl::Status why);
  void Release() { End(absl::OkStatus()); }
  void Disown() { End(absl::UnavailableError("this process is no longer the shard's primary")); }
  // The shard is stopping, and its last changes must not wait for room, nor anything for Ask.
  void Unbind();

 private:
  bool IsLostLocked() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void End(absl::Status outcome);
  void Run();
  // Returns how many events it holds.
  size_t NextBatch(v1::PeerRequest& request);
  absl::Status Deliver(const v1::PeerRequest& request);

  const std::unique_ptr<PeerChannel> channel_;
  const std::unique_ptr<PeerChannel> asks_;
  const v1::PeerRequest envelope_;
  const std::function<void()> failed_;
  std::atomic<bool> closed_ = false;

  mutable Mutex mu_;
  // With the size of each.
  std::deque<std::pair<v1::Event, size_t>> queue_ ABSL_GUARDED_BY(mu_);
  size_t queued_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t appended_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t taken_ ABSL_GUARDED_BY(mu_) = 0;
  // Somebody waits for what is in the queue.
  bool wanted_ ABSL_GUARDED_BY(mu_) = false;
  bool required_ ABSL_GUARDED_BY(mu_) = false;
  bool bounded_ ABSL_GUARDED_BY(mu_) = true;
  // When the latest call that was answered set out, and when its answer came.
  absl::Time asked_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Time heard_ ABSL_GUARDED_BY(mu_) = Now();
  int failures_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mu_);
  // What Confirm answers once the shipper has ended.
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mu_);

  Task sender_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LOG_LOG_SHIPPER_H_
