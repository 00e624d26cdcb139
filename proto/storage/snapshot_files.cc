#include "proto/storage/snapshot_files.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/base/cords.h"
#include "proto/base/executor.h"
#include "proto/base/machine.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd {
namespace {

// Writes whatever is read through it to a file, at the same offset.
class Tee final : public Source {
 public:
  Tee(const Source& source, AtomicFile& copy) : source_(source), copy_(copy) {}

  std::string name() const override { return source_.name(); }
  uint64_t size() const override { return source_.size(); }
  absl::Status ReadAt(uint64_t offset, MutableBytes out) const override {
    RETURN_IF_ERROR(source_.ReadAt(offset, out));
    return copy_.WriteAt(offset, out);
  }

 private:
  const Source& source_;
  AtomicFile& copy_;
};

absl::StatusOr<v1::StreamHeader> ReadAll(const Source& source, const v1::Manifest::Part& part,
                                         int threads, const OnBytes& on_bytes) {
  RecordReader reader(source);
  v1::StreamHeader header;
  RETURN_IF_ERROR(reader.Start(RecordKind::kStreamHeader, header));
  RETURN_IF_ERROR(ForEachPage(reader, &part, threads, on_bytes,
                              [&](const RecordReader::Record& page, MutableBytes scratch) {
                                return reader.Read(page, scratch);
                              }));
  return header;
}

}  // namespace

Path PartPath(const Path& directory, uint32_t part) {
  return directory / absl::StrFormat("part-%04d", part);
}

SlotSet SlotsOf(const v1::Manifest::Part& part) {
  return SlotRun(part.first_slot(), part.end_slot()) & ~SlotsOfRuns(part.gaps());
}

SlotSet SlotsOf(const v1::StreamHeader& header) {
  if (!header.slot_runs().empty()) return SlotsOfRuns(header.slot_runs());
  return header.shard() < header.shards() ? EqualRun(header.shard(), header.shards()) : SlotSet();
}

void SetSlots(const SlotSet& slots, v1::Manifest::Part& part) {
  const std::vector<uint32_t> runs = RunsOf(slots);
  part.set_first_slot(runs.front());
  part.set_end_slot(runs.back());
  part.mutable_gaps()->Assign(runs.begin() + 1, runs.end() - 1);
}

uint64_t TotalBytes(const v1::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const v1::Manifest::Part& part : manifest.parts()) bytes += part.bytes();
  return bytes;
}

absl::Status CheckManifest(const v1::Manifest& manifest) {
  SlotSet seen;
  bool once = true;
  for (const v1::Manifest::Part& part : manifest.parts()) {
    const SlotSet slots = SlotsOf(part);
    once &= slots.any() && (slots & seen).none() && part.end_slot() <= kSlots;
    seen |= slots;
  }
  if (!once || !seen.all()) {
    return absl::DataLossError("the manifest's parts do not hold every slot once");
  }
  return CheckPlainName("snapshot", manifest.name());
}

absl::StatusOr<v1::Manifest> ReadManifest(FileSystem& fs, const Path& directory) {
  const Path path = directory / kManifestFile;
  v1::Manifest manifest;
  RETURN_IF_ERROR(ReadMessageFile(fs, path, RecordKind::kManifest, manifest));
  RETURN_IF_ERROR(Within(path.string(), CheckManifest(manifest)));
  return manifest;
}

absl::Status WriteManifest(FileSystem& fs, const Path& directory, const v1::Manifest& manifest) {
  return WriteMessageFile(fs, directory / kManifestFile, RecordKind::kManifest, manifest);
}

absl::Status ForEachPage(RecordReader& reader, const v1::Manifest::Part* expected, int threads,
                         const OnBytes& on_bytes, PageVisitor visit) {
  std::atomic<bool> failed = false;
  const auto read_pages = [&]() -> absl::Status {
    Buffer scratch;
    while (!failed) {
      ASSIGN_OR_RETURN(const std::optional<RecordReader::Record> page, reader.NextPage());
      if (!page) break;
      RETURN_IF_ERROR(visit(*page, scratch.Reserve(page->header.size)));
      if (on_bytes) RETURN_IF_ERROR(on_bytes(sizeof page->header + page->header.size));
    }
    return absl::OkStatus();
  };
  const auto work = [&](size_t /*thread*/) {
    absl::Status status = read_pages();
    if (!status.ok()) failed = true;
    return status;
  };
  RETURN_IF_ERROR(InParallel(threads, work));
  if (expected != nullptr && reader.sum() != FileSum{expected->bytes(), expected->checksum()}) {
    return reader.Damaged("it is not the file that the manifest names");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::StreamHeader> VerifyPart(const Source& source, const v1::Manifest::Part& part,
                                            const OnBytes& on_bytes) {
  return ReadAll(source, part, WorkerThreads(), on_bytes);
}

absl::Status CopyPart(const Source& source, const v1::Manifest::Part& part, FileSystem& fs,
                      const Path& to, const OnBytes& on_bytes) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> copy, AtomicFile::Create(fs, to));
  RETURN_IF_ERROR(ReadAll(Tee(source, *copy), part, /*threads=*/1, on_bytes).status());
  return copy->Commit();
}

}  // namespace paramd
