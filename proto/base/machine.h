// What the machine, and the control groups that the process is in, let it use.

#ifndef PARAMD_PROTO_BASE_MACHINE_H_
#define PARAMD_PROTO_BASE_MACHINE_H_

#include <cstdint>
#include <filesystem>

namespace paramd {

// Both versions of control groups count, with every group above the process's own. Tests give a
// `root` that holds made-up /proc and /sys files.
uint64_t UsableMemory(const std::filesystem::path& root = "/");
int UsableCores(const std::filesystem::path& root = "/");

// How many threads it pays to give work that streams through memory or a file.
int WorkerThreads();

}  // namespace paramd

#endif  // PARAMD_PROTO_BASE_MACHINE_H_
