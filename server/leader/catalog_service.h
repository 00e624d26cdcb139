#ifndef PARAMD_SERVER_LEADER_CATALOG_SERVICE_H_
#define PARAMD_SERVER_LEADER_CATALOG_SERVICE_H_

#include <atomic>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "optimizer/spec.h"
#include "proto/admin.pb.h"
#include "proto/paramd.pb.h"
#include "server/leader/coordinator.h"
#include "server/shard/shard.h"

namespace paramd {

// The leader's changes to the catalog, as the protocol describes them. Thread-safe.
class CatalogService {
 public:
  CatalogService(const NodeOptions& options, Shard& shard, Coordinator& coordinator)
      : options_(options), shard_(shard), coordinator_(coordinator) {}

  absl::Status Create(const std::string& job, const v1::CreateRequest& request, absl::Time deadline,
                      v1::CreateResponse& response);
  absl::Status Remove(const std::string& job, const v1::RemoveRequest& request,
                      absl::Time deadline);
  absl::Status Set(const std::string& job, const v1::SetRequest& request, absl::Time deadline,
                   v1::SetResponse& response);

  // catalog_service_alter.cc has it.
  absl::Status Alter(const std::string& job, const v1::AlterRequest& request, absl::Time deadline);

  // Frees the tensors of creators that have fallen silent.
  absl::Status DropLapsedDrafts();

 private:
  // NOT_FOUND unless it is published.
  absl::StatusOr<v1::TensorInfo> Describe(const std::string& job, const std::string& name);
  absl::Status CheckTarget(const std::string& job, const Spec& alias,
                           const std::vector<Spec>& specs);
  // NOT_FOUND unless the tensor exists.
  absl::Status Attach(const std::string& job, const Spec& spec, v1::CreateResponse::Result& result);
  // Fills in the results of the names that exist, and checks that the others can be claimed.
  absl::Status CheckClaims(const std::string& job, const std::vector<Spec>& specs, uint64_t creator,
                           v1::CreateResponse& response);
  absl::Status Claim(const std::string& job, const std::vector<Spec>& specs,
                     const v1::CreateRequest& request, v1::CreateResponse& response);

  const NodeOptions& options_;
  Shard& shard_;
  Coordinator& coordinator_;
  // Whether any shard may have a draft. It spares an idle leader the turn.
  std::atomic<bool> drafting_ = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LEADER_CATALOG_SERVICE_H_
