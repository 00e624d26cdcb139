// Passes a job's changes on, in the order in which they are made.

#ifndef PARAMD_SERVER_LOG_CHANGE_LOG_H_
#define PARAMD_SERVER_LOG_CHANGE_LOG_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "proto/peer.pb.h"
#include "server/store/tensor.h"

namespace paramd {

// Where changes go. A standby gets all of them, and a shard that is to take slots over gets those
// of the weights in these slots. Thread-safe.
class LogSink {
 public:
  explicit LogSink(std::optional<SlotSet> slots) : slots_(slots) {}
  virtual ~LogSink() = default;

  // Nothing for a standby.
  const std::optional<SlotSet>& slots() const { return slots_; }

  // It never waits.
  virtual void Append(v1::Event event) = 0;
  // Waits while too much has yet to be sent.
  virtual void AwaitRoom() = 0;
  virtual bool closed() const = 0;

 private:
  const std::optional<SlotSet> slots_;
};

// One change to some weights.
struct Write {
  uint64_t generation;
  Tensor& tensor;
  const Change& change;
  // What the step of a gradient was prepared from.
  const StepParams& params;
  Selection selection;
  absl::Span<const Bytes> segments;
};

void SaveStepParams(const StepParams& params, v1::TrainerProgress::StepParams& saved);
StepParams LoadStepParams(const v1::TrainerProgress::StepParams& saved, uint64_t samples);

// An event with a copy of a page.
v1::Event PageEvent(uint64_t generation, uint32_t block, Bytes page, v1::Event::Page::Kind kind);

class ChangeLog {
 public:
  // Lasts for one change, which a standby takes whole or not at all. While there is a sink, changes
  // are made one at a time. Take it before the job's lock.
  class Transaction {
   public:
    explicit Transaction(ChangeLog& log, bool alone = false);
    Transaction(const Transaction&) = delete;
    Transaction& operator=(const Transaction&) = delete;
    ~Transaction() { End(); }
    void End();

   private:
    ChangeLog* log_;
    bool alone_;
  };

  explicit ChangeLog(const std::string& job) : job_(job) {}

  // All that follows needs a transaction, and this one a transaction alone.
  void Attach(std::shared_ptr<LogSink> sink);

  bool has_standby() const { return standby_ != nullptr; }
  // Tells the standby, if there is one, of the event that `fill` describes.
  void Append(absl::FunctionRef<void(v1::Event&)> fill);
  // Tells the shards that gain slots that a tensor's step count goes back from `steps`.
  void AppendRewind(uint64_t generation, uint64_t steps);
  // Sends to one sink, once it has room. It must not be called under the job's lock.
  void Send(LogSink& sink, v1::Event event);
  void SendToStandby(v1::Event event) { Send(*standby_, std::move(event)); }

  // As Tensor::Apply. Several threads of one transaction can call it at once.
  uint64_t Apply(Write write, std::byte* copy);

 private:
  void SendWrite(LogSink& sink, const Write& write, absl::Span<const uint8_t> skipped);

  const std::string& job_;
  Mutex order_;
  std::vector<std::shared_ptr<LogSink>> sinks_;
  LogSink* standby_ = nullptr;
  // The standby has had events since the last commit.
  std::atomic<bool> uncommitted_ = false;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_LOG_CHANGE_LOG_H_
