// One request's work on the store. Its tensors are looked up under the job's lock; the checks and
// the work itself need no lock but the store's own.

#ifndef PARAMD_SERVER_JOB_PUSH_MESSAGE_H_
#define PARAMD_SERVER_JOB_PUSH_MESSAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "optimizer/distinct_ids.h"
#include "proto/base/cords.h"
#include "proto/paramd.pb.h"
#include "server/job/catalog.h"
#include "server/job/reply.h"
#include "server/job/trainer.h"

namespace paramd {

// Call the methods in order. Until Open, nothing has changed, and those steps are in
// push_message_checks.cc.
class PushMessage {
 public:
  PushMessage(const v1::PushRequest& request, const Route& route, ChangeLog& log)
      : request_(request), route_(route), log_(log), reader_(request.values()) {}

  // Checks what needs no tensor.
  absl::Status CheckHeader() const;

  // A push that has begun is no longer refused for a tensor that is gone: it was ordered before
  // that.
  absl::Status Resolve(Catalog& catalog, bool begun);

  // Checks sizes, placement and values, and copies the gradients that are for rounds, so that a
  // lack of memory refuses the message too. `alone` tells that the cluster has no other shard, and
  // `repeat` that the shard has taken this message before.
  absl::Status Check(bool alone, bool repeat);
  // What those copies take of the job's TrainerMemory.
  uint64_t buffered_bytes() const;

  // Settles what a new push means to each of its tensors.
  OpenPush Open(Catalog& catalog) const;

  // Gives each piece its step parameter.
  absl::Status Bind(const OpenPush& push, Catalog& catalog);

  // Notes the versions that a read from now on will have.
  void Stamp(Catalog& catalog);

  // Applies or copies the pieces that were bound, once. If it `reads`, it fills in the weights.
  void Run(bool reads, v1::Values& reply);

  // Frees the request's values and the reply's memory before a wait for other trainers, who may
  // need that room to send theirs. Resume gets the reply's again, or else leaves the weights
  // unread.
  void Suspend();
  void Resume();

  size_t reply_bytes() const { return space_.bytes(); }

  // Hands the copies to their rounds. Returns the generations whose rounds have gone on without.
  std::vector<uint64_t> Deliver(Catalog& catalog);

 private:
  struct Stepped {
    std::shared_ptr<Tensor> tensor;
    uint64_t generation = 0;
    const v1::Step* step = nullptr;
    Norms norms;
  };

  // A table piece whose ids may repeat.
  struct Merged {
    DistinctIds ids;
    Buffer rows;
  };

  struct Operand : Target {
    // Of its data, as it came.
    size_t sent_bytes = 0;
    Segments segments;
    // If set, the data is to be decoded or copied to here before anything looks at it.
    std::byte* plain = nullptr;
    std::unique_ptr<Merged> merged;
    std::optional<StepParams> params;
    // It is for a round, and is copied rather than applied.
    bool buffered = false;
    std::vector<BufferedGradient::Ptr> gradients;
    absl::Status status;
    uint64_t rows_skipped = 0;
  };

  // Whether a tensor that it reads has gone since the push began.
  bool AnyGone() const;
  bool is_gradient() const { return request_.kind() == v1::PushRequest::GRADIENT; }
  Change change() const { return {.kind = request_.kind()}; }
  absl::Status CheckPiece(const v1::Piece& piece) const;
  absl::Status CheckKind(const Spec& spec, const v1::Step* step) const;
  absl::Status AddStep(const Entry& entry, const v1::Step* step);
  absl::Status CheckStep(const v1::Step& step) const;
  absl::Status CheckSizes();
  void FindData();
  absl::Status Prepare(Operand& operand) const;
  absl::Status CopyForRound(Operand& operand) const;
  Selection SelectionOf(const Operand& operand) const;
  absl::Status FindNorms(Stepped& stepped, bool alone) const;

  PushId id() const { return {request_.trainer(), request_.sequence()}; }
  void Apply(Operand& operand, std::byte* copy) const;
  void Run(Operand& operand, bool reads) const;

  const v1::PushRequest& request_;
  const Route& route_;
  ChangeLog& log_;
  CordReader reader_;
  std::vector<Stepped> steps_;
  std::vector<Operand> operands_;
  std::vector<Target> pulls_;
  size_t bytes_ = 0;
  Buffer plain_;
  // The operands that ask for a reply, then the pulls.
  std::vector<Target*> read_;
  ReplySpace space_;
  bool suspended_ = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_PUSH_MESSAGE_H_
