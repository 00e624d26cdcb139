// Real paramd processes on loopback.

#ifndef PARAMD_TESTS_SUPPORT_CLUSTER_H_
#define PARAMD_TESTS_SUPPORT_CLUSTER_H_

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/admin.h"
#include "client/client.h"
#include "tests/support/matchers.h"

namespace paramd::testing {

// A directory that is deleted with this object.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

// A child process, which is killed with this object.
class Process {
 public:
  Process() = default;
  // Its standard error is appended to `log`, unless that is empty.
  explicit Process(std::vector<std::string> arguments, const std::filesystem::path& log = {});
  Process(Process&& other) noexcept : pid_(std::exchange(other.pid_, 0)) {}
  Process& operator=(Process&& other) noexcept {
    std::swap(pid_, other.pid_);
    return *this;
  }
  ~Process() { Kill(); }

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // Returns the exit code, or the negated number of the signal that ended it. A signal that tests
  // do not send is a crash, which fails the test.
  int Wait();
  void Kill();
  // Returns once the process is stopped.
  void Pause() const;
  void Resume() const;

 private:
  pid_t pid_ = 0;
};

class Cluster {
 public:
  // Returns once every shard serves. No automatic snapshots are taken unless `flags` ask for them.
  explicit Cluster(int shards, std::vector<std::string> flags = {});
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  // Kills the shards, and prints the end of their logs if the test has failed.
  ~Cluster();

  int shards() const { return static_cast<int>(addresses_.size()); }
  const std::string& address(int shard = 0) const { return addresses_[shard]; }
  pid_t pid(int shard) const { return processes_[shard].pid(); }
  std::filesystem::path data_dir(int shard) const;
  std::string Log(int shard) const;

  Client Connect(ClientOptions options = {}) const;
  std::vector<v1::ShardStatus> Status() const;
  void AwaitServing() const;
  // The step count that each shard has for a tensor.
  std::vector<uint64_t> Steps(const std::string& name) const;

  void Start(int shard);
  void Signal(int shard, int signal) const { processes_[shard].Signal(signal); }
  int Wait(int shard) { return processes_[shard].Wait(); }
  // SIGTERM, and expects exit code 0.
  void Stop(int shard);
  void Kill(int shard) { processes_[shard].Kill(); }
  void Pause(int shard) const { processes_[shard].Pause(); }
  void Resume(int shard) const { processes_[shard].Resume(); }

 private:
  TemporaryDirectory directory_;
  std::vector<std::string> flags_;
  std::vector<std::string> addresses_;
  std::vector<Process> processes_;
};

// A number from the environment, which makes a soak longer, or different.
int Setting(const char* name, int fallback);

// What Cluster::Connect uses by default. tests/cluster/BUILD runs the fault tests on each.
Transport TestedTransport();

// Polls for up to a minute, and throws if it stays false.
void Await(absl::FunctionRef<bool()> condition);

// All weights of a float32 parameter, or some rows of a table.
Floats Pulled(Client& client, const std::string& name);
Floats Pulled(Client& client, const std::string& name, Ids ids);

std::vector<uint64_t> Sequence(size_t count, uint64_t first = 0, uint64_t stride = 1);

// Changes one byte in the middle of a file.
void FlipByte(const std::filesystem::path& file);

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_CLUSTER_H_
