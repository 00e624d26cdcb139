#include "tests/simulation/network.h"

#include "absl/cleanup/cleanup.h"
#include "client/internal/pipes/pipe.h"
#include "server/membership/pool.h"

namespace paramd::sim {
namespace {

class SimulatedChannel final : public Channel {
 public:
  SimulatedChannel(Wires& wires, std::string address)
      : wires_(wires), address_(std::move(address)) {}

  absl::Status Call(std::string_view method, const Message& request, absl::Time deadline,
                    Message& response, const std::function<bool()>& interrupted) override {
    return Run(method, request, deadline, response, [] { return false; }, interrupted);
  }

  absl::Status Subscribe(std::string_view method, const Message& request, Message& response,
                         absl::FunctionRef<bool()> on_response,
                         const std::function<bool()>& interrupted) override {
    return Run(method, request, absl::InfiniteFuture(), response, on_response, interrupted);
  }

  void Close() override {
    closed_ = true;
    wires_.scheduler().Wake(&wires_.scheduler().process());
  }

 private:
  absl::Status Run(std::string_view method, const Message& request, absl::Time deadline,
                   Message& response, absl::FunctionRef<bool()> wants_more,
                   const std::function<bool()>& interrupted) {
    if (closed_) return absl::UnavailableError("the caller is stopping");
    const StreamPtr stream = wires_.Open(address_, method, deadline);
    const absl::Cleanup close = [&] { wires_.Close(stream); };
    wires_.Send(stream, request);
    const auto has_news = [&] { return closed_ || stream->status || !stream->replies.empty(); };
    while (true) {
      const absl::Time until =
          interrupted ? std::min(deadline, Now() + kInterruptPeriod) : deadline;
      if (!wires_.scheduler().Await(stream->client, has_news, until)) {
        if (Now() >= deadline || interrupted())
          return absl::DeadlineExceededError("Deadline Exceeded");
        continue;
      }
      if (stream->replies.empty())
        return stream->status.value_or(absl::UnavailableError("the call was cancelled"));
      if (!response.ParseFromString(stream->replies.front()))
        wires_.scheduler().Fail("a reply is of another type than its method's");
      stream->replies.pop_front();
      if (!wants_more()) return absl::OkStatus();
    }
  }

  Wires& wires_;
  const std::string address_;
  bool closed_ = false;
};

class SimulatedPipe final : public internal::Pipe {
 public:
  SimulatedPipe(Wires& wires, const std::string& address)
      : wires_(wires), stream_(wires.Open(address, kExchangeMethod, absl::InfiniteFuture())) {}
  ~SimulatedPipe() override { wires_.Close(stream_); }

  bool has_news() const { return stream_->status || !stream_->replies.empty(); }

  absl::StatusOr<bool> Advance(internal::Flow& flow) override {
    if (!stream_->replies.empty()) {
      v1::Values reply;
      if (!reply.ParseFromString(stream_->replies.front())) return internal::Misfit();
      stream_->replies.pop_front();
      RETURN_IF_ERROR(flow.AcceptWithValues(reply));
      return true;
    }
    if (stream_->status) return *stream_->status;
    const internal::Message* message = flow.TakeNext();
    if (message == nullptr) return false;
    v1::ExchangeRequest request = *message->request;
    absl::Cord values;
    for (const Bytes operand : message->operands) values.Append(AsText(operand));
    if (!values.empty()) request.mutable_push()->set_values(values);
    wires_.Send(stream_, request);
    return true;
  }

 private:
  Wires& wires_;
  const StreamPtr stream_;
};

}  // namespace

std::unique_ptr<Channel> SimulatedNetwork::Dial(const std::string& address,
                                                const Credentials& /*credentials*/,
                                                size_t /*rotation*/) {
  return std::make_unique<SimulatedChannel>(wires_, address);
}

absl::StatusOr<std::unique_ptr<internal::Pipe>> SimulatedDialer::OpenPipe(
    internal::Session& /*session*/, const internal::MapPtr& map, uint32_t shard,
    absl::Time /*deadline*/) {
  return std::make_unique<SimulatedPipe>(wires_, map->addresses[shard].ToString());
}

void SimulatedDialer::AwaitPipes(absl::Span<const internal::Pipe* const> pipes, absl::Time until) {
  const auto has_news = [&] {
    return std::ranges::any_of(pipes, [](const internal::Pipe* pipe) {
      return static_cast<const SimulatedPipe*>(pipe)->has_news();
    });
  };
  wires_.scheduler().Block(&wires_.scheduler().process(), has_news, has_news() ? Now() : until);
}

}  // namespace paramd::sim
