#ifndef PARAMD_CLIENT_INTERNAL_SESSION_H_
#define PARAMD_CLIENT_INTERNAL_SESSION_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/options.h"
#include "optimizer/spec.h"
#include "proto/address.h"
#include "proto/link.h"
#include "proto/paramd.pb.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {

// What the client knows of a tensor.
struct Handle {
  Spec spec;
  uint64_t generation = 0;
  bool lost = false;
  // One more than the version last read, or 0. Use std::atomic_ref.
  mutable uint64_t read = 0;
};

using Handles = std::vector<std::shared_ptr<const Handle>>;

// The pause before each further try.
class Backoff {
 public:
  absl::Duration Next() {
    return std::exchange(pause_, std::min((2 * pause_) + absl::Milliseconds(1), kMost));
  }

 private:
  static constexpr absl::Duration kMost = absl::Milliseconds(200);
  absl::Duration pause_;
};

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

  const Credentials& credentials() const { return credentials_; }
  uint64_t trainer() const { return trainer_; }
  // Goes on as a new trainer, after the job has forgotten this one.
  absl::Status Renew(absl::Time deadline);
  const ClientOptions& options() const { return options_; }
  absl::Time Deadline() const { return absl::Now() + options_.timeout; }
  bool Interrupted() const { return options_.interrupted(); }
  v1::Caller caller() const;

  uint32_t shards() const { return addresses_.size(); }
  const Address& address(uint32_t shard) const { return addresses_[shard]; }
  std::string Label(uint32_t shard) const;
  absl::Span<const uint32_t> shard_of_slot() const { return shard_of_slot_; }

  // Makes a unary call, again and again while it is UNAVAILABLE. A `lengthy` call that has got
  // through may outlast the deadline.
  static absl::Status Retry(Link& link, std::string_view label, std::string_view method,
                            const google::protobuf::MessageLite& request, absl::Time deadline,
                            bool lengthy, const ClientOptions& options,
                            google::protobuf::MessageLite& response);

  // The same to one of the shards, as this client.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(uint32_t shard, std::string_view method, Request request,
                                absl::Time deadline, bool lengthy = false) {
    RETURN_IF_ERROR(CheckProcess());
    *request.mutable_caller() = caller();
    Response response;
    const absl::Status status =
        Retry(links_[shard], Label(shard), method, request, deadline, lengthy, options_, response);
    if (!status.ok()) return status;
    return response;
  }

  // Tries once.
  absl::StatusOr<v1::OpenPipeResponse> AskForPipe(uint32_t shard, absl::Time deadline);

  // Asks every shard, and adds their shares up. Without names, it lists all tensors.
  absl::StatusOr<std::vector<v1::TensorInfo>> Describe(absl::Span<const std::string_view> names,
                                                       absl::Time deadline);

  // A handle for each name, from the shards if need be. A handle keeps its generation until it is
  // forgotten, which is how a push finds out about a restore.
  absl::StatusOr<Handles> Resolve(absl::Span<const std::string_view> names, absl::Time deadline);
  void Forget(absl::Span<const std::string_view> names);
  void ForgetAll();
  // Forgets those of the names that now have another shape or type.
  absl::Status Refresh(absl::Span<const std::string_view> names, absl::Time deadline);

  // After a DATA_LOSS for a call made as `caller`: learns of the loss, if that was the reason.
  // Returns true if another call has reported it meanwhile, so that this one should try again.
  bool LearnOfLoss(const v1::Caller& caller, absl::Time deadline);

 private:
  Session(ClientOptions options, Credentials credentials)
      : options_(std::move(options)), credentials_(std::move(credentials)) {}

  // For a second name, the handle is that of the tensor which it shares.
  absl::StatusOr<std::shared_ptr<const Handle>> MakeHandle(v1::TensorInfo info,
                                                           absl::Time deadline);
  absl::Status AdoptMap(const Address& given, const v1::Cluster& cluster);

  const ClientOptions options_;
  const Credentials credentials_;
  std::atomic<uint64_t> trainer_ = RandomId();
  std::vector<Address> addresses_;
  std::deque<Link> links_;
  std::vector<uint32_t> shard_of_slot_;

  mutable absl::Mutex mu_;
  v1::Caller caller_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<std::string, std::shared_ptr<const Handle>> handles_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::internal

#endif  // PARAMD_CLIENT_INTERNAL_SESSION_H_
