#include "server/flags.h"

#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "proto/base/machine.h"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/limits.h"
#include "server/address_flags.h"
#include "server/flag_set.h"
#include "server/memory_shares.h"
#include "server/store/memory.h"

namespace paramd {
namespace {

constexpr int kUsageError = 2;

// The flags that take further work once all are known.
struct Given {
  Places places;
  std::string credentials;
  std::string etcd_credentials;
  std::vector<std::string> quotas;
  std::string data_dir = "paramd-data";
  std::string backup_dir;
};

auto OneOf(std::vector<std::string> words) {
  return [words = std::move(words)](std::string_view text) -> absl::StatusOr<std::string> {
    std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
    if (std::ranges::count(words, word) > 0) return word;
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(text), " is none of ", absl::StrJoin(words, ", ")));
  };
}

absl::Status ParseQuotas(const std::vector<std::string>& given, MemoryBudget::Quotas& quotas) {
  for (const std::string& text : given) {
    std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
    auto& [job, size] = parts;
    absl::StripAsciiWhitespace(&job);
    const absl::StatusOr<uint64_t> bytes = ParseSize(size);
    if ((job != "*" && !CheckPlainName("job", job).ok()) || !bytes.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--quota is ", Quoted(text),
                       "; write JOB=SIZE, such as ads=1.5GiB, or *=SIZE for every other job. A "
                       "comma separates two quotas"));
    }
    if (!quotas.emplace(job, *bytes).second)
      return absl::InvalidArgumentError(absl::StrCat("--quota names ", Quoted(job), " twice"));
  }
  return absl::OkStatus();
}

void Declare(FlagSet& flags, Given& given, Settings& settings) {
  Places& places = given.places;
  NodeOptions& node = settings.node;
  flags.Add("listen", "HOST:PORT", "Beyond loopback it needs --credentials [127.0.0.1:7400]",
            Into(places.listen));
  flags.Add("advertise", "HOST:PORT",
            "Where others reach this process: its entry in --peers [--listen]",
            Into(places.advertise));
  flags.AddList("peers", "A,B,C", "All shards, this one included, in the same order on each", ", ",
                places.peers);
  flags.AddList("etcd", "A,B,C", "Join a pool through these etcd endpoints, with standbys", ", ",
                places.etcd);
  flags.Add("shards", "N", "Of a new cluster in that pool; later, use paramctl resize",
            Into(node.pool.shards, WholeNumber(1, kMaxShards)));
  flags.Add("etcd-prefix", "KEY", "One for each cluster in an etcd [/paramd]",
            Into(settings.etcd.prefix));
  flags.Add("etcd-credentials", "DIR", "For TLS to etcd: ca.crt, and perhaps tls.crt and tls.key",
            Into(given.etcd_credentials));
  flags.Add("machine", "NAME", "A standby goes on another one, if it can [the host name]",
            Into(node.pool.host));
  flags.Add("replace", "HOST:PORT",
            "Take the shard of this primary, which is gone for good and has no standby",
            Into(places.replaces));
  flags.Add("data-dir", "DIR", "This shard's own directory [./paramd-data]", Into(given.data_dir));
  flags.Add("credentials", "DIR", "Certificates and tokens, as `paramctl credentials` makes them",
            Into(given.credentials));
  flags.AddSwitch("mutual-tls", "Every gRPC caller needs a certificate too",
                  settings.server.mutual_tls);
  flags.AddSwitch("insecure", "Allow addresses beyond loopback without TLS and tokens",
                  places.insecure);
  flags.Add("http", "HOST:PORT", "Serve the status page, and /metrics", Into(places.http));
  flags.Add("health", "HOST:PORT", "Serve gRPC health checks alone, without TLS",
            Into(places.health));
  flags.Add("max-memory", "SIZE",
            "For the whole process, such as 8GiB [7/8 of the machine or cgroup]",
            Into(settings.max_memory, ParseSize));
  flags.AddList("quota", "JOB=SIZE,...",
                "The most memory for a job's tensors on this shard; * for every other job", ",",
                given.quotas);
  flags.Add("max-connections", "N",
            "A trainer takes two, and more for calls at once [4096, or 2 for each MiB of memory]",
            Into(settings.server.max_connections, WholeNumber(16, 16'384)));
  flags.Add("snapshot-interval", "TIME",
            "The least time between automatic snapshots, or 0 for none [5m]",
            Into(node.snapshot_interval, ParseTime));
  flags.Add("snapshot-budget", "SIZE",
            "Disk for this shard's automatic snapshots [half of what is free]",
            Into(node.snapshot_budget_bytes, ParseSize));
  flags.Add("backup-dir", "DIR", "A mounted directory that gets a copy of every snapshot",
            Into(given.backup_dir));
  flags.Add("disk-timeout", "TIME", "A disk hangs once a call on it has taken this long [20s]",
            Into(node.disk_timeout, ParseTime));
  flags.Add("log-level", "LEVEL", "debug, info, warn or error [info]",
            Into(settings.log_level, OneOf({"debug", "info", "warn", "error"})));
  flags.Add("log-format", "FORMAT", "text or json [text]",
            Into(settings.log_format, OneOf({"text", "json"})));
}

absl::Status CheckCombination(const FlagSet& flags, const Given& given) {
  const bool pooled = !given.places.etcd.empty();
  if (pooled && !given.places.peers.empty())
    return absl::InvalidArgumentError("--etcd excludes --peers");
  for (const char* name : {"shards", "etcd-prefix", "etcd-credentials", "machine", "replace"}) {
    if (!pooled && flags.IsGiven(name))
      return absl::InvalidArgumentError(absl::StrCat("--", name, " requires --etcd"));
  }
  // An unset shell variable must not turn a member of a cluster into a cluster of its own.
  if (!pooled && given.places.peers.empty() && (flags.IsGiven("etcd") || flags.IsGiven("peers")))
    return absl::InvalidArgumentError(flags.IsGiven("etcd") ? "--etcd is empty"
                                                            : "--peers is empty");
  if (given.data_dir.empty()) return absl::InvalidArgumentError("--data-dir is empty");
  return absl::OkStatus();
}

absl::Status Complete(FlagSet& flags, const Given& given, Settings& settings) {
  RETURN_IF_ERROR(flags.Apply());
  RETURN_IF_ERROR(CheckCombination(flags, given));
  NodeOptions& node = settings.node;
  ASSIGN_OR_RETURN(node.credentials, Credentials::Open(given.credentials));
  settings.server.credentials = node.credentials;
  ASSIGN_OR_RETURN(const Credentials for_etcd, Credentials::Open(given.etcd_credentials));
  settings.etcd.credentials = for_etcd.WithoutToken();
  RETURN_IF_ERROR(Place(given.places, settings));
  RETURN_IF_ERROR(ParseQuotas(given.quotas, node.quotas));
  if (settings.max_memory < kLeastMaxMemory) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--max-memory is ", HumanBytes(settings.max_memory), ", and the process needs ",
        HumanBytes(kLeastMaxMemory), " at least; write it with its unit, such as 8GiB"));
  }
  if (node.disk_timeout < absl::Seconds(1) || node.disk_timeout > absl::Hours(1))
    return absl::InvalidArgumentError("--disk-timeout must be from 1s to 1h");
  node.data_dir = given.data_dir;
  node.backup_dir = given.backup_dir;
  node.remembered_trainers = settings.server.max_connections;
  if (!flags.IsGiven("max-connections"))
    settings.server.max_connections = DefaultMaxConnections(settings.max_memory);
  ShareOutMemory(settings);
  settings.config_file = flags.config_file().value_or("");
  return absl::OkStatus();
}

}  // namespace

std::variant<Settings, int> ParseFlags(int argc, char** argv) {
  CLI::App app("One shard of a parameter server. With no flags: a cluster of one shard.", "paramd");
  app.set_version_flag("--version",
                       absl::StrFormat("paramd %s (protocol %d)", kVersion, kProtocolVersion));
  app.footer(
      "Each option can also be set in the environment, as in PARAMD_DATA_DIR=/var/lib/paramd.");
  Settings settings;
  settings.max_memory = UsableMemory() / 8 * 7;
  Given given;
  FlagSet flags(app);
  Declare(flags, given, settings);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  const absl::Status status = Complete(flags, given, settings);
  if (status.ok()) return settings;
  std::cerr << "paramd: " << status.message() << "\n";
  return kUsageError;
}

}  // namespace paramd
