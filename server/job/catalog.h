#ifndef PARAMD_SERVER_JOB_CATALOG_H_
#define PARAMD_SERVER_JOB_CATALOG_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/paramd.pb.h"
#include "server/job/step_counters.h"
#include "server/job/team.h"
#include "server/job/trainer.h"
#include "server/store/tensor.h"

namespace paramd {

// A tensor, and what changes about it without touching its pages.
struct Entry : StepCounters {
  Entry() = default;
  explicit Entry(std::shared_ptr<Tensor> held);

  const std::string& name() const { return tensor->spec().name(); }

  // Counts a push that begins. False if its gradient is discarded as late.
  bool Begin(PushId id, const OpenPush& push, const TensorStep& tensor_step);
  // The push is whole, or will not be waited for.
  void Settle(const OpenPush& push, const TensorStep& tensor_step);
  // Whether a gradient goes to a round, rather than to the weights.
  bool Buffers(v1::PushRequest::Kind kind) const {
    return kind == v1::PushRequest::GRADIENT && team != nullptr && team->is_sync();
  }
  // Takes on a definition that its own is alterable to. A new mode comes with an empty team.
  absl::Status Alter(const v1::Definition& definition);
  // Leaves it with the counters, records and team of a new tensor, and the rate that it has.
  void ClearCounters();
  // For a state that the trainers of the present know nothing of.
  void Orphan(bool keeps_contributions);

  // Fills in everything but the definition, which gets only its name.
  void Summarize(v1::TensorInfo& info) const;
  void Describe(v1::TensorInfo& info) const;
  // All but its pages. `gradients` gets the gradients that its rounds have buffered.
  void Save(const std::string& job, v1::TensorState& state,
            std::vector<BufferedGradient::Ptr>& gradients) const;

  std::shared_ptr<Tensor> tensor;
  // Of a SYNC or BOUNDED tensor. Only the job's lock, or a closed gate, makes it safe to use.
  std::shared_ptr<Team> team;
  uint64_t generation = 0;
  // The generation at which this shard's data was last created or restored.
  uint64_t origin = 0;
  // A draft waits for its creator's values, and can be found only by its generation.
  bool draft = false;
};

// One job's tensors on one shard. Not thread-safe.
class Catalog {
 public:
  // By generation, or by name if that is 0. ABORTED if the generation is past, NOT_FOUND if the
  // name is unknown.
  absl::StatusOr<Entry*> Find(std::string_view name, uint64_t generation);

  // Null if the generation is past.
  Entry* Find(uint64_t generation);

  // Unlike a generation, the origin names a tensor through its alterations. Null if it is gone.
  Entry* FindByOrigin(std::string_view name, uint64_t origin);

  void Add(Entry entry);

  // Gives the tensor that has this name and origin the definition and the other values, and returns
  // whether there is one. `changed` is set if anything is new.
  absl::StatusOr<bool> Update(const v1::Definition& definition, const Entry& values, bool& changed);

  // Removes and returns the entries for which `drop` holds.
  std::vector<Entry> RemoveIf(absl::FunctionRef<bool(const Entry&)> drop);

  bool empty() const { return by_generation_.empty(); }
  // By name, then by generation.
  std::vector<const Entry*> Sorted() const;

  // Those that have a team.
  const std::map<uint64_t, Entry*>& with_teams() const { return with_teams_; }

 private:
  Entry Remove(const Entry& entry);

  absl::node_hash_map<uint64_t, Entry> by_generation_;
  absl::flat_hash_map<std::string, Entry*> by_name_;
  std::map<uint64_t, Entry*> with_teams_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_CATALOG_H_
