#ifndef PARAMD_SERVER_JOB_REPLICATION_H_
#define PARAMD_SERVER_JOB_REPLICATION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/job/job_core.h"
#include "server/log/change_log.h"
#include "server/store/tensor.h"

namespace paramd {

// A job's copies elsewhere: it starts its sinks off, and replays what another shard's sink sends.
// Thread-safe.
class Replication {
 public:
  explicit Replication(JobCore& core) : core_(core) {}

  // The job without its pages.
  v1::StreamHeader Export() { return Export(nullptr); }

  // From now on the sink gets each change. A standby first gets all but the stored pages.
  void Attach(const std::shared_ptr<LogSink>& sink);

  // How far the copy of one tensor has got. It follows the tensor through its alterations.
  struct PageCursor {
    std::string name;
    uint64_t origin = 0;
    uint64_t generation = 0;
    Tensor::Cursor position;
  };
  // Sends the next stored page, between two changes. False once the tensor has no more.
  bool SendPage(LogSink& sink, PageCursor& cursor);
  // Sends the gradients that rounds have buffered.
  void SendOpenRounds(LogSink& sink);

  // Does what another shard has done, and passes it on to this one's standby. A standby
  // `may_overdraw` its memory, because its pages can be less full than its primary's.
  absl::Status Replay(const v1::Event& event, bool may_overdraw);

 private:
  struct Buffered;

  v1::StreamHeader Export(std::vector<Buffered>* buffered);
  void SendBuffered(LogSink& sink, const std::vector<Buffered>& buffered);
  void Import(const v1::StreamHeader& state);
  absl::Status ReplayData(uint64_t generation, const v1::Event& event, bool may_overdraw);

  JobCore& core_;
};

}  // namespace paramd

#endif  // PARAMD_SERVER_JOB_REPLICATION_H_
