// A shard's snapshot files: in its data directory, in its backup directory, and being uploaded.
// The ledger decides which snapshots exist; this class only keeps their files.

#ifndef PARAMD_SERVER_CHECKPOINT_ARCHIVE_H_
#define PARAMD_SERVER_CHECKPOINT_ARCHIVE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "proto/state.pb.h"
#include "proto/storage/file_system.h"
#include "server/checkpoint/progress.h"
#include "server/runtime/disk.h"
#include "server/store/owned_slots.h"

namespace paramd {

// A listed or unlisted snapshot, or null.
const v1::Manifest* FindSnapshot(const v1::Ledger& ledger, uint64_t id);

// Whether the id is that of any snapshot, even a retired one.
bool IsTaken(const v1::Ledger& ledger, uint64_t id);

// The latest listed snapshot of a job, or null.
const v1::Manifest* NewestSnapshot(const v1::Ledger& ledger, std::string_view job);

// Thread-safe.
class Archive {
 public:
  // `backup` has an empty directory if there is none.
  Archive(Disk& data, Disk& backup, const OwnedSlots& slots, Progress& progress)
      : fs_(data),
        data_dir_(data.directory()),
        backup_(backup),
        slots_(slots),
        progress_(progress) {}

  Disk& fs() const { return fs_; }

  // What a shard writes when it is stopped, and the name of that file once it has served from it.
  Path ShutdownFile() const { return data_dir_ / "shutdown"; }
  Path UsedShutdownFile() const { return data_dir_ / "shutdown.used"; }

  Path Directory(const v1::Manifest& manifest) const;
  // A snapshot's directory, and the disk that it is on.
  struct Location {
    FileSystem* fs;
    Path directory;
  };
  // That directory, and then the backup's.
  std::vector<Location> Copies(const v1::Manifest& manifest) const;
  // The parts that hold any of this shard's slots.
  std::vector<uint32_t> PartsHere(const v1::Manifest& manifest) const;

  // Whether the data directory holds any saved state.
  absl::StatusOr<bool> HasState() const;

  // The size of the used shutdown file, or 0. A stop that needs its room deletes it.
  uint64_t UsedShutdownBytes(absl::Duration most = absl::InfiniteDuration()) const;

  // Reads every part of PartsHere, and returns their headers. With `repair`, a part that is missing
  // or damaged is first copied back from the backup.
  absl::StatusOr<std::vector<v1::StreamHeader>> Verify(const v1::Manifest& manifest,
                                                       bool repair) const;

  // It needs no shard, so that a spare can pass on what it has kept.
  static absl::StatusOr<absl::Cord> ReadChunk(Disk& data, const v1::Manifest& manifest,
                                              uint32_t part, uint64_t offset, uint32_t bytes);
  // Checks a part that another process has, and keeps a copy.
  absl::Status Keep(const v1::Manifest& manifest, uint32_t part, const Source& source) const;

  // Writes a chunk of an uploaded part. A new upload replaces the job's previous one.
  absl::Status Receive(const std::string& job, uint64_t upload, uint32_t part, uint64_t offset,
                       const absl::Cord& data) const;
  // Makes the parts uploaded under the manifest's id the files of that snapshot, durably.
  absl::Status AcceptUpload(const v1::Manifest& manifest) const;

  // Copies this shard's part of each snapshot to the backup directory, unless it is there.
  absl::Status BackUp(const v1::Ledger& ledger) const;
  // Only once every shard has backed up what takes their place.
  absl::Status DropRetiredBackups(const v1::Ledger& ledger, absl::Span<const uint64_t> ids) const;
  // It waits no longer than `most` for each call on the backup's disk.
  absl::StatusOr<bool> IsBackedUp(const v1::Manifest& manifest,
                                  absl::Duration most = absl::InfiniteDuration()) const;

  // Writes the manifests that are missing, and deletes retired snapshots and what unfinished saves
  // have left. No save or restore may be under way. Whole snapshots that the ledger has never heard
  // of are left alone.
  absl::Status Sweep(const v1::Ledger& ledger) const;

  // Deletes what a process that was killed has left at the top of the data directory.
  absl::Status RemoveLeftovers() const;

 private:
  Path Uploads(const std::string& job) const { return data_dir_ / "uploads" / job; }
  absl::Status SweepJob(const Path& directory, const v1::Ledger& ledger) const;
  absl::Status RemoveTemporaries(const Path& directory) const;
  absl::Status Copy(const v1::Manifest& manifest, uint32_t part, const Location& from,
                    const Location& to) const;
  absl::Status BackUp(const v1::Ledger& ledger, const v1::Manifest& manifest) const;

  Disk& fs_;
  const Path data_dir_;
  Disk& backup_;
  const OwnedSlots& slots_;
  Progress& progress_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_CHECKPOINT_ARCHIVE_H_
