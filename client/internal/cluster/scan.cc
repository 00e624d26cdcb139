#include "client/internal/cluster/scan.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

using Content = ScanOptions::Content;

constexpr size_t kBatchBytes = size_t{16} << 20;

// The ids of all shards. Resized() if they have answered for different placements.
absl::StatusOr<std::vector<uint64_t>> ListIds(Session& session, const v1::ScanRequest& request,
                                              absl::Time deadline) {
  const MapPtr map = session.map();
  std::vector<uint64_t> ids;
  for (uint32_t shard = 0; shard < map->shards(); ++shard) {
    ASSIGN_OR_RETURN(const auto share,
                     session.Call<v1::ScanResponse>(shard, "Paramd/Scan", request, deadline));
    if (share.epoch() != map->epoch) {
      session.directory().Refresh(absl::ZeroDuration());
      return Resized();
    }
    ids.insert(ids.end(), share.ids().begin(), share.ids().end());
  }
  return ids;
}

// Leaves out the rows that have been deleted since they were listed.
absl::Status PullRows(CallDriver& driver, const std::string& table, size_t row_bytes,
                      bool with_state, absl::Time deadline, RowBatch& batch) {
  batch.values.resize(batch.ids.size() * row_bytes);
  Output rows(table, batch.ids, {batch.type, absl::MakeSpan(batch.values)});
  rows.with_state = with_state;
  rows.exact = true;
  std::vector<uint32_t> present(batch.ids.size());
  Output presence(table, batch.ids, present);
  presence.presence = true;
  RETURN_IF_ERROR(driver.Pull({rows, presence}, deadline));
  size_t kept = 0;
  for (size_t i = 0; i < present.size(); ++i) {
    if (present[i] == 0) continue;
    if (kept != i) {
      batch.ids[kept] = batch.ids[i];
      std::copy_n(&batch.values[i * row_bytes], row_bytes, &batch.values[kept * row_bytes]);
    }
    ++kept;
  }
  batch.ids.resize(kept);
  batch.values.resize(kept * row_bytes);
  return absl::OkStatus();
}

absl::StatusOr<RowBatch> NextBatch(Session& session, CallDriver& driver, const v1::TensorInfo& info,
                                   ScanCursor& cursor, const ScanOptions& options,
                                   absl::Time deadline) {
  const std::string& table = info.definition().name();
  ASSIGN_OR_RETURN(const Spec spec, Spec::Create(info.definition()));
  if (!spec.layout.is_table())
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(table), " is a dense parameter, and has no rows"));
  // Rows with other arrays of state are of another origin, to a scan that reads those.
  uint64_t origin = info.origin();
  if (options.content == Content::kWithState) {
    for (const auto& state : spec.optimizer.states()) origin = (origin * 31) + HashName(state.name);
  }
  if (cursor.position > 0 && cursor.origin != origin) {
    return absl::AbortedError(absl::StrCat(
        Quoted(table), " has been restored during the scan, or has other optimizer state now"));
  }
  const size_t row_bytes = options.content == Content::kIdsOnly
                               ? 0
                               : spec.RowBytes(options.content == Content::kWithState);
  const uint64_t rows = std::min<uint64_t>(
      options.batch_rows > 0 ? options.batch_rows : kBatchBytes / (row_bytes + sizeof(uint64_t)),
      kMaxScanIds / 2);
  // Ids are spread evenly over the positions.
  uint64_t width = std::max<uint64_t>(kScanPositions / ((info.rows() / rows) + 1), 1);
  v1::ScanRequest request;
  request.set_generation(info.generation());
  request.set_unadmitted(options.content == Content::kIdsOnly);
  RowBatch batch{.type = spec.layout.type};
  // The caller's cursor moves only if the call succeeds.
  uint64_t position = cursor.position;
  while (batch.ids.empty() && position < kScanPositions) {
    request.set_first(position);
    request.set_end(std::min(position + width, kScanPositions));
    absl::StatusOr<std::vector<uint64_t>> ids = ListIds(session, request, deadline);
    if (absl::IsResourceExhausted(ids.status()) && width > 1) {
      width /= 2;
    } else if (!IsResized(ids.status())) {
      ASSIGN_OR_RETURN(batch.ids, std::move(ids));
      if (row_bytes > 0)
        RETURN_IF_ERROR(PullRows(driver, table, row_bytes, options.content == Content::kWithState,
                                 deadline, batch));
      position = request.end();
    }
  }
  cursor = {.done = position == kScanPositions, .origin = origin, .position = position};
  return batch;
}

}  // namespace

absl::StatusOr<RowBatch> ScanNext(Session& session, CallDriver& driver, const std::string& table,
                                  ScanCursor& cursor, const ScanOptions& options) {
  const absl::Time deadline = session.Deadline();
  ASSIGN_OR_RETURN(const Handles handles, session.Resolve({table}, deadline));
  absl::StatusOr<RowBatch> batch;
  // A batch that an alteration has made fail is read again, under the new generation.
  for (uint64_t tried = 0; !batch.ok();) {
    ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos,
                     session.Describe({handles[0]->spec.name()}, deadline));
    const v1::TensorInfo& info = infos.at(0);
    if (std::exchange(tried, info.generation()) == info.generation()) break;
    batch = NextBatch(session, driver, info, cursor, options, deadline);
    if (!absl::IsAborted(batch.status()) && !absl::IsInvalidArgument(batch.status())) break;
  }
  return batch;
}

}  // namespace paramd::internal
