#include "server/host/peer_answers.h"

#include <algorithm>
#include <memory>

#include "server/host/shard_host.h"
#include "server/leader/team_review.h"
#include "server/shard/shard_snapshots.h"
#include "server/shard/shard_status.h"

namespace paramd {
namespace {

using Request = v1::PeerRequest;

constexpr absl::Duration kStandbyPatience = absl::Seconds(30);

// One Answer for each call of a shard or the leader.
struct Answers {
  ShardHost& host;
  const Request& envelope;
  const absl::Time deadline;
  Shard& shard = host.shard();
  // Set for a call whose recipient is the leader.
  std::shared_ptr<Leader> leader;

  absl::Status Answer(const Request::Join& /*join*/, v1::PeerResponse& /*reply*/) const {
    return leader->coordinator().RejoinIfNeeded(std::min(deadline, Now() + kJoinTimeout));
  }
  absl::Status Answer(const Request::Review& review, v1::PeerResponse& /*reply*/) const {
    return ReviewTeams(leader->coordinator(), *shard.job(review.job()), review, deadline);
  }
  absl::Status Answer(const Request::LogBatch& batch, v1::LogBatchReply& reply) const {
    if (envelope.standby() != 0) return host.receiver().Take(batch, reply);
    return shard.resizes().TakeSlots(envelope.sender(), batch, reply);
  }
  absl::Status Answer(const Request::Fetch& fetch, v1::PeerResponse& /*reply*/) const {
    return Fetch(shard.core(), fetch);
  }
  absl::Status Answer(const Request::Finish& /*finish*/, v1::FinishReply& reply) const {
    return Finish(shard.core(), envelope.serial(), reply);
  }
  absl::Status Answer(const Request::Report& report, v1::ReportReply& reply) const {
    shard.cuts().Report(reply);
    Report(shard.core(), report, reply);
    return absl::OkStatus();
  }
  absl::Status Answer(const Request::Adopt& adopt, v1::AdoptReply& reply) const {
    return shard.cuts().Adopt(envelope.serial(), adopt, reply);
  }
  absl::Status Answer(const Request::Hold& hold, v1::HoldReply& reply) const {
    return shard.cuts().Hold(envelope.serial(), hold, reply);
  }
  absl::Status Answer(const Request::Drain& drain, v1::DrainReply& reply) const {
    return shard.cuts().Drain(envelope.serial(), drain, reply);
  }
  absl::Status Answer(const Request::Act& act, v1::PeerResponse& /*reply*/) const {
    return shard.cuts().Act(envelope.serial(), act);
  }
  absl::Status Answer(const Request::Verify& verify, v1::VerifyReply& reply) const {
    return Verify(shard.core(), verify, reply);
  }
  absl::Status Answer(const Request::BackUp& back_up, v1::BackUpReply& reply) const {
    return BackUp(shard.core(), back_up, reply);
  }
  absl::Status Answer(const Request::Move& move, v1::PeerResponse& /*reply*/) const {
    return shard.resizes().Step(move);
  }

  absl::Status CheckRecipient(Recipient recipient) {
    if (envelope.standby() != 0) {
      const bool is_meant = recipient == Recipient::kCopy && envelope.standby() == host.id();
      return is_meant ? absl::OkStatus() : absl::UnavailableError("it is not that standby");
    }
    if (shard.core().options.pooled() &&
        (envelope.to() != host.index() || shard.life().is_standby()))
      return absl::UnavailableError("it is not that shard's primary");
    if (recipient != Recipient::kLeader) return absl::OkStatus();
    if (host.index() != kLeader)
      return absl::FailedPreconditionError("this shard is not the leader");
    leader = host.leader();
    return leader != nullptr ? absl::OkStatus()
                             : absl::UnavailableError("it is starting or stopping");
  }
};

}  // namespace

absl::Status AnswerPeer(ShardHost& host, const Request& envelope, absl::Time deadline,
                        google::protobuf::MessageLite& reply) {
  Answers answers{host, envelope, deadline};
  return VisitRequest(envelope, [&]<typename Kind>(const Kind& request) -> absl::Status {
    using Call = PeerCall<Kind>;
    if constexpr (Call::kRecipient == Recipient::kProcess) {
      return absl::InvalidArgumentError("the call is for the process, and not for its shard");
    } else {
      RETURN_IF_ERROR(answers.CheckRecipient(Call::kRecipient));
      // A standby hears only from its primary, which has passed the fence for it.
      Turns::Turn turn;
      if (Call::kSender == Sender::kLeader && envelope.standby() == 0) {
        ASSIGN_OR_RETURN(turn, host.shard().Admit(envelope));
      }
      RETURN_IF_ERROR(answers.Answer(request, static_cast<ReplyTo<Kind>&>(reply)));
      if (!turn.is_held()) return absl::OkStatus();
      // The leader builds on this step, so a standby that takes over must have it too.
      turn = {};
      return host.shard().standby().Confirm(Now() + kStandbyPatience);
    }
  });
}

}  // namespace paramd
