#include "server/checkpoint/recovery.h"

#include <algorithm>
#include <memory>
#include <set>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "proto/base/messages.h"
#include "server/membership/placements.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

bool AppliesTo(const v1::CatalogEntry::Source& source, uint32_t shard) {
  return !source.has_shard() || source.shard() == shard;
}

}  // namespace

// One copy of a snapshot, or else the shutdown file.
struct Recovery::Candidate {
  const v1::Manifest* manifest = nullptr;
  FileSystem* fs = nullptr;
  Path path;
  uint64_t version = 0;
  // A shutdown file from which the shard has not served yet.
  bool clean = false;
};

absl::StatusOr<v1::StreamHeader> ReadStreamHeader(FileSystem& fs, const Path& path) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, fs.OpenToRead(path));
  v1::StreamHeader header;
  RETURN_IF_ERROR(RecordReader(*source).Start(RecordKind::kStreamHeader, header));
  return header;
}

uint64_t OriginOn(const v1::CatalogEntry& entry, uint32_t shard) {
  const auto found = entry.shard_origins().find(shard);
  return found == entry.shard_origins().end() ? entry.origin() : found->second;
}

absl::StatusOr<std::optional<Recovery::Candidate>> Recovery::ShutdownCandidate(
    const v1::Ledger& ledger) const {
  FileSystem& fs = archive_.fs();
  ASSIGN_OR_RETURN(const bool unused, fs.Exists(archive_.ShutdownFile()));
  Candidate candidate{.fs = &fs,
                      .path = unused ? archive_.ShutdownFile() : archive_.UsedShutdownFile()};
  ASSIGN_OR_RETURN(const bool exists, fs.Exists(candidate.path));
  if (!exists) return std::nullopt;
  // If the header cannot be read, the file is tried first, and fails there with its reason.
  const absl::StatusOr<v1::StreamHeader> header = ReadStreamHeader(fs, candidate.path);
  if (absl::IsUnavailable(header.status())) return header.status();
  // In a pool, the process may have held other slots then.
  if (header.ok() && (header->shard() != shard_ || (slots_.held() & ~SlotsOf(*header)).any()))
    return std::nullopt;
  candidate.version = header.ok() ? header->ledger_version() : UINT64_MAX;
  // An older copy of the data directory can hold an unused file that is long out of date.
  candidate.clean = unused && candidate.version >= ledger.rejoined_version();
  return candidate;
}

absl::StatusOr<std::vector<Recovery::Candidate>> Recovery::Candidates(
    const v1::Ledger& ledger, const std::vector<const v1::CatalogEntry*>& wanted,
    bool starting) const {
  std::vector<Candidate> candidates;
  if (starting) {
    ASSIGN_OR_RETURN(std::optional<Candidate> file, ShutdownCandidate(ledger));
    if (file) candidates.push_back(*std::move(file));
  }
  std::set<std::pair<uint64_t, uint64_t>> seen;
  for (const v1::CatalogEntry* entry : wanted) {
    for (const v1::CatalogEntry::Source& source : entry->sources()) {
      const v1::Manifest* manifest = FindSnapshot(ledger, source.snapshot());
      if (manifest == nullptr || !seen.emplace(source.snapshot(), source.version()).second)
        continue;
      for (auto& [fs, directory] : archive_.Copies(*manifest)) {
        candidates.push_back({manifest, fs, std::move(directory), source.version()});
      }
    }
  }
  // A shard that stops after a snapshot's cut can do so at the same version, so it wins a tie.
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::version);
  return candidates;
}

absl::Status Recovery::Load(const Candidate& candidate, Loader::Matcher match,
                            Loader& loader) const {
  const auto load = [&](const Path& path, const v1::Manifest::Part* part) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<Source> source, candidate.fs->OpenToRead(path));
    Progress::Scope work(progress_, source->size(), /*interruptible=*/false);
    return loader.Load(*source, part, match, work.on_bytes());
  };
  if (candidate.manifest == nullptr) return load(candidate.path, nullptr);
  for (const uint32_t part : archive_.PartsHere(*candidate.manifest)) {
    RETURN_IF_ERROR(
        load(PartPath(candidate.path, part), &candidate.manifest->parts(static_cast<int>(part))));
  }
  return absl::OkStatus();
}

absl::Status Recovery::Try(const Candidate& candidate,
                           const std::vector<const v1::CatalogEntry*>& wanted,
                           Recovered& recovered) const {
  const auto is_source = [&](const v1::CatalogEntry::Source& source) {
    return source.snapshot() == candidate.manifest->id() && source.version() == candidate.version &&
           AppliesTo(source, shard_);
  };
  // A snapshot is of one job, though perhaps under another name. A shutdown file is of all jobs.
  absl::flat_hash_map<std::pair<std::string_view, uint64_t>, int> indexes;
  for (int i = 0; std::cmp_less(i, wanted.size()); ++i) {
    const v1::CatalogEntry& entry = *wanted[i];
    if (recovered.entries[i].tensor != nullptr) continue;
    if (candidate.manifest == nullptr) {
      indexes[{entry.definition().name(), OriginOn(entry, shard_)}] = i;
    } else if (std::ranges::any_of(entry.sources(), is_source)) {
      indexes[{entry.definition().name(), 0}] = i;
    }
  }
  if (indexes.empty() && !candidate.clean) return absl::OkStatus();
  const auto match = [&](const v1::TensorState& state) {
    const auto found = indexes.find(
        {state.info().definition().name(), candidate.manifest == nullptr ? state.origin() : 0});
    return found == indexes.end() ? -1 : found->second;
  };
  Loader loader(wanted, slots_, budget_);
  RETURN_IF_ERROR(Load(candidate, match, loader));
  ASSIGN_OR_RETURN(std::vector<Entry> loaded, loader.Finish());

  for (size_t i = 0; i < wanted.size(); ++i) {
    if (loaded[i].tensor == nullptr) continue;
    // Where one shard alone goes back, the others do not have the open round.
    if (!candidate.clean)
      loaded[i].Orphan(/*keeps_contributions=*/OriginOn(*wanted[i], shard_) == wanted[i]->origin());
    recovered.entries[i] = std::move(loaded[i]);
    recovered.accounts.try_emplace(
        wanted[i]->job(), candidate.manifest == nullptr
                              ? "went back to its state at its last clean stop"
                              : "went back to snapshot " + Quoted(candidate.manifest->name()));
  }
  if (recovered.resumed) return absl::OkStatus();
  recovered.resumed = candidate.clean;
  if (candidate.clean) recovered.jobs.clear();
  for (const v1::JobState& job : loader.jobs()) {
    v1::JobState& kept = recovered.jobs.emplace_back(job);
    if (candidate.manifest != nullptr) kept.set_job(candidate.manifest->job());
  }
  return absl::OkStatus();
}

absl::StatusOr<Recovered> Recovery::Run(const v1::Ledger& ledger,
                                        const std::vector<const v1::CatalogEntry*>& wanted,
                                        bool starting) const {
  Recovered recovered{.entries = std::vector<Entry>(wanted.size())};
  ASSIGN_OR_RETURN(const std::vector<Candidate> candidates, Candidates(ledger, wanted, starting));
  for (const Candidate& candidate : candidates) {
    const absl::Status status = Try(candidate, wanted, recovered);
    if (status.ok()) continue;
    if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
    spdlog::error("{}", status.message());
    recovered.fell_back = true;
  }
  std::map<std::string, int> lost;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (recovered.entries[i].tensor != nullptr || wanted[i]->draft()) continue;
    ASSIGN_OR_RETURN(Spec spec, Spec::Create(wanted[i]->definition()));
    ASSIGN_OR_RETURN(std::shared_ptr<Tensor> tensor,
                     Tensor::Create(std::move(spec), slots_, budget_.Of(wanted[i]->job()),
                                    Tensor::Start::kLost));
    recovered.entries[i] = Entry(std::move(tensor));
    recovered.fell_back = true;
    lost[wanted[i]->job()] += recovered.entries[i].tensor->lost() ? 1 : 0;
  }
  for (const auto& [job, count] : lost) {
    std::string& account = recovered.accounts[job];
    if (count == 0) continue;
    absl::StrAppend(&account, account.empty() ? "" : ", and ", "has no saved copy of ", count,
                    count == 1 ? " tensor" : " tensors");
  }
  return recovered;
}

absl::Status Recovery::DropUsedShutdownFile(const v1::Ledger& ledger) const {
  FileSystem& fs = archive_.fs();
  ASSIGN_OR_RETURN(const bool exists, fs.Exists(archive_.UsedShutdownFile()));
  if (!exists) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::StreamHeader header,
                   ReadStreamHeader(fs, archive_.UsedShutdownFile()));
  const auto newer = [&](const v1::CatalogEntry::Source& source) {
    return AppliesTo(source, shard_) && source.version() > header.ledger_version();
  };
  for (const v1::CatalogEntry& entry : ledger.tensors()) {
    if (std::ranges::none_of(entry.sources(), newer)) return absl::OkStatus();
  }
  return fs.Remove(archive_.UsedShutdownFile());
}

}  // namespace paramd
