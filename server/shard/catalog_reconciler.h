#ifndef PARAMD_SERVER_SHARD_CATALOG_RECONCILER_H_
#define PARAMD_SERVER_SHARD_CATALOG_RECONCILER_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "proto/peer.pb.h"
#include "proto/state.pb.h"
#include "server/checkpoint/recovery.h"
#include "server/job/jobs.h"
#include "server/runtime/options.h"
#include "server/store/memory.h"

namespace paramd {

// Keeps a shard's tensors in line with the ledger. Start-up, a restore, a removal and an alteration
// are all the same work: drop what the ledger no longer has, and recover what the shard lacks. Not
// thread-safe, but pushes and pulls can go on meanwhile.
class CatalogReconciler {
 public:
  using Entries = google::protobuf::RepeatedPtrField<v1::CatalogEntry>;

  CatalogReconciler(const NodeOptions& options, Jobs& jobs, MemoryBudget& budget,
                    const Recovery& recovery, const OwnedSlots& owned_slots)
      : options_(options),
        owned_slots_(owned_slots),
        jobs_(jobs),
        budget_(budget),
        recovery_(recovery) {}

  // Afterwards the shard has just the ledger's tensors. One that is `starting` also gets back its
  // trainers' progress, and those of `drafts` that it had saved.
  absl::Status Match(const v1::Ledger& ledger, const Entries& drafts, bool starting);
  // The snapshots that Match would try first, for the tensors that the shard lacks.
  std::vector<v1::Manifest> SourcesNeeded(const v1::Ledger& ledger) const;
  // Publishes drafts.
  absl::Status Add(const Entries& added);

  // Afterwards the shard has just these drafts. Lists those that still lack values.
  absl::Status MatchDrafts(const Entries& drafts, v1::AdoptReply& response);

  bool HasDraft(const v1::CatalogEntry& draft) const {
    return drafts_.contains({draft.job(), draft.generation()});
  }

  // For a shard that gets its state from others: makes the tensors of a job, without data.
  absl::Status AddEmpty(const std::string& job, const v1::StreamHeader& state,
                        const v1::Ledger& ledger);
  // Whether the dense blocks of these further slots fit. Widen makes room for them once they are
  // held.
  absl::Status CheckRoom(const SlotSet& slots) const;
  absl::Status Widen();

  // Whether a snapshot's tensors fit in the place of those that the restore would drop.
  absl::Status CheckRoom(const v1::PeerRequest::Verify& restore,
                         absl::Span<const v1::StreamHeader> parts) const;

  // The jobs that have lost pushes here, and what the shard came back with.
  const std::map<std::string, std::string>& crashed() const { return crashed_; }
  void ForgetCrash() { crashed_.clear(); }

 private:
  // Returns whether the shard has the tensor.
  absl::StatusOr<bool> Update(const v1::CatalogEntry& wanted);
  void Install(const v1::CatalogEntry& wanted, Entry entry);
  void Drop(const std::string& job, absl::FunctionRef<bool(const Entry&)> drop);
  absl::Status Recover(const v1::Ledger& ledger,
                       const std::vector<const v1::CatalogEntry*>& missing, bool starting);

  const NodeOptions& options_;
  const OwnedSlots& owned_slots_;
  Jobs& jobs_;
  MemoryBudget& budget_;
  const Recovery& recovery_;
  std::map<std::string, std::string> crashed_;
  // The job and generation of each draft.
  std::set<std::pair<std::string, uint64_t>> drafts_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_SHARD_CATALOG_RECONCILER_H_
