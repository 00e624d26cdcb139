#ifndef PARAMD_SERVER_ADDRESS_FLAGS_H_
#define PARAMD_SERVER_ADDRESS_FLAGS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/limits.h"
#include "server/flags.h"

namespace paramd {

// The addresses, as the operator has written them.
struct Places {
  std::string listen{kDefaultAddress};
  std::string advertise;
  std::vector<std::string> peers;
  std::vector<std::string> etcd;
  std::string replaces;
  std::string http;
  std::string health;
  bool insecure = false;
};

// Fills in the addresses and the shard's index. Refuses any address beyond loopback, unless the
// settings' credentials protect it or it is declared insecure.
absl::Status Place(const Places& places, Settings& settings);

}  // namespace paramd

#endif  // PARAMD_SERVER_ADDRESS_FLAGS_H_
