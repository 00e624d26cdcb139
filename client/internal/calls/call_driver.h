#ifndef PARAMD_CLIENT_INTERNAL_CALLS_CALL_DRIVER_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_CALL_DRIVER_H_

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/internal/calls/call_contexts.h"
#include "client/internal/calls/compressor.h"
#include "client/internal/calls/packer.h"
#include "client/internal/calls/reservations.h"
#include "client/internal/cluster/heartbeat.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/exchange.h"
#include "client/tensors.h"

namespace paramd::internal {

// Marks the status of a push that has timed out, and is kept.
inline constexpr std::string_view kKeptPayload = "paramd/kept";
// Marks the status of a push that has taken its step, and must not be sent again.
inline constexpr std::string_view kAppliedPayload = "paramd/applied";

// Carries out pulls and numbered pushes, as Client describes them. Thread-safe.
class CallDriver {
 public:
  struct Push {
    v1::PushRequest::Kind kind = v1::PushRequest::GRADIENT;
    absl::Span<const Input> inputs;
    absl::Span<const Output> outputs;
    PushOptions options;
    // The step count that a LOAD sets.
    uint64_t count = 0;
    // Of a push that has waited in a queue: `restores()` when it was made.
    std::optional<uint64_t> restores;
  };

  CallDriver(Session& session, CallContexts& contexts, Heartbeat& heartbeat)
      : session_(session), contexts_(contexts), heartbeat_(heartbeat) {}

  // How often a call has found its tensors restored.
  uint64_t restores() const { return restores_; }

  // Unless it `tells_of_loss`, a crash is left for the next call to report.
  absl::Status Pull(absl::Span<const Output> outputs, absl::Time deadline,
                    bool tells_of_loss = true);
  absl::Status Send(const Push& push, absl::Time deadline);

  // Finishes the push that timed out, if there is one. Unless it `keeps` one that times out again,
  // that is dropped.
  absl::Status Flush(absl::Time deadline, bool keeps = true);
  // DATA_LOSS if this trainer has pushed, and no call has told it of a crash since.
  absl::Status CheckForLoss();

 private:
  // How far one try of a push has got.
  struct Delivery {
    bool sent = false;
    // It was applied, and its outputs are still to be pulled.
    bool unread = false;
    uint64_t sequence = 0;
  };

  // The handles of tensors that the arguments fit, as `check` says.
  template <typename Argument>
  absl::StatusOr<Handles> Bind(
      absl::Span<const Argument> arguments,
      absl::FunctionRef<absl::Status(const Handle&, const Argument&)> check, absl::Time deadline);
  absl::StatusOr<Handles> BindInputs(const Push& push, absl::Time deadline);
  absl::StatusOr<Handles> BindOutputs(absl::Span<const Output> outputs, absl::Time deadline);

  // Checks the push and packs it. Returns all that its first parts need but the numbers.
  absl::StatusOr<v1::PushRequest*> Pack(const Push& push, const Handles& written,
                                        const Handles& read, CallContext& context, Packer& packer);
  absl::Status PullOnce(absl::Span<const Output> outputs, const v1::Caller& caller,
                        absl::Time deadline);
  void ReportStale(const Push& push, const Handles& written, const Exchange& exchange);
  absl::Status SendOnce(const Push& push, const v1::Caller& caller, absl::Time deadline,
                        Delivery& delivery);
  absl::Status Explain(const Push& push, absl::Status refusal, absl::Time deadline);

  // The lock is not held if the deadline has passed.
  TimedMutex::Lock LockPushes(absl::Time deadline);

  // These need that lock.
  absl::Status Deliver(Exchange& exchange, const Handles& written, CallContext& context,
                       absl::Time deadline);
  absl::Status ReportMissed(const Exchange& exchange, absl::Time deadline);
  absl::Status FinishPending(CallContext& context, absl::Time deadline);

  Session& session_;
  CallContexts& contexts_;
  Heartbeat& heartbeat_;
  Compressor compressor_{session_.options().gradient_encoding};
  Compressor exact_{v1::PLAIN};
  std::atomic<uint64_t> restores_ = 0;
  // Whether it has pushed since it last asked for a loss.
  std::atomic<bool> unchecked_ = false;

  // Held from the numbering of a push to its end.
  TimedMutex push_lock_;
  Reservations reservations_{session_};
  uint64_t sequence_ = 0;

  uint64_t refused_ = 0;
  uint64_t stale_pushes_ = 0;
  std::optional<Exchange> pending_;
  Handles pending_tensors_;
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_CALL_DRIVER_H_
