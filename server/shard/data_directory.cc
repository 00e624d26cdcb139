#include "server/shard/data_directory.h"

#include "server/checkpoint/archive.h"
#include "server/checkpoint/ledger_file.h"
#include "server/checkpoint/recovery.h"

namespace paramd {

absl::StatusOr<DirectoryContents> InspectDirectory(const NodeOptions& options, Runtime& runtime) {
  FileSystem& fs = runtime.data;
  constexpr std::string_view kRemedy =
      ". Nothing has been changed. Move the data directory aside, and start with an empty one. If "
      "`paramctl status` then shows lost "
      "data, run `paramctl snapshot restore --shard N --from DIR` with one of the old directory's "
      "snapshots";
  RETURN_IF_ERROR(MakeDirectories(fs, options.data_dir));
  absl::StatusOr<v1::Ledger> ledger = LedgerFile(fs, options).Read();
  if (absl::IsDataLoss(ledger.status())) {
    return absl::DataLossError(absl::StrCat(ledger.status().message(), kRemedy));
  }
  RETURN_IF_ERROR(ledger.status());
  Progress progress;
  const Archive archive(runtime.data, runtime.backup, OwnedSlots::Whole(), progress);
  ASSIGN_OR_RETURN(const bool has_state, archive.HasState());
  if (ledger->version() == 0 && has_state) {
    return absl::DataLossError(
        absl::StrCat(options.data_dir.string(), " holds saved state but no ledger", kRemedy));
  }
  RETURN_IF_ERROR(archive.RemoveLeftovers());
  DirectoryContents contents{.cluster = ledger->cluster()};
  // A file that is damaged is reported when the shard loads it.
  const absl::StatusOr<v1::StreamHeader> header = ReadStreamHeader(fs, archive.ShutdownFile());
  if (absl::IsUnavailable(header.status())) return header.status();
  if (header.ok() && header->tenure() != 0) {
    contents.stored.emplace().set_shard(header->shard());
    contents.stored->set_tenure(header->tenure());
  }
  return contents;
}

}  // namespace paramd
