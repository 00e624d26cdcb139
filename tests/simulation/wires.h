#ifndef PARAMD_TESTS_SIMULATION_WIRES_H_
#define PARAMD_TESTS_SIMULATION_WIRES_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"
#include "tests/simulation/scheduler.h"

namespace paramd::sim {

// One call: an ordered stream of messages each way, which the server ends with a status.
struct Stream {
  // What is on its way in one direction. A status is the last thing that a server sends.
  struct Item {
    std::variant<std::string, absl::Status> content;
    absl::Duration due;
  };

  std::string address;
  std::string method;
  // What the client had left until its deadline.
  absl::Duration timeout;
  Process* client = nullptr;
  // Null until the first request has arrived.
  Process* server = nullptr;

  // What has arrived.
  std::deque<std::string> requests;
  std::deque<std::string> replies;
  std::optional<absl::Status> status;
  // The client has gone. What it has sent still arrives, as it does from a socket's buffer.
  bool closed = false;

  std::deque<Item> to_server;
  std::deque<Item> to_client;
  bool broken = false;
  // For how long a partition can hold a message before the connection is given up.
  absl::Duration patience;
};
using StreamPtr = std::shared_ptr<Stream>;

// The network between all processes. It behaves as gRPC on TCP does: a stream delivers in order or
// breaks, and different streams overtake each other freely.
class Wires {
 public:
  // The chances for each message.
  struct Weather {
    double delay = 0;
    // The stream breaks, and the message is lost.
    double drop = 0;
    // A request arrives once more on a stream of its own, as one that a retry has overtaken does.
    double duplicate = 0;
  };

  // Serves a stream on a thread of its own, with Receive and Reply.
  using Handler = std::function<absl::Status(const StreamPtr&)>;

  explicit Wires(Scheduler& scheduler) : scheduler_(scheduler) {}

  Scheduler& scheduler() const { return scheduler_; }

  // Has the calling process answer at the address, in place of any before it.
  void Listen(const std::string& address, Handler handler);
  // Resets the connections to a process that has died.
  void Reset(const Process& server);

  // The client's side. A Wake for its process announces each reply and status.
  StreamPtr Open(const std::string& address, std::string_view method, absl::Time deadline);
  void Send(const StreamPtr& stream, const google::protobuf::MessageLite& request);
  void Close(const StreamPtr& stream);
  // Whether a call that this process has made of the method can still take effect.
  bool IsUnderWay(std::string_view method) const;

  // The server's side. Receive waits for a request, and is false if no more can come.
  bool Receive(Stream& stream, google::protobuf::MessageLite& request);
  void Reply(const StreamPtr& stream, const google::protobuf::MessageLite& reply);

  void set_weather(Weather weather) { weather_ = weather; }
  // Holds up what one host sends to another. Cuts can overlap, and each needs its own Mend.
  void Cut(const std::string& from, const std::string& to) { ++cuts_[{from, to}]; }
  void Mend(const std::string& from, const std::string& to);

  uint64_t messages() const { return messages_; }
  uint64_t bytes() const { return bytes_; }

 private:
  struct Listener {
    Process* process = nullptr;
    Handler handler;
  };

  void Transmit(const StreamPtr& stream, bool to_server,
                std::variant<std::string, absl::Status> content);
  // Delivers the first item of one direction when it is due, and then goes on to the next.
  void Schedule(const StreamPtr& stream, bool to_server, absl::Duration delay);
  void Deliver(const StreamPtr& stream, bool to_server);
  bool IsCut(const Stream& stream, bool to_server) const;
  void Accept(const StreamPtr& stream);
  void Break(const StreamPtr& stream, absl::Duration unnoticed);

  Scheduler& scheduler_;
  std::map<std::string, Listener> listeners_;
  // Those whose handler is running.
  std::list<StreamPtr> served_;
  std::vector<std::weak_ptr<Stream>> opened_;
  Weather weather_;
  std::map<std::pair<std::string, std::string>, int> cuts_;
  uint64_t messages_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace paramd::sim

#endif  // PARAMD_TESTS_SIMULATION_WIRES_H_
