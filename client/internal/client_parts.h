#ifndef PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_
#define PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_

#include <algorithm>
#include <memory>
#include <utility>

#include "client/client.h"
#include "client/internal/courier.h"
#include "client/internal/heartbeat.h"
#include "client/internal/lanes.h"
#include "client/internal/session.h"
#include "client/internal/worker.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {

// All that a Client owns. It stays in place when the Client is moved.
struct Client::Parts {
  explicit Parts(std::unique_ptr<internal::Session> connected)
      : session(std::move(connected)),
        lanes(*session),
        heartbeat(*session),
        courier(*session, lanes, heartbeat) {}

  absl::Status Finish() {
    worker.Drain();
    RETURN_IF_ERROR(
        courier.Flush(std::min(session->Deadline(), Now() + absl::Seconds(2)), /*keeps=*/false));
    return courier.CheckForLoss();
  }

  ~Parts() {
    const absl::Status status = Finish();
    if (!status.ok()) session->options().log(status.message());
    // If this fails, the leader soon finds out by itself.
    heartbeat
        .Tell(v1::HeartbeatRequest::LEAVE, std::min(session->Deadline(), Now() + absl::Seconds(3)))
        .IgnoreError();
  }

  absl::Status Send(const internal::Courier::Push& push) {
    return courier.Send(push, session->Deadline());
  }

  const std::unique_ptr<internal::Session> session;
  internal::Lanes lanes;
  internal::Heartbeat heartbeat;
  internal::Courier courier;
  internal::Worker worker;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_
