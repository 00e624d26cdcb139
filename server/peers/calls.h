// The calls between the processes of a cluster: each one's reply, who makes it, and who answers.
// A new call needs its messages in peer.proto, a line in both lists here, and an Answer.

#ifndef PARAMD_SERVER_PEERS_CALLS_H_
#define PARAMD_SERVER_PEERS_CALLS_H_

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "proto/peer.pb.h"
#include "proto/placement.h"

namespace paramd {

// Who answers a call.
enum class Recipient : uint8_t {
  kProcess,  // Any, whatever it holds.
  kCopy,     // A shard's primary, or its standby if the envelope names that.
  kPrimary,
  kLeader,
};

// Who makes it. A shard refuses the leader's calls once it knows of a later leader, which is the
// fence that keeps one that has been replaced from changing anything.
enum class Sender : uint8_t { kAny, kLeader };

template <typename ReplyType, auto Field, Sender From, Recipient To>
struct CallTraits {
  using Reply = ReplyType;
  // Gives the request's place in its envelope.
  static constexpr auto kField = Field;
  static constexpr Sender kSender = From;
  static constexpr Recipient kRecipient = To;
};

template <typename Request>
struct PeerCall;

template <>
struct PeerCall<v1::PeerRequest::Oversee>
    : CallTraits<v1::OverseeReply, &v1::PeerRequest::mutable_oversee, Sender::kAny,
                 Recipient::kProcess> {};
template <>
struct PeerCall<v1::PeerRequest::CheckDisk>
    : CallTraits<v1::CheckDiskReply, &v1::PeerRequest::mutable_check_disk, Sender::kAny,
                 Recipient::kProcess> {};
template <>
struct PeerCall<v1::PeerRequest::ReadPart>
    : CallTraits<v1::ReadPartReply, &v1::PeerRequest::mutable_read_part, Sender::kAny,
                 Recipient::kProcess> {};
template <>
struct PeerCall<v1::PeerRequest::Join>
    : CallTraits<v1::PeerResponse, &v1::PeerRequest::mutable_join, Sender::kAny,
                 Recipient::kLeader> {};
template <>
struct PeerCall<v1::PeerRequest::Review>
    : CallTraits<v1::PeerResponse, &v1::PeerRequest::mutable_review, Sender::kAny,
                 Recipient::kLeader> {};
template <>
struct PeerCall<v1::PeerRequest::LogBatch>
    : CallTraits<v1::LogBatchReply, &v1::PeerRequest::mutable_log_batch, Sender::kAny,
                 Recipient::kCopy> {};
template <>
struct PeerCall<v1::PeerRequest::Fetch>
    : CallTraits<v1::PeerResponse, &v1::PeerRequest::mutable_fetch, Sender::kLeader,
                 Recipient::kCopy> {};
template <>
struct PeerCall<v1::PeerRequest::Finish>
    : CallTraits<v1::FinishReply, &v1::PeerRequest::mutable_finish, Sender::kLeader,
                 Recipient::kCopy> {};
template <>
struct PeerCall<v1::PeerRequest::Report>
    : CallTraits<v1::ReportReply, &v1::PeerRequest::mutable_report, Sender::kLeader,
                 Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Adopt>
    : CallTraits<v1::AdoptReply, &v1::PeerRequest::mutable_adopt, Sender::kLeader,
                 Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Hold> : CallTraits<v1::HoldReply, &v1::PeerRequest::mutable_hold,
                                                    Sender::kLeader, Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Drain>
    : CallTraits<v1::DrainReply, &v1::PeerRequest::mutable_drain, Sender::kLeader,
                 Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Act> : CallTraits<v1::PeerResponse, &v1::PeerRequest::mutable_act,
                                                   Sender::kLeader, Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Verify>
    : CallTraits<v1::VerifyReply, &v1::PeerRequest::mutable_verify, Sender::kLeader,
                 Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::BackUp>
    : CallTraits<v1::BackUpReply, &v1::PeerRequest::mutable_back_up, Sender::kLeader,
                 Recipient::kPrimary> {};
template <>
struct PeerCall<v1::PeerRequest::Move>
    : CallTraits<v1::PeerResponse, &v1::PeerRequest::mutable_move, Sender::kLeader,
                 Recipient::kPrimary> {};

template <typename Request>
using ReplyTo = typename PeerCall<Request>::Reply;

// Puts a request into its envelope.
template <typename Request>
v1::PeerRequest Enclose(v1::PeerRequest envelope, Request request) {
  *(envelope.*PeerCall<Request>::kField)() = std::move(request);
  return envelope;
}

// An envelope for a step of the cut with this serial, or for an Adopt.
inline v1::PeerRequest WithSerial(uint64_t serial) {
  v1::PeerRequest envelope;
  envelope.set_serial(serial);
  return envelope;
}

// Returns what `visit` makes of the request in an envelope.
template <typename Visitor>
absl::Status VisitRequest(const v1::PeerRequest& envelope, const Visitor& visit) {
  switch (envelope.request_case()) {
    case v1::PeerRequest::kOversee:
      return visit(envelope.oversee());
    case v1::PeerRequest::kCheckDisk:
      return visit(envelope.check_disk());
    case v1::PeerRequest::kReadPart:
      return visit(envelope.read_part());
    case v1::PeerRequest::kJoin:
      return visit(envelope.join());
    case v1::PeerRequest::kReview:
      return visit(envelope.review());
    case v1::PeerRequest::kLogBatch:
      return visit(envelope.log_batch());
    case v1::PeerRequest::kFetch:
      return visit(envelope.fetch());
    case v1::PeerRequest::kFinish:
      return visit(envelope.finish());
    case v1::PeerRequest::kReport:
      return visit(envelope.report());
    case v1::PeerRequest::kAdopt:
      return visit(envelope.adopt());
    case v1::PeerRequest::kHold:
      return visit(envelope.hold());
    case v1::PeerRequest::kDrain:
      return visit(envelope.drain());
    case v1::PeerRequest::kAct:
      return visit(envelope.act());
    case v1::PeerRequest::kVerify:
      return visit(envelope.verify());
    case v1::PeerRequest::kBackUp:
      return visit(envelope.back_up());
    case v1::PeerRequest::kMove:
      return visit(envelope.move());
    case v1::PeerRequest::REQUEST_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError("the request is of no known kind");
}

// Answers the calls for one copy of a shard.
class PeerHandler {
 public:
  // `reply` is of the type that goes with the request.
  virtual absl::Status Handle(const v1::PeerRequest& envelope, absl::Time deadline,
                              google::protobuf::MessageLite& reply) = 0;

 protected:
  ~PeerHandler() = default;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_PEERS_CALLS_H_
