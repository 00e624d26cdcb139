// The daemon's config file: the part of TOML and of INI that a list of flags needs.
//
//   [paramd]                        # A heading is optional.
//   Max_Memory = 1 GiB              ; Letter case, '_' for '-' and quotes make no difference.
//   peers = ["a:7400", "b:7400"]    # A list can span lines.
//
// Neither a TOML nor an INI library reads both, and CLI11's reader passes over lines that it does
// not understand.

#ifndef PARAMD_SERVER_CONFIG_FILE_H_
#define PARAMD_SERVER_CONFIG_FILE_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd {

struct ConfigEntry {
  int line = 0;
  // As the flag is spelled, without its dashes in front.
  std::string name;
  // One, unless the file has a list. None for a name that stands alone.
  std::vector<std::string> values;
};

// `text` has been through NormalizeText. Every line is understood, or named in the error.
absl::StatusOr<std::vector<ConfigEntry>> ParseConfigFile(std::string_view text);

}  // namespace paramd

#endif  // PARAMD_SERVER_CONFIG_FILE_H_
