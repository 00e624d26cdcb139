#ifndef PARAMD_SERVER_FLAGS_H_
#define PARAMD_SERVER_FLAGS_H_

#include <string>
#include <variant>

#include "server/api/rpc/grpc_server.h"
#include "server/membership/etcd.h"
#include "server/runtime/options.h"

namespace paramd {

struct Settings {
  NodeOptions node;
  ServerOptions server;
  EtcdOptions etcd;
  // Of the whole process.
  uint64_t max_memory = 0;
  // Numeric, or empty for none.
  std::string http;
  // For the log. Empty for none.
  std::string config_file;
  std::string log_level = "info";
  std::string log_format = "text";
};

// Reads the flags, then the config file, then PARAMD_* variables, each filling in what is still
// unset. After --help, --version or a mistake, it prints what there is to say and returns an exit
// code.
std::variant<Settings, int> ParseFlags(int argc, char** argv);

}  // namespace paramd

#endif  // PARAMD_SERVER_FLAGS_H_
