#ifndef PARAMD_CLIENT_INTERNAL_CALLS_CALL_CONTEXTS_H_
#define PARAMD_CLIENT_INTERNAL_CALLS_CALL_CONTEXTS_H_

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "client/internal/calls/scratch.h"
#include "client/internal/cluster/session.h"
#include "client/internal/pipes/streams.h"

namespace paramd::internal {

// What one call needs to itself.
struct CallContext {
  explicit CallContext(Session& session) : streams(session) {}

  Streams streams;
  Scratch scratch;
};

// As many call contexts as there have been calls at once. Thread-safe.
class CallContexts {
 public:
  using Lease = std::unique_ptr<CallContext, std::function<void(CallContext*)>>;

  explicit CallContexts(Session& session) : session_(session) {}

  Lease Take() {
    const MutexLock lock(mu_);
    if (idle_.empty()) idle_.push_back(std::make_unique<CallContext>(session_));
    Lease lease(idle_.back().release(),
                [this](CallContext* context) { Return(std::unique_ptr<CallContext>(context)); });
    idle_.pop_back();
    return lease;
  }

 private:
  void Return(std::unique_ptr<CallContext> context) {
    context->scratch.Reset();
    if (context->streams.all_local()) context->scratch.Share();
    const MutexLock lock(mu_);
    idle_.push_back(std::move(context));
  }

  Session& session_;
  Mutex mu_;
  std::vector<std::unique_ptr<CallContext>> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CALLS_CALL_CONTEXTS_H_
