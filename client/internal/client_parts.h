#ifndef PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_
#define PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_

#include <algorithm>
#include <memory>
#include <utility>

#include "client/client.h"
#include "client/internal/calls/call_contexts.h"
#include "client/internal/calls/call_driver.h"
#include "client/internal/calls/worker.h"
#include "client/internal/cluster/heartbeat.h"
#include "client/internal/cluster/session.h"
#include "proto/base/environment.h"
#include "proto/status_macros.h"

namespace paramd {

// All that a Client owns. It stays in place when the Client is moved.
struct Client::Parts {
  explicit Parts(std::unique_ptr<internal::Session> connected)
      : session(std::move(connected)),
        contexts(*session),
        heartbeat(*session),
        driver(*session, contexts, heartbeat) {}

  absl::Status Finish() {
    worker.Drain();
    RETURN_IF_ERROR(
        driver.Flush(std::min(session->Deadline(), Now() + absl::Seconds(2)), /*keeps=*/false));
    return driver.CheckForLoss();
  }

  ~Parts() {
    const absl::Status status = Finish();
    if (!status.ok()) session->options().log(status.message());
    // If this fails, the leader soon finds out by itself.
    heartbeat
        .Tell(v1::HeartbeatRequest::LEAVE, std::min(session->Deadline(), Now() + absl::Seconds(3)))
        .IgnoreError();
  }

  absl::Status Send(const internal::CallDriver::Push& push) {
    return driver.Send(push, session->Deadline());
  }

  const std::unique_ptr<internal::Session> session;
  internal::CallContexts contexts;
  internal::Heartbeat heartbeat;
  internal::CallDriver driver;
  internal::Worker worker;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_INTERNAL_CLIENT_PARTS_H_
