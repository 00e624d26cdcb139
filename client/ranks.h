// What a layer such as paramd.torch needs to make the ranks of a run behave as one program.

#ifndef PARAMD_CLIENT_RANKS_H_
#define PARAMD_CLIENT_RANKS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <optional>
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/client.h"

namespace paramd {

class Ranks {
 public:
  // The client must outlive this object.
  explicit Ranks(Client& client) : client_(client) {}

  // Says that this process trains these tensors, until Leave or the client's end. Returns all that
  // do, this one included. `id` is a random number. Attendee describes the other arguments.
  absl::StatusOr<std::vector<v1::Attendee>> Attend(uint64_t id, const std::string& run,
                                                   absl::Span<const std::string> tensors,
                                                   bool ready);
  absl::Status Leave(uint64_t id);

  // For a launcher: the process with this ClientOptions::name has died, so nobody need wait for it.
  absl::Status ReportDead(const std::string& name);

  // Returns those of the `edited` tensors that no lower rank has claimed on the same `occasion`,
  // for this trainer to assign before its next push. Returns nothing if it is no member of the
  // rounds of `round_of`, which may then have gone on without it.
  absl::StatusOr<std::optional<std::vector<std::string>>> ClaimEdits(
      const std::string& round_of, absl::Span<const std::string> edited, uint64_t occasion);

  // The newest record that each rank has left with a tensor.
  absl::StatusOr<std::map<uint32_t, std::string>> Records(const std::string& name);
  // Replaces this rank's, without a step.
  absl::Status SetRecord(std::string name, std::string record);

 private:
  Client& client_;
};

}  // namespace paramd

#endif  // PARAMD_CLIENT_RANKS_H_
