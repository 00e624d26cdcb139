// Finds the newest good state of tensors that the ledger lists and the shard does not have: at
// start-up, after a crash, and for a restore.

#ifndef PARAMD_SERVER_CHECKPOINT_RECOVERY_H_
#define PARAMD_SERVER_CHECKPOINT_RECOVERY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/state.pb.h"
#include "server/checkpoint/archive.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/progress.h"
#include "server/job/catalog.h"
#include "server/store/memory.h"

namespace paramd {

// The generation at which one shard's data was last created or restored.
uint64_t OriginOn(const v1::CatalogEntry& entry, uint32_t shard);

absl::StatusOr<v1::StreamHeader> ReadStreamHeader(FileSystem& fs, const Path& path);

struct Recovered {
  // One for each tensor asked for. One that no file holds is lost, or has no tensor if it is a
  // draft.
  std::vector<Entry> entries;
  // The trainers' progress in the files that were read.
  std::vector<v1::JobState> jobs;
  // The shard stopped cleanly, and this is all that it had then.
  bool resumed = false;
  // Some tensor is not as the first file to be tried has it.
  bool fell_back = false;
  // For each job, a sentence on what the shard came back with.
  std::map<std::string, std::string> accounts;
};

class Recovery {
 public:
  Recovery(const Archive& archive, uint32_t shard, const OwnedSlots& slots, MemoryBudget& budget,
           Progress& progress)
      : archive_(archive), shard_(shard), slots_(slots), budget_(budget), progress_(progress) {}

  // Tries the files newest first. Only a shard that is `starting` looks at its shutdown file.
  // Fails, rather than take an older state, if memory is short or a file is of a newer version.
  absl::StatusOr<Recovered> Run(const v1::Ledger& ledger,
                                const std::vector<const v1::CatalogEntry*>& wanted,
                                bool starting) const;

  // Deletes the used shutdown file once every tensor has a newer source.
  absl::Status DropUsedShutdownFile(const v1::Ledger& ledger) const;

 private:
  struct Candidate;

  absl::StatusOr<std::optional<Candidate>> ShutdownCandidate(const v1::Ledger& ledger) const;
  absl::StatusOr<std::vector<Candidate>> Candidates(
      const v1::Ledger& ledger, const std::vector<const v1::CatalogEntry*>& wanted,
      bool starting) const;
  absl::Status Load(const Candidate& candidate, Loader::Matcher match, Loader& loader) const;
  absl::Status Try(const Candidate& candidate, const std::vector<const v1::CatalogEntry*>& wanted,
                   Recovered& recovered) const;

  const Archive& archive_;
  const uint32_t shard_;
  const OwnedSlots& slots_;
  MemoryBudget& budget_;
  Progress& progress_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_RECOVERY_H_
