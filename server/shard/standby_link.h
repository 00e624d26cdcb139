#ifndef PARAMD_SERVER_SHARD_STANDBY_LINK_H_
#define PARAMD_SERVER_SHARD_STANDBY_LINK_H_

#include <atomic>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/base/mutex.h"
#include "server/log/log_shipper.h"

namespace paramd {

// The log shipper to a primary's standby, if it has or has had one. Thread-safe.
class StandbyLink {
 public:
  // Null if there has been none.
  std::shared_ptr<LogShipper> shipper() const {
    if (!attached_) return nullptr;
    const ReaderMutexLock lock(mu_);
    return shipper_;
  }
  // Null unless the standby may be taken for up to date.
  std::shared_ptr<LogShipper> required() const {
    std::shared_ptr<LogShipper> present = shipper();
    return present != nullptr && present->required() ? present : nullptr;
  }

  void Attach(std::shared_ptr<LogShipper> shipper) {
    const MutexLock lock(mu_);
    shipper_ = std::move(shipper);
    attached_ = true;
  }

  // Logs an event of the whole shard. Do so before the deed, so that it also comes before any push
  // that builds on it.
  void Log(absl::FunctionRef<void(v1::Event&)> fill) const {
    const std::shared_ptr<LogShipper> present = shipper();
    if (present == nullptr || present->closed()) return;
    v1::Event event;
    fill(event);
    present->Append(std::move(event));
  }

  // As LogShipper::Confirm. Nothing that the shard has done may be answered for without it.
  absl::Status Confirm(absl::Time deadline) const {
    const std::shared_ptr<LogShipper> present = shipper();
    return present == nullptr ? absl::OkStatus() : present->Confirm(deadline);
  }

 private:
  // It spares each push the mutex where there is no standby.
  std::atomic<bool> attached_ = false;
  mutable Mutex mu_;
  std::shared_ptr<LogShipper> shipper_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_STANDBY_LINK_H_
