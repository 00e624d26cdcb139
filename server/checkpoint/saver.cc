#include "server/checkpoint/saver.h"

#include <utility>

#include "server/checkpoint/sinks.h"
#include "server/membership/placements.h"

namespace paramd {

std::shared_ptr<Capture> Saver::Freeze(absl::Span<const JobPtr> jobs, bool with_drafts,
                                       const Extent& extent) const {
  auto capture =
      std::make_shared<Capture>(jobs, with_drafts, options_.save_buffer_bytes,
                                extent.filtered ? std::optional(extent.slots) : std::nullopt);
  capture->header().set_shard(options_.shard);
  capture->header().set_shards(extent.shards);
  capture->header().set_ledger_version(extent.ledger_version);
  if (SlotsOf(capture->header()) != extent.slots) {
    for (const uint32_t bound : RunsOf(extent.slots)) capture->header().add_slot_runs(bound);
  }
  return capture;
}

absl::StatusOr<v1::FinishReply> Saver::Run(const v1::PeerRequest::Act& act,
                                           Capture& capture) const {
  Progress::Scope work(progress_, capture.bytes(), /*interruptible=*/true);
  v1::FinishReply response;
  if (act.digest()) {
    ASSIGN_OR_RETURN(const absl::uint128 sum, DigestPages(capture, work.on_bytes()));
    response.set_digest_high(absl::Uint128High64(sum));
    response.set_digest_low(absl::Uint128Low64(sum));
    for (const v1::TensorState& state : capture.header().tensors())
      response.set_digest_counts(response.digest_counts() +
                                 absl::Uint128Low64(DigestCounts(state.info())));
    return response;
  }
  const Path path = PartPath(archive_.Directory(act.save()), options_.shard);
  ASSIGN_OR_RETURN(const FileSum sum, WriteStream(capture, archive_.fs(), path, work.on_bytes()));
  v1::Manifest::Part& part = *response.mutable_part();
  part.set_bytes(sum.bytes);
  part.set_checksum(sum.checksum);
  SetSlots(SlotsOf(capture.header()), part);
  return response;
}

void Saver::Start(uint64_t serial, const v1::PeerRequest::Act& act, absl::Span<const JobPtr> jobs,
                  const Extent& extent) {
  Abort();  // A page can be promised to one capture only.
  std::shared_ptr<Capture> capture = Freeze(jobs, /*with_drafts=*/false, extent);
  const MutexLock lock(mu_);
  serial_ = serial;
  capture_ = capture;
  result_ = Future([this, act, capture = std::move(capture)]() mutable {
    const std::shared_ptr<Capture> owned = std::move(capture);
    return Run(act, *owned);
  });
}

absl::StatusOr<v1::FinishReply> Saver::Finish(uint64_t serial) {
  Result result;
  {
    const MutexLock lock(mu_);
    if (serial != serial_ || !result_.valid())
      return absl::UnavailableError("the save was interrupted");
    result = result_;
  }
  return result.Get();
}

void Saver::Abort() {
  const MutexLock lock(mu_);
  if (const std::shared_ptr<Capture> capture = capture_.lock()) capture->Abort();
  result_.Wait();
}

absl::Status Saver::WriteShutdownFile(absl::Span<const JobPtr> jobs, const Extent& extent) const {
  const std::shared_ptr<Capture> capture = Freeze(jobs, /*with_drafts=*/true, extent);
  capture->header().set_tenure(options_.tenure);
  // The file of the last stop is only a fallback for a crash, so it makes way if that lets this one
  // fit. It stays if it need not go, and if even its room would not do.
  const uint64_t needed = capture->bytes() + capture->header().ByteSizeLong();
  const uint64_t free = archive_.fs().FreeBytes(options_.data_dir).value_or(UINT64_MAX);
  if (free < StopBytes(needed) && free + archive_.UsedShutdownBytes() >= needed)
    RETURN_IF_ERROR(archive_.fs().Remove(archive_.UsedShutdownFile()));
  Progress::Scope work(progress_, capture->bytes(), /*interruptible=*/false);
  RETURN_IF_ERROR(
      WriteStream(*capture, archive_.fs(), archive_.ShutdownFile(), work.on_bytes()).status());
  // The state is safe, and the next start does not look at this file.
  archive_.fs().Remove(archive_.UsedShutdownFile()).IgnoreError();
  return absl::OkStatus();
}

}  // namespace paramd
