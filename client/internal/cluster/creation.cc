#include "client/internal/cluster/creation.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/internal/calls/operands.h"
#include "client/internal/calls/packer.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

using Response = v1::CreateResponse;

class Creation {
 public:
  Creation(Session& session, CallContexts& contexts, absl::Span<const NewTensor> tensors,
           absl::Time deadline)
      : session_(session), contexts_(contexts), tensors_(tensors), deadline_(deadline) {}

  absl::Status Run() {
    request_.set_creator(RandomId());
    std::vector<std::string_view> names;
    for (const NewTensor& tensor : tensors_) {
      ASSIGN_OR_RETURN(Spec spec, Spec::Create(tensor.definition));
      RETURN_IF_ERROR(CheckFirstValues(spec, tensor.values));
      *request_.add_definitions() = tensor.definition;
      handles_.push_back({std::move(spec)});
      names.push_back(tensor.definition.name());
    }
    ASSIGN_OR_RETURN(Response response, Ask(/*publish=*/false));
    Log(response);
    // More than once only if a claim has lapsed, or the shards have changed.
    while (std::ranges::count(response.results(), Response::CLAIMED, &Response::Result::outcome) >
           0) {
      const absl::Status uploaded = Upload(response);
      if (!absl::IsAborted(uploaded) && !IsResized(uploaded)) RETURN_IF_ERROR(uploaded);
      ASSIGN_OR_RETURN(response, Ask(/*publish=*/true));
    }
    session_.Forget(names);
    return session_.Resolve(names, deadline_).status();
  }

 private:
  absl::StatusOr<Response> Ask(bool publish) {
    request_.set_publish(publish);
    ASSIGN_OR_RETURN(Response response,
                     session_.Call<Response>(kLeader, "Paramd/Create", request_, deadline_));
    renewed_ = Now();
    if (std::cmp_equal(response.results_size(), tensors_.size())) return response;
    return absl::FailedPreconditionError("the leader's reply does not fit the request");
  }

  void Log(const Response& response) const {
    const auto& results = response.results();
    const auto first = std::ranges::find(results, Response::ATTACHED, &Response::Result::outcome);
    if (first == results.end() || first->tensor().step() == 0) return;
    const auto others =
        std::ranges::count(results, Response::ATTACHED, &Response::Result::outcome) - 1;
    session_.options().log(absl::StrFormat(
        "attached to %s at step %d%s", Quoted(first->tensor().definition().name()),
        first->tensor().step(), others > 0 ? absl::StrFormat(", and to %d more", others) : ""));
  }

  absl::Status Upload(const Response& response) {
    // Sent in rounds, with the claim renewed in between. They grow only while they are quick, or a
    // slow link would outlast the claim.
    constexpr uint64_t kMostRoundBytes = uint64_t{32} << 20;
    uint64_t round_bytes = 4 * kBlockBytes;
    const CallContexts::Lease context = contexts_.Take();
    v1::Caller caller = session_.caller();
    caller.clear_loss_seen();  // A loss is for the trainer's next push or pull to report.
    std::optional<Packer> packer;
    uint64_t bytes = 0;
    const auto send = [&]() -> absl::Status {
      const absl::Time start = Now();
      if (packer) RETURN_IF_ERROR(context->streams.Run(packer->exchange(), deadline_));
      round_bytes = Now() - start < absl::Seconds(1) ? std::min(2 * round_bytes, kMostRoundBytes)
                                                     : round_bytes / 2;
      round_bytes = std::max<uint64_t>(round_bytes, kBlockBytes);
      packer.reset();
      bytes = 0;
      return Now() - renewed_ < absl::Seconds(1) ? absl::OkStatus()
                                                 : Ask(/*publish=*/false).status();
    };
    for (int i = 0; i < response.results_size(); ++i) {
      if (response.results(i).outcome() != Response::CLAIMED) continue;
      Handle& handle = handles_[i];
      handle.generation = response.results(i).tensor().generation();
      for (uint64_t block = 0; handle.spec.needs_values() && block < handle.spec.layout.blocks();
           ++block) {
        if (!packer) packer.emplace(session_, caller, v1::PushRequest::INITIAL, context->scratch);
        packer->AddBlock(handle, block, tensors_[i].values.bytes.data());
        bytes += handle.spec.layout.BlockBytes(block);
        if (bytes >= round_bytes) RETURN_IF_ERROR(send());
      }
    }
    return send();
  }

  Session& session_;
  CallContexts& contexts_;
  const absl::Span<const NewTensor> tensors_;
  const absl::Time deadline_;
  v1::CreateRequest request_;
  std::vector<Handle> handles_;
  absl::Time renewed_;
};

}  // namespace

absl::Status CreateTensors(Session& session, CallContexts& contexts,
                           absl::Span<const NewTensor> tensors, absl::Time deadline) {
  return Creation(session, contexts, tensors, deadline).Run();
}

}  // namespace paramd::internal
