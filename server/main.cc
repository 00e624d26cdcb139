#include <fcntl.h>
#include <sys/file.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <new>

#include "absl/strings/str_cat.h"
#include "proto/base/descriptor.h"
#include "proto/limits.h"
#include "server/api/http/http_server.h"
#include "server/api/node.h"
#include "server/api/rpc/grpc_server.h"
#include "server/flags.h"
#include "server/logging.h"
#include "server/memory_shares.h"
#include "server/runtime/credential_files.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

// The lock ends with the process, however that ends.
absl::StatusOr<Descriptor> LockDirectory(const Path& directory) {
  RETURN_IF_ERROR(MakeDirectories(FileSystem::Local(), directory));
  Descriptor lock(open((directory / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK)
    return absl::ErrnoToStatus(errno, "cannot lock the data directory " + directory.string());
  return absl::FailedPreconditionError(
      absl::StrCat("the data directory ", directory.string(),
                   " is in use by another paramd; give each its own --data-dir"));
}

// Call it before any thread starts, so that all inherit the mask and sigwait gets the signal.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT}) sigaddset(&signals, signal);
  // These would kill the process, and schedulers send them ahead of a preemption. One that is
  // ignored, as SIGHUP is under nohup, stays so: to block it would have it delivered after all.
  for (const int signal : {SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU, SIGPWR}) {
    struct sigaction inherited{};
    sigaction(signal, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // A closed log pipe, or a limit on file size, is an error like any other.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) (void)std::signal(ignored, SIG_IGN);
  return signals;
}

// Returns only if the daemon cannot start.
absl::Status Serve(Settings settings, const sigset_t& stop_signals) {
  const auto check_log = StartLogging(settings.log_level, settings.log_format == "json");
  Runtime runtime(settings.node, FileSystem::Local());
  const Credentials::Reader reader = MakeCredentialReader(runtime.problems);
  for (Credentials* credentials : {&settings.node.credentials, &settings.etcd.credentials})
    credentials->set_reader(reader);

  ASSIGN_OR_RETURN(const Descriptor lock,
                   runtime.data.calls().Run("a lock", [directory = settings.node.data_dir] {
                     return LockDirectory(directory);
                   }));
  Network& network = Network::Grpc();
  const std::unique_ptr<MetadataStore> store =
      settings.node.pooled() ? MakeEtcdMetadataStore(settings.etcd, network) : nullptr;
  ASSIGN_OR_RETURN(const std::unique_ptr<Node> node,
                   Node::Open(settings.node, runtime, network, store.get()));
  ASSIGN_OR_RETURN(GrpcServer* const server, GrpcServer::Listen(settings.server, *node));
  if (!settings.http.empty()) {
    if (const absl::Status status = ServeHttp(settings.http, settings.node.credentials, *node);
        !status.ok()) {
      // The server's threads use the node.
      spdlog::critical("{}", status.message());
      std::quick_exit(1);
    }
  }
  spdlog::info("paramd {} listening on {}, with its data in {}{}", kVersion,
               settings.server.address, settings.node.data_dir.string(),
               settings.config_file.empty() ? "" : ", configured by " + settings.config_file);
  node->Start([&](bool healthy) { server->SetHealthy(healthy); });

  const timespec period = absl::ToTimespec(settings.node.disk_timeout / 10);
  while (sigtimedwait(&stop_signals, nullptr, &period) < 0) {
    runtime.problems.Set(v1::Problem::LOG, check_log());
    TrimNearLimit(settings.max_memory);
  }
  spdlog::info("stopping");
  const absl::Status saved = node->Stop();
  if (saved.ok()) {
    spdlog::info("stopped");
  } else {
    spdlog::critical("cannot save the state, so the next start counts as a crash: {}",
                     saved.message());
  }
  // All is on disk. A shutdown of the server would only have gRPC log an error in every trainer.
  std::quick_exit(saved.ok() ? 0 : 1);
}

}  // namespace
}  // namespace paramd

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const std::variant<paramd::Settings, int> parsed = paramd::ParseFlags(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  const auto& settings = std::get<paramd::Settings>(parsed);
  // gRPC would swallow a bad_alloc, and leave a push half applied in a shard that goes on serving.
  std::set_new_handler([] {
    (void)std::fputs("paramd: the system is out of memory; lower --max-memory\n", stderr);
    std::abort();
  });

  paramd::TuneAllocator(settings.max_memory);

  spdlog::critical("{}", paramd::Serve(settings, paramd::BlockStopSignals()).message());
  return 1;
}
