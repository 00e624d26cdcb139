// The readers of state streams, manifests and ledgers.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "proto/storage/snapshot_files.h"
#include "server/checkpoint/ledger_file.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/sinks.h"
#include "tests/support/fake_file_system.h"
#include "xxhash.h"

namespace paramd {
namespace {

// Makes the checksums right, so that the fuzzer gets at what lies behind them.
void MendChecksums(std::string& file) {
  for (size_t offset = 16; offset + sizeof(RecordHeader) <= file.size();) {
    std::byte* start = AsMutableBytes(file).data() + offset;
    auto header = ReadUnaligned<RecordHeader>(start);
    if (header.size > file.size() - offset - sizeof header) return;
    header.checksum = XXH3_64bits_withSeed(start + sizeof header, header.size,
                                           XXH3_64bits_withSeed(start, 16, offset));
    WriteUnaligned(header, start);
    offset += sizeof header + header.size;
  }
}

// Loads whatever the stream says that it holds, and then reads all of that again.
void LoadStream(const Source& source) {
  v1::StreamHeader header;
  if (!RecordReader(source).Start(RecordKind::kStreamHeader, header).ok()) return;
  std::vector<v1::CatalogEntry> entries(header.tensors_size());
  std::vector<const v1::CatalogEntry*> wanted;
  for (v1::CatalogEntry& entry : entries) {
    *entry.mutable_definition() =
        header.tensors(static_cast<int>(wanted.size())).info().definition();
    wanted.push_back(&entry);
  }
  MemoryBudget budget(uint64_t{16} << 20);
  const OwnedSlots owned_slots(EqualRun(0, 1 + (source.size() % 2)));
  Loader loader(wanted, owned_slots, budget.Of("job"));
  int next = 0;
  if (!loader.Load(source, nullptr, [&](const v1::TensorState& /*state*/) { return next++; }, {})
           .ok())
    return;
  const JobSettings settings{.budget = &budget};
  const auto job = std::make_shared<Job>("job", settings);
  for (const v1::JobState& state : loader.jobs()) job->Resume(state, /*exact=*/true);
  job->EditCatalog([&](Catalog& catalog) {
    for (Entry& entry : loader.Finish().value_or(std::vector<Entry>())) {
      entry.generation = ++next;
      catalog.Add(std::move(entry));
    }
    return true;
  });
  job->rounds().StepAll();
  Capture capture({job}, true, size_t{1} << 20);
  CHECK_OK(DigestPages(capture, [](uint64_t /*bytes*/) { return absl::OkStatus(); }));
}

void ReadAsEverything(const std::string& file) {
  LoadStream(testing::StringSource("stream", file));
  testing::FakeFileSystem fs;
  CHECK_OK(MakeDirectories(fs, "/ledger"));
  CHECK_OK(fs.OpenToWrite("/ledger/manifest").value()->WriteAt(0, AsBytes(file)));
  ReadManifest(fs, "/ledger").IgnoreError();
  const NodeOptions options{.peers = {"a", "b"}, .data_dir = "/"};
  LedgerFile(fs, options).Read().IgnoreError();
}

}  // namespace
}  // namespace paramd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string file(data, data + size);
  paramd::ReadAsEverything(file);
  paramd::MendChecksums(file);
  paramd::ReadAsEverything(file);
  return 0;
}
