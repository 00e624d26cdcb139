#include "server/checkpoint/retention.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

namespace paramd {
namespace {

using Manifests = std::vector<const v1::Manifest*>;

uint64_t LargestPart(const v1::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const v1::Manifest::Part& part : manifest.parts()) bytes = std::max(bytes, part.bytes());
  return bytes;
}

// `automatic` is one job's, oldest first.
void KeepByAge(const Manifests& automatic, absl::Time now, std::set<uint64_t>& kept) {
  for (const v1::Manifest* manifest : automatic | std::views::reverse | std::views::take(2)) {
    kept.insert(manifest->id());
  }
  for (const absl::Duration age : {absl::Hours(1), absl::Hours(24)}) {
    const auto younger = std::ranges::find_if(automatic, [&](const v1::Manifest* manifest) {
      return now - absl::FromUnixMicros(manifest->unix_micros()) < age;
    });
    if (younger != automatic.end()) kept.insert((*younger)->id());
    if (younger != automatic.begin()) kept.insert((*std::prev(younger))->id());
  }
}

// Moves the manifests for which `moves` holds to the end of `to`.
template <typename Predicate>
void MoveIf(google::protobuf::RepeatedPtrField<v1::Manifest>& from,
            google::protobuf::RepeatedPtrField<v1::Manifest>& to, const Predicate& moves) {
  for (auto manifest = from.begin(); manifest != from.end();) {
    if (moves(*manifest)) {
      to.Add(std::move(*manifest));
      manifest = from.erase(manifest);
    } else {
      ++manifest;
    }
  }
}

}  // namespace

uint64_t BytesPerShard(const v1::Ledger& ledger) {
  uint64_t bytes = 0;
  for (const v1::Manifest& manifest : ledger.snapshots()) bytes += LargestPart(manifest);
  return bytes;
}

std::set<uint64_t> ExpiredSnapshots(const v1::Ledger& ledger, absl::Time now,
                                    uint64_t budget_bytes) {
  std::map<std::string_view, Manifests> automatic;
  std::map<std::string_view, uint64_t> newest;
  std::map<std::string_view, uint64_t> last_good;
  for (const v1::Manifest& manifest : ledger.snapshots()) {
    if (manifest.automatic()) automatic[manifest.job()].push_back(&manifest);
    newest[manifest.job()] = manifest.id();
    if (manifest.lost().empty()) last_good[manifest.job()] = manifest.id();
  }
  std::set<uint64_t> kept;
  for (const auto& [job, manifests] : automatic) KeepByAge(manifests, now, kept);

  uint64_t bytes = 0;
  Manifests dispensable;
  std::set<uint64_t> expired;
  for (const v1::Manifest& manifest : ledger.snapshots()) {
    if (!manifest.automatic()) continue;
    const bool needed =
        manifest.id() == newest[manifest.job()] || manifest.id() == last_good[manifest.job()];
    if (!needed && !kept.contains(manifest.id())) {
      expired.insert(manifest.id());
      continue;
    }
    bytes += LargestPart(manifest);
    if (!needed) dispensable.push_back(&manifest);
  }
  for (const v1::Manifest* manifest : dispensable) {
    if (bytes <= budget_bytes) break;
    bytes -= LargestPart(*manifest);
    expired.insert(manifest->id());
  }
  return expired;
}

void DropSnapshots(const std::set<uint64_t>& ids, v1::Ledger& ledger) {
  // Every shard sweeps after each change, so this only has to outlast a few crashes, or a few
  // rounds of all jobs in which the backups fail.
  const int kept = std::max(64, ledger.snapshots_size());
  auto& retired = *ledger.mutable_retired();
  retired.DeleteSubrange(0, std::max(retired.size() - kept, 0));

  std::set<uint64_t> needed;
  for (const v1::CatalogEntry& entry : ledger.tensors()) {
    for (const v1::CatalogEntry::Source& source : entry.sources()) {
      needed.insert(source.snapshot());
      if (!source.has_shard()) break;
    }
  }
  MoveIf(*ledger.mutable_snapshots(), *ledger.mutable_unlisted(),
         [&](const v1::Manifest& manifest) { return ids.contains(manifest.id()); });
  MoveIf(*ledger.mutable_unlisted(), retired,
         [&](const v1::Manifest& manifest) { return !needed.contains(manifest.id()); });

  std::set<uint64_t> gone;
  for (v1::Manifest& manifest : retired) {
    manifest.clear_parts();
    manifest.clear_trainers();
    manifest.clear_lost();
    gone.insert(manifest.id());
  }
  for (v1::CatalogEntry& entry : *ledger.mutable_tensors()) {
    auto& sources = *entry.mutable_sources();
    sources.erase(
        std::remove_if(sources.begin(), sources.end(),
                       [&](const auto& source) { return gone.contains(source.snapshot()); }),
        sources.end());
  }
}

void AddSource(const v1::CatalogEntry::Source& source, v1::CatalogEntry& entry) {
  constexpr int kWholeSourcesKept = 4;
  google::protobuf::RepeatedPtrField<v1::CatalogEntry::Source> sources;
  *sources.Add() = source;
  int whole = source.has_shard() ? 0 : 1;
  for (const v1::CatalogEntry::Source& older : entry.sources()) {
    // A restore of one shard ends that shard's earlier history.
    if (source.has_shard() && older.has_shard() && older.shard() == source.shard()) continue;
    if (whole == kWholeSourcesKept) break;
    *sources.Add() = older;
    whole += older.has_shard() ? 0 : 1;
  }
  entry.mutable_sources()->Swap(&sources);
}

}  // namespace paramd
