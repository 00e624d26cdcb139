#include "tests/simulation/wires.h"

#include "proto/storage/records.h"

namespace paramd::sim {
namespace {

// How often TCP sends again what a partition holds up.
constexpr absl::Duration kRetransmission = absl::Milliseconds(200);

}  // namespace

void Wires::Listen(const std::string& address, Handler handler) {
  listeners_[address] = {&scheduler_.process(), std::move(handler)};
}

void Wires::Reset(const Process& server) {
  std::erase_if(served_, [&](const StreamPtr& stream) {
    if (stream->server != &server) return false;
    Transmit(stream, /*to_server=*/false, absl::UnavailableError("the connection was reset"));
    return true;
  });
}

StreamPtr Wires::Open(const std::string& address, std::string_view method, absl::Time deadline) {
  // A new connection gives up after 2 s, and one that is open when its pings have failed for 30 s.
  auto stream =
      std::make_shared<Stream>(Stream{.address = address,
                                      .method = std::string(method),
                                      .timeout = deadline - Now(),
                                      .client = &scheduler_.process(),
                                      .patience = absl::Seconds(scheduler_.OneOf({2, 30, 30}))});
  std::erase_if(opened_, [](const std::weak_ptr<Stream>& old) { return old.expired(); });
  opened_.push_back(stream);
  return stream;
}

bool Wires::IsUnderWay(std::string_view method) const {
  return std::ranges::any_of(opened_, [&](const std::weak_ptr<Stream>& opened) {
    const StreamPtr stream = opened.lock();
    if (stream == nullptr || stream->client != &scheduler_.process() || stream->method != method)
      return false;
    return stream->server == nullptr || stream->server->alive();
  });
}

void Wires::Send(const StreamPtr& stream, const google::protobuf::MessageLite& request) {
  std::string bytes = SerializeSorted(request);
  if (scheduler_.Chance(weather_.duplicate)) {
    StreamPtr twin = Open(stream->address, stream->method, Now() + stream->timeout);
    twin->closed = true;
    scheduler_.After(
        scheduler_.OfAnyScale(absl::Microseconds(100), absl::Seconds(2)),
        [this, twin = std::move(twin), bytes] { Transmit(twin, /*to_server=*/true, bytes); });
  }
  Transmit(stream, /*to_server=*/true, std::move(bytes));
}

void Wires::Close(const StreamPtr& stream) {
  stream->closed = true;
  scheduler_.Wake(stream.get());
}

bool Wires::Receive(Stream& stream, google::protobuf::MessageLite& request) {
  scheduler_.Await(&stream, [&] {
    return !stream.requests.empty() ||
           (stream.to_server.empty() && (stream.closed || stream.broken));
  });
  if (stream.requests.empty()) return false;
  if (!request.ParseFromString(stream.requests.front()))
    scheduler_.Fail("a request is of another type than its method's");
  stream.requests.pop_front();
  return true;
}

void Wires::Reply(const StreamPtr& stream, const google::protobuf::MessageLite& reply) {
  Transmit(stream, /*to_server=*/false, SerializeSorted(reply));
}

void Wires::Mend(const std::string& from, const std::string& to) {
  if (--cuts_[{from, to}] == 0) cuts_.erase({from, to});
}

void Wires::Transmit(const StreamPtr& stream, bool to_server,
                     std::variant<std::string, absl::Status> content) {
  if (stream->broken || (!to_server && stream->closed)) return;
  if (const std::string* bytes = std::get_if<std::string>(&content)) {
    ++messages_;
    bytes_ += bytes->size();
    scheduler_.Trace(HashBytes(AsBytes(*bytes)));
  }
  absl::Duration delay = scheduler_.Between(absl::Microseconds(50), absl::Microseconds(400));
  if (scheduler_.Chance(weather_.delay))
    delay += scheduler_.OfAnyScale(absl::Milliseconds(2), absl::Seconds(2));
  std::deque<Stream::Item>& items = to_server ? stream->to_server : stream->to_client;
  items.push_back({std::move(content), scheduler_.elapsed() + delay});
  if (items.size() == 1) Schedule(stream, to_server, delay);
}

void Wires::Schedule(const StreamPtr& stream, bool to_server, absl::Duration delay) {
  scheduler_.After(delay, [this, stream, to_server] {
    if (stream->broken) return;
    const std::deque<Stream::Item>& items = to_server ? stream->to_server : stream->to_client;
    if (IsCut(*stream, to_server)) {
      if (scheduler_.elapsed() - items.front().due > stream->patience)
        return Break(stream, absl::ZeroDuration());
      return Schedule(stream, to_server, kRetransmission);
    }
    if (scheduler_.Chance(weather_.drop))
      return Break(stream, scheduler_.OfAnyScale(absl::Milliseconds(1), absl::Seconds(3)));
    Deliver(stream, to_server);
    if (!items.empty()) Schedule(stream, to_server, items.front().due - scheduler_.elapsed());
  });
}

bool Wires::IsCut(const Stream& stream, bool to_server) const {
  const auto listener = cuts_.empty() ? listeners_.end() : listeners_.find(stream.address);
  if (listener == listeners_.end()) return false;
  const std::string& client = stream.client->host;
  const std::string& server = listener->second.process->host;
  return cuts_.contains(to_server ? std::pair(client, server) : std::pair(server, client));
}

void Wires::Deliver(const StreamPtr& stream, bool to_server) {
  std::deque<Stream::Item>& items = to_server ? stream->to_server : stream->to_client;
  auto content = std::move(items.front().content);
  items.pop_front();
  if (to_server) {
    stream->requests.push_back(std::get<std::string>(std::move(content)));
    if (stream->server == nullptr) Accept(stream);
    return scheduler_.Wake(stream.get());
  }
  if (std::string* reply = std::get_if<std::string>(&content)) {
    stream->replies.push_back(std::move(*reply));
  } else if (!stream->status) {
    stream->status = std::get<absl::Status>(content);
  }
  scheduler_.Wake(stream->client);
}

void Wires::Accept(const StreamPtr& stream) {
  const auto listener = listeners_.find(stream->address);
  if (listener == listeners_.end() || !listener->second.process->alive()) {
    // The rest of the stream must not reach a process that starts later.
    stream->server = stream->client;
    return Transmit(stream, /*to_server=*/false,
                    absl::UnavailableError("cannot connect: Connection refused"));
  }
  stream->server = listener->second.process;
  const auto place = served_.insert(served_.end(), stream);
  scheduler_.Spawn(*stream->server, [this, stream, place, &handler = listener->second.handler] {
    const absl::Status status = handler(stream);
    served_.erase(place);
    Transmit(stream, /*to_server=*/false, status);
  });
}

void Wires::Break(const StreamPtr& stream, absl::Duration unnoticed) {
  stream->broken = true;
  stream->to_server.clear();
  stream->to_client.clear();
  scheduler_.Wake(stream.get());
  scheduler_.After(unnoticed, [this, stream] {
    if (!stream->status) stream->status = absl::UnavailableError("the connection broke");
    scheduler_.Wake(stream->client);
  });
}

}  // namespace paramd::sim
