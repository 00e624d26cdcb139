#ifndef PARAMD_CLIENT_INTERNAL_CLUSTER_SESSION_H_
#define PARAMD_CLIENT_INTERNAL_CLUSTER_SESSION_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/internal/cluster/directory.h"
#include "client/internal/pipes/dialer.h"
#include "client/options.h"
#include "optimizer/spec.h"
#include "proto/base/backoff.h"
#include "proto/base/environment.h"
#include "proto/net/address.h"
#include "proto/net/network.h"
#include "proto/paramd.pb.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {

// What the client knows of a tensor.
struct Handle {
  // Its stale gradients are dropped or damped.
  bool is_weighed() const { return spec.mode().on_stale() != v1::Mode::APPLY; }

  Spec spec;
  uint64_t generation = 0;
  bool lost = false;
  // As in TensorInfo: the highest of any shard.
  uint64_t origin = 0;
  // One more than the version last read, or 0. Use std::atomic_ref.
  mutable uint64_t read = 0;
};

using Handles = std::vector<std::shared_ptr<const Handle>>;

// The pauses between the tries of a call. A standby can take over at any moment, so in a pool they
// stay short.
inline Backoff CallBackoff(bool pooled) {
  return {absl::ZeroDuration(), absl::Milliseconds(pooled ? 30 : 200)};
}

// The DEADLINE_EXCEEDED for a shard, with the last reason that it gave, if any.
absl::Status TimedOut(std::string_view shard, const absl::Status& last);

// As Client::CheckProcess.
absl::Status CheckProcess();

// A client's view of its cluster: the map, the tensors that it has met, and the last loss that it
// was told of. Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Connect(std::string_view address,
                                                          ClientOptions options);

  // Fills in the options' defaults, and checks them.
  static absl::StatusOr<v1::Caller> MakeCaller(ClientOptions& options);
  static absl::StatusOr<Credentials> OpenCredentials(const ClientOptions& options);

  const Credentials& credentials() const { return directory_.credentials(); }
  uint64_t trainer() const { return trainer_; }
  // Goes on as a new trainer, after the job has forgotten this one.
  absl::Status Renew(absl::Time deadline);
  const ClientOptions& options() const { return options_; }
  absl::Time Deadline() const { return Now() + options_.timeout; }
  bool Interrupted() const { return options_.interrupted(); }
  v1::Caller caller() const;

  Dialer& dialer() const { return *options_.dialer; }
  MapPtr map() const { return directory_.map(); }
  Directory& directory() { return directory_; }
  // For a call that waits on a shard of that map: whether to give it up, because the caller has
  // been interrupted, or the shard is elsewhere now. It asks others about a shard that is silent.
  std::function<bool()> GiveUp(MapPtr map, uint32_t shard);

  // Makes a unary call of any of the addresses, again and again while it is UNAVAILABLE. Returns
  // the one that has answered.
  static absl::StatusOr<std::string> CallAny(absl::Span<const Address> addresses,
                                             Directory& directory, std::string_view method,
                                             const google::protobuf::MessageLite& request,
                                             const ClientOptions& options,
                                             google::protobuf::MessageLite& response);

  // The same of one of the shards, as this client. A `lengthy` call that has got through may
  // outlast the deadline. If there is no such shard any more, it gives Resized().
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(uint32_t shard, std::string_view method, Request request,
                                absl::Time deadline, bool lengthy = false) {
    RETURN_IF_ERROR(CheckProcess());
    (*request.mutable_caller() = caller()).set_shard(shard);
    Response response;
    RETURN_IF_ERROR(CallShard(shard, method, request, deadline, lengthy, response));
    return response;
  }

  // Tries once.
  absl::StatusOr<v1::OpenPipeResponse> AskForPipe(const MapPtr& map, uint32_t shard,
                                                  absl::Time deadline);

  // Asks every shard, and adds their shares up. Without names, it lists all tensors.
  absl::StatusOr<std::vector<v1::TensorInfo>> Describe(absl::Span<const std::string_view> names,
                                                       absl::Time deadline);

  // A handle for each name, from the shards if need be. A handle keeps its generation until it is
  // forgotten, which is how a push finds out about a restore.
  absl::StatusOr<Handles> Resolve(absl::Span<const std::string_view> names, absl::Time deadline);
  void Forget(absl::Span<const std::string_view> names);
  void ForgetAll();
  // Takes on the present definitions of those of the names that have only been altered since the
  // client met them. Returns whether none has been restored or removed.
  absl::StatusOr<bool> FollowAlterations(absl::Span<const std::string_view> names,
                                         absl::Time deadline);
  // Forgets those of the names that now have another shape or type.
  absl::Status Refresh(absl::Span<const std::string_view> names, absl::Time deadline);

  // Asks the leader. DATA_LOSS, once, if the job has had a loss that this client has not been told
  // of.
  absl::Status CheckForLoss(absl::Time deadline);

  // After a DATA_LOSS for a call made as `caller`: learns of the loss, if that was the reason.
  // Returns true if another call has reported it meanwhile, so that this one should try again.
  bool LearnOfLoss(const v1::Caller& caller, absl::Time deadline);

 private:
  Session(ClientOptions options, Credentials credentials, const v1::Caller& caller,
          std::vector<Address> given)
      : options_(std::move(options)),
        directory_(dialer().network(), std::move(credentials), caller, std::move(given)),
        caller_(caller) {}

  absl::Status CallShard(uint32_t shard, std::string_view method,
                         const google::protobuf::MessageLite& request, absl::Time deadline,
                         bool lengthy, google::protobuf::MessageLite& response);

  // For a second name, the handle is that of the tensor which it shares.
  absl::StatusOr<std::shared_ptr<const Handle>> MakeHandle(v1::TensorInfo info,
                                                           absl::Time deadline);

  const ClientOptions options_;
  Directory directory_;
  std::atomic<uint64_t> trainer_ = RandomId();

  mutable Mutex mu_;
  v1::Caller caller_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, std::shared_ptr<const Handle>> handles_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_CLUSTER_SESSION_H_
