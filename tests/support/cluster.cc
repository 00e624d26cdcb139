#include "tests/support/cluster.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "proto/base/environment.h"
#include "proto/net/network.h"
#include "proto/net/socket.h"

namespace paramd::testing {

TemporaryDirectory::TemporaryDirectory()
    : path_(absl::StrCat(::testing::TempDir(), "paramd-",
                         absl::Hex(absl::Uniform<uint64_t>(absl::BitGen())))) {
  std::filesystem::create_directories(path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Process::Process(std::vector<std::string> arguments, const std::filesystem::path& log) {
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(),
                         [](std::string& argument) { return argument.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (!log.empty())
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                     O_WRONLY | O_CREAT | O_APPEND, 0666);
  const int error = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  Must(absl::ErrnoToStatus(error, "cannot start " + arguments[0]));
}

void Process::Signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

int Process::Wait() {
  int status = 0;
  if (pid_ != 0) waitpid(std::exchange(pid_, 0), &status, 0);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  const int signal = WTERMSIG(status);
  EXPECT_TRUE(signal == SIGKILL || signal == SIGTERM) << "a process crashed with signal " << signal;
  return -signal;
}

void Process::Kill() {
  Signal(SIGKILL);
  Wait();
}

void Process::Pause() const {
  Signal(SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Process::Resume() const { Signal(SIGCONT); }

Cluster::Cluster(int shards, std::vector<std::string> flags)
    : flags_(std::move(flags)), processes_(shards) {
  if (std::ranges::none_of(flags_, [](const std::string& flag) {
        return flag.starts_with("--snapshot-interval");
      })) {
    flags_.emplace_back("--snapshot-interval=0");
  }
  // A loopback address of its own, so that nothing can take a port while its shard is down.
  absl::BitGen random;
  const std::string host =
      absl::StrFormat("127.%d.%d.%d", absl::Uniform(random, 1, 255), absl::Uniform(random, 1, 255),
                      absl::Uniform(random, 1, 255));
  for (int shard = 0; shard < shards; ++shard)
    addresses_.push_back(absl::StrCat(host, ":", 17400 + shard));
  for (int shard = 0; shard < shards; ++shard) Start(shard);
  AwaitServing();
}

Cluster::~Cluster() {
  for (int shard = 0; shard < shards(); ++shard) {
    Kill(shard);
    if (!::testing::Test::HasFailure() && std::uncaught_exceptions() == 0) continue;
    const std::string log = Log(shard);
    std::cerr << "shard " << shard << ":\n"
              << log.substr(log.size() - std::min<size_t>(log.size(), 4000));
  }
}

std::filesystem::path Cluster::data_dir(int shard) const {
  return directory_ / absl::StrCat("shard-", shard);
}

std::string Cluster::Log(int shard) const {
  std::ifstream file(data_dir(shard).concat(".log"));
  return {std::istreambuf_iterator<char>(file), {}};
}

Client Cluster::Connect(ClientOptions options) const {
  if (options.transport == Transport::kAuto) options.transport = TestedTransport();
  if (!options.log) options.log = [](std::string_view /*line*/) {};
  return Must(Client::Connect(address(), std::move(options)));
}

std::vector<v1::ShardStatus> Cluster::Status() const {
  return Must(Admin::GetStatus(address(), {}));
}

void Cluster::AwaitServing() const {
  Await([&] {
    return std::ranges::count(Status(), v1::ShardStatus::SERVING, &v1::ShardStatus::state) ==
           shards();
  });
}

void Cluster::Start(int shard) {
  std::vector<std::string> arguments = {"server/paramd", "--listen=" + addresses_[shard],
                                        "--peers=" + absl::StrJoin(addresses_, ","),
                                        "--data-dir=" + data_dir(shard).string()};
  arguments.insert(arguments.end(), flags_.begin(), flags_.end());
  processes_[shard] = Process(std::move(arguments), data_dir(shard).concat(".log"));
  // Until it listens, it may not have taken over SIGTERM.
  Await([&] {
    return ConnectSocket(Must(Address::Parse(addresses_[shard])), Now() + absl::Seconds(1)).ok();
  });
}

void Cluster::Stop(int shard) {
  Signal(shard, SIGTERM);
  EXPECT_EQ(Wait(shard), 0);
}

std::vector<uint64_t> Cluster::Steps(const std::string& name) const {
  std::vector<uint64_t> steps;
  for (const std::string& shard : addresses_) {
    v1::DescribeRequest request;
    request.add_names(name);
    v1::DescribeResponse response;
    Await([&] {
      return Network::Grpc()
          .Dial(shard)
          ->Call("Paramd/Describe", request, Now() + absl::Seconds(10), response)
          .ok();
    });
    steps.push_back(response.tensors(0).step());
  }
  return steps;
}

Transport TestedTransport() { return static_cast<Transport>(Setting("PARAMD_TEST_TRANSPORT", 0)); }

int Setting(const char* name, int fallback) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  int value = 0;
  return text != nullptr && absl::SimpleAtoi(text, &value) ? value : fallback;
}

void Await(absl::FunctionRef<bool()> condition) {
  for (const absl::Time deadline = Now() + absl::Minutes(1); !condition();
       absl::SleepFor(absl::Milliseconds(2))) {
    if (Now() > deadline) throw std::runtime_error("the awaited condition stayed false");
  }
}

Floats Pulled(Client& client, const std::string& name) {
  Floats values(Layout(Must(client.Describe(name)).definition(), 1).elements);
  Must(client.Pull(name, values));
  return values;
}

Floats Pulled(Client& client, const std::string& name, Ids ids) {
  Floats values(ids.size() * Must(client.Describe(name)).definition().dim());
  Must(client.Pull(name, ids, values));
  return values;
}

std::vector<uint64_t> Sequence(size_t count, uint64_t first, uint64_t stride) {
  std::vector<uint64_t> ids(count);
  for (size_t i = 0; i < count; ++i) ids[i] = first + (i * stride);
  return ids;
}

void FlipByte(const std::filesystem::path& file) {
  const auto middle = static_cast<std::streamoff>(std::filesystem::file_size(file) / 2);
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(middle).get();
  stream.seekp(middle).put(static_cast<char>(byte ^ 1));
}

}  // namespace paramd::testing
