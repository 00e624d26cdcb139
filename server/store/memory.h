// Where pages come from, and the limit on how many there may be.

#ifndef PARAMD_SERVER_STORE_MEMORY_H_
#define PARAMD_SERVER_STORE_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "optimizer/memory_block.h"
#include "proto/base/bytes.h"
#include "proto/base/mutex.h"

namespace paramd {

class TrainerMemory;

// Counts the bytes that a process spends on its jobs and its trainers. Thread-safe.
class MemoryBudget {
 public:
  // While this lives, memory that is freed is used again, which spares the system clearing it.
  class Recycling {
   public:
    explicit Recycling(MemoryBudget& budget) : budget_(budget) { budget_.recycling_ = true; }
    Recycling(const Recycling&) = delete;
    Recycling& operator=(const Recycling&) = delete;
    ~Recycling();

   private:
    MemoryBudget& budget_;
  };

  // By job, or under "*" for each of the others.
  using Quotas = std::map<std::string, uint64_t, std::less<>>;

  // How far a claim on the budget may go.
  enum class Reach : uint8_t {
    kLimit,      // For new tensors and rows.
    kOverdraft,  // For trainers and their rounds, which must go on when tables have filled the
                 // limit.
    kAny,        // For what is there already, as in a stored state or on a standby's primary.
  };
  // The overdraft is this fraction of the limit.
  static constexpr uint64_t kOverdraftDivisor = 7;

  // Stored weights can be loaded up to `load_limit`, which is at least the limit and its overdraft.
  explicit MemoryBudget(uint64_t limit, Quotas quotas = {}, uint64_t load_limit = 0);
  ~MemoryBudget();

  // What a job takes from. It has the job's quota, if there is one, and takes from this.
  MemoryBudget& Of(const std::string& job);
  // Of a job's budget.
  TrainerMemory& trainers() { return *trainers_; }
  bool HasRoomFor(absl::uint128 bytes) const;
  // The most that it has room for.
  uint64_t free_bytes() const;

  // For bookkeeping and buffers.
  [[nodiscard]] bool TryTake(uint64_t bytes, Reach reach);
  void Return(uint64_t bytes);
  // For weights and optimizer state. While `loading`, only they count, and against the load limit.
  [[nodiscard]] bool TryTakeData(uint64_t bytes, bool loading);
  void ReturnData(uint64_t bytes);

  MemoryBlock NewChunk(size_t bytes);
  void DeleteChunk(MemoryBlock chunk);

  uint64_t used() const { return used_; }
  // Of those, the weights and the optimizer state.
  uint64_t data_bytes() const { return data_bytes_; }
  uint64_t limit() const { return limit_; }

  // The RESOURCE_EXHAUSTED for `what`, which needs `bytes`.
  absl::Status Refusal(std::string_view what, uint64_t bytes) const;

 private:
  const uint64_t limit_;
  const uint64_t load_limit_;
  const Quotas quotas_;
  // These three are set only in a job's budget.
  MemoryBudget* whole_ = nullptr;
  std::string job_;
  std::unique_ptr<TrainerMemory> trainers_;
  std::atomic<uint64_t> used_ = 0;
  std::atomic<uint64_t> data_bytes_ = 0;
  std::atomic<bool> recycling_ = false;
  Mutex mu_;
  // By size.
  std::multimap<size_t, MemoryBlock> spare_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::unique_ptr<MemoryBudget>> of_jobs_ ABSL_GUARDED_BY(mu_);
};

// The memory of one tensor, on huge pages once it is large. Thread-safe.
class Arena {
 public:
  explicit Arena(MemoryBudget& budget) : budget_(budget) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Returns uninitialised memory, aligned to a cache line, or null at the limit.
  std::byte* Allocate(size_t bytes);

  // Gives some of that memory back to the budget and to the system.
  void Release(std::byte* memory, size_t bytes);
  // Counts memory that the tensor keeps elsewhere.
  [[nodiscard]] bool TryCharge(size_t bytes);

  // Has it take data as it does while loading. Tables that filled a shard can take a little more
  // when they are loaded, and must not keep it from starting.
  void set_may_overdraw(bool may) { may_overdraw_ = may; }

  uint64_t charged() const { return charged_; }

 private:
  MemoryBudget& budget_;
  std::atomic<uint64_t> charged_ = 0;
  std::atomic<bool> may_overdraw_ = false;
  Mutex mu_;
  std::vector<MemoryBlock> chunks_ ABSL_GUARDED_BY(mu_);
  MutableBytes free_ ABSL_GUARDED_BY(mu_);
  // The sizes of the runs that have been released.
  std::map<std::byte*, size_t> released_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd

#endif  // PARAMD_SERVER_STORE_MEMORY_H_
