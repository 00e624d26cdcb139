// The C++ client.
//
//   ASSIGN_OR_RETURN(Client client, Client::Connect("127.0.0.1:7400"));
//   RETURN_IF_ERROR(client.Create(EmbeddingTable("items", 32, Adagrad({.lr = 0.05}))));
//   RETURN_IF_ERROR(client.Pull("items", ids, absl::MakeSpan(rows)));
//   RETURN_IF_ERROR(client.Push("items", ids, gradients));
//
// A Client is one trainer. It is thread-safe: pulls run side by side, and pushes take turns. Every
// call retries until its deadline, and none returns while the caller's memory is still in use.
//
// What a failed Push, Assign or Add leaves behind:
//
//   If WasApplied, it has taken its step, and must not be sent again:
//     RESOURCE_EXHAUSTED  New rows that did not fit in memory were left out.
//     DATA_LOSS           A shard crashed while it was under way, and lacks its share.
//     any code            The weights that were to come back could not be read.
//   If IsKept, it has timed out. The client has a copy, and applies it once before the next push.
//   Otherwise nothing has changed:
//     ABORTED             A tensor was restored since it was last read. Pull again.
//     RESOURCE_EXHAUSTED  A shard has no room for the job's rounds.
//     DATA_LOSS           A shard has crashed and lost earlier pushes. That is said once. Data that
//                         the shard could not recover fails every time.

#ifndef PARAMD_CLIENT_CLIENT_H_
#define PARAMD_CLIENT_CLIENT_H_

#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/modes.h"
#include "client/optimizers.h"
#include "client/options.h"
#include "client/shared_buffer.h"
#include "client/tensors.h"
#include "proto/paramd.pb.h"

namespace paramd {

namespace internal {
class Session;
}  // namespace internal

class Client {
 public:
  // `address` is that of any shard.
  static absl::StatusOr<Client> Connect(std::string_view address, ClientOptions options = {});

  // FAILED_PRECONDITION in a child that was forked after the first Connect. gRPC does not work
  // there, so every call fails with this, and the parent's clients are left alone.
  static absl::Status CheckProcess();

  Client(Client&& other) noexcept;
  Client& operator=(Client&& other) noexcept;
  // Waits for asynchronous calls. Then, briefly, it finishes a push that has timed out, and leaves
  // its rounds.
  ~Client();

  // Creates each tensor or, if it exists, attaches to it and keeps its values. ALREADY_EXISTS names
  // the difference if it has another definition. Many tensors take no longer than one.
  absl::Status Create(absl::Span<const NewTensor> tensors);
  absl::Status Create(const NewTensor& tensor) { return Create(absl::MakeConstSpan(&tensor, 1)); }

  // One optimizer step for each tensor. Gradients of a repeated id or name are summed. If a tensor
  // is SYNC or BOUNDED, it returns once the other trainers let it go on.
  absl::Status Push(absl::Span<const Input> gradients, const PushOptions& options = {});
  absl::Status Push(std::string name, Array gradient) {
    return Push({{std::move(name), gradient}});
  }
  absl::Status Push(std::string name, Ids ids, Array gradients) {
    return Push({{std::move(name), ids, gradients}});
  }

  // Whether a push that failed so is one that the client has kept, and will finish.
  static bool IsKept(const absl::Status& failure);
  // Whether it has taken its step all the same.
  static bool WasApplied(const absl::Status& failure);

  // Reads weights. After a failure the outputs may be partly overwritten.
  absl::Status Pull(absl::Span<const Output> outputs);
  absl::Status Pull(std::string name, MutableArray out) { return Pull({{std::move(name), out}}); }
  absl::Status Pull(std::string name, Ids ids, MutableArray out) {
    return Pull({{std::move(name), ids, out}});
  }

  // Pushes, and reads weights that include the push, in one trip. If only the reading fails, the
  // message starts with "the push was applied".
  absl::Status PushPull(absl::Span<const Input> gradients, absl::Span<const Output> outputs,
                        const PushOptions& options = {});

  // Sets weights, and keeps optimizer state unless told to reset it. Of repeated ids, the last
  // wins.
  absl::Status Assign(absl::Span<const Input> values, bool reset_state = false);
  absl::Status Assign(std::string name, Array values) {
    return Assign({{std::move(name), values}});
  }
  absl::Status Assign(std::string name, Ids ids, Array values) {
    return Assign({{std::move(name), ids, values}});
  }

  // Adds to weights of any type, without the optimizer.
  absl::Status Add(absl::Span<const Input> values);

  // Afterwards the ids are as if they had never been written. It is applied once, as a push is.
  absl::Status Delete(std::string table, Ids ids);
  // Whether each id has a row.
  absl::StatusOr<std::vector<bool>> Contains(std::string table, Ids ids);

  // Gives `visit` the stored rows in batches, while training goes on. A row that is there
  // throughout comes exactly once. An error of `visit` ends the scan. ABORTED if the table is
  // restored meanwhile.
  absl::Status Scan(const std::string& table,
                    absl::FunctionRef<absl::Status(const RowBatch&)> visit,
                    const ScanOptions& options = {});
  // The same, one batch at a time, until the cursor is done. Only the last batch can be empty.
  absl::StatusOr<RowBatch> ScanNext(const std::string& table, ScanCursor& cursor,
                                    const ScanOptions& options = {});

  // Changes the optimizer, the mode, the expiry or the initializer of tensors, on all shards at the
  // same step, and keeps their weights. All change or none. Other trainers go on undisturbed.
  absl::Status Alter(absl::Span<const v1::Alteration> alterations);

  // A dense parameter's weights, then each array of its optimizer state, as docs/optimizers.md
  // lists them. While others push, blocks may be of different steps: a snapshot has them all of
  // one.
  absl::StatusOr<size_t> StateSize(
      const std::string& name);  // In elements. Of a table: of one row.
  // The names of those arrays, as torch.optim has them.
  absl::StatusOr<std::vector<std::string>> StateNames(const std::string& name);
  absl::Status PullState(std::string name, MutableArray out);
  absl::Status AssignState(std::string name, Array values, uint64_t step);
  // The same for each of some rows. All rows share the table's step count.
  absl::Status PullState(std::string table, Ids ids, MutableArray out);
  absl::Status AssignState(std::string table, Ids ids, Array values, uint64_t step);

  // Makes a table of which a shard has lost its share usable again. The lost rows that have not
  // been assigned since then start afresh.
  absl::Status AcceptLoss(const std::string& table);

  // These run in the order of the calls, on the client's own thread. The memory that they view must
  // stay as it is until the future is ready. Their timeout counts from the call. Blocking calls do
  // not wait for them.
  std::future<absl::Status> PushAsync(std::vector<Input> gradients,
                                      const PushOptions& options = {});
  std::future<absl::Status> PullAsync(std::vector<Output> outputs);
  std::future<absl::Status> PushPullAsync(std::vector<Input> gradients, std::vector<Output> outputs,
                                          const PushOptions& options = {});

  // Rows and bytes are the totals of all shards.
  absl::StatusOr<v1::TensorInfo> Describe(const std::string& name);
  absl::StatusOr<std::vector<v1::TensorInfo>> List();

  // As this client knows them, which takes no call after the first unless they are to be `fresh`.
  // For a second name, that of the tensor which it shares.
  absl::StatusOr<std::vector<std::shared_ptr<const v1::Definition>>> Definitions(
      absl::Span<const std::string_view> names, bool fresh = false);
  // How often a call has found that a tensor was restored or created anew.
  uint64_t restores() const;
  absl::Status Remove(const std::string& name) { return RemoveAll({name}); }
  // Removes all of them or none, in the time of one.
  absl::Status RemoveAll(absl::Span<const std::string> names);

  // Waits for asynchronous calls, and finishes a push that has timed out. DATA_LOSS if a crash has
  // lost pushes, and no other call has said so yet.
  absl::Status Flush();
  // The same, but it gives a push that has timed out two seconds only, and then drops it. The
  // destructor does this too, and can only log a failure.
  absl::Status Finish();

  // Rounds go on without this trainer until its next push, as while it evaluates.
  absl::Status Pause();

  // The newest PushOptions::record that this client's rank has left with a tensor, if any.
  absl::StatusOr<std::optional<std::string>> Record(const std::string& name);

  // As snapshots and the daemon's log show it.
  uint64_t trainer_id() const;

 private:
  friend class Admin;
  friend class Ranks;
  struct Parts;

  explicit Client(std::unique_ptr<Parts> parts);
  internal::Session& session() const;
  // As Flush, but it leaves a crash for the next call to report.
  absl::Status FinishPushes();

  struct Deleter {
    void operator()(Parts* parts) const;
  };

  std::unique_ptr<Parts, Deleter> parts_;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_CLIENT_H_
