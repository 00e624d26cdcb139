#include "server/flags.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <map>
#include <set>
#include <sstream>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/limits.h"
#include "proto/status_macros.h"
#include "server/placing.h"
#include "server/store/memory.h"

namespace paramd {
namespace {

constexpr int kUsageError = 2;

// TOML or INI as people save it: with a byte-order mark, and keys in any case, with '_' for '-'.
class ConfigFile final : public CLI::ConfigTOML {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    const std::string text(std::istreambuf_iterator<char>(input), {});
    if (text.find('\0') != std::string::npos)
      throw CLI::ConfigError("the config file is not UTF-8 text");
    std::istringstream stripped{std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"))};
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(stripped);
    for (CLI::ConfigItem& item : items) {
      if (item.parents.size() == 1 && absl::EqualsIgnoreCase(item.parents[0], "paramd"))
        item.parents.clear();
      item.name = absl::StrReplaceAll(absl::AsciiStrToLower(item.name), {{"_", "-"}});
    }
    // These open and close a section.
    std::erase_if(
        items, [](const CLI::ConfigItem& item) { return item.name == "++" || item.name == "--"; });
    return items;
  }
};

// CLI11 knows the units, but takes only whole numbers in front of them.
std::string ToBytes(std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit = "1" + text.substr(digits);
  double number = 0;
  double unit_bytes = 0;
  if (!absl::SimpleAtod(text.substr(0, digits), &number) ||
      !CLI::AsSizeValue(/*kb_is_1000=*/true)(unit).empty() ||
      !absl::SimpleAtod(unit, &unit_bytes) || number * unit_bytes >= 0x1p63) {
    return Quoted(text) + " is not a size such as 512MiB or 1.5GiB";
  }
  text = absl::StrCat(static_cast<uint64_t>(number * unit_bytes));
  return {};
}

absl::Status ParseInterval(const std::string& text, absl::Duration& interval) {
  const std::string plain = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{" ", ""}});
  if (absl::ParseDuration(plain, &interval) && interval >= absl::ZeroDuration())
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--snapshot-interval is ", Quoted(text),
                   "; write a time such as 30s, 5m or 1h30m, or 0 for none"));
}

absl::Status ParseQuotas(const std::vector<std::string>& given, MemoryBudget::Quotas& quotas) {
  for (const std::string& text : given) {
    std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('=', 1));
    auto& [job, size] = parts;
    absl::StripAsciiWhitespace(&job);
    absl::StripAsciiWhitespace(&size);
    if ((job != "*" && !CheckPlainName("job", job).ok()) || !ToBytes(size).empty() ||
        !absl::SimpleAtoi(size, &quotas[job])) {
      return absl::InvalidArgumentError(
          absl::StrCat("--quota is ", Quoted(text),
                       "; write JOB=SIZE, such as ads=4GiB, or *=SIZE for every other job"));
    }
  }
  return absl::OkStatus();
}

void ShareOutMemory(uint64_t total, Settings& settings) {
  const uint64_t buffer = std::min(total / 16, uint64_t{256} << 20);
  settings.node.save_buffer_bytes = settings.server.message_bytes =
      std::max(buffer, uint64_t{1} << 20);
  const uint64_t with_overdraft = total - (2 * buffer);
  settings.node.max_memory_bytes =
      with_overdraft - (with_overdraft / (MemoryBudget::kOverdraftDivisor + 1));
}

}  // namespace

std::variant<Settings, int> ParseFlags(int argc, char** argv) {
  Settings settings;
  NodeOptions& node = settings.node;
  Places places;
  std::string credentials;
  std::string etcd_credentials;
  std::vector<std::string> quotas;
  std::string data_dir = "paramd-data";
  std::string backup_dir;
  std::string interval = absl::FormatDuration(node.snapshot_interval);
  uint64_t max_memory = AvailableMemory() / 8 * 7;

  CLI::App app("One shard of a parameter server. With no flags: a cluster of one shard.", "paramd");
  app.set_version_flag("--version",
                       absl::StrFormat("paramd %s (protocol %d)", kVersion, kProtocolVersion));
  app.config_formatter(std::make_shared<ConfigFile>());
  app.allow_config_extras(CLI::config_extras_mode::error);
  app.set_config("--config", "", "A TOML or INI file with any of these options")
      ->envname("PARAMD_CONFIG");
  const auto variable = [](const std::string& name) {
    return "PARAMD_" + absl::StrReplaceAll(absl::AsciiStrToUpper(name), {{"-", "_"}});
  };
  const auto option = [&](const std::string& name, auto& value, const std::string& type,
                          const std::string& help) {
    return app.add_option("--" + name, value, help)->envname(variable(name))->option_text(type);
  };
  const CLI::Validator size(ToBytes, "");
  const auto flag = [&](const std::string& name, bool& value, const std::string& help) {
    app.add_flag("--" + name, value, help)->envname(variable(name));
  };
  option("listen", places.listen, "HOST:PORT",
         "Beyond loopback it needs --credentials [127.0.0.1:7400]");
  option("advertise", places.advertise, "HOST:PORT",
         "Where others reach this process: its entry in --peers [--listen]");
  option("peers", places.peers, "A,B,C", "All shards, this one included, in the same order on each")
      ->delimiter(',');
  CLI::Option* const etcd = option("etcd", places.etcd, "A,B,C",
                                   "Join a pool through these etcd endpoints, with standbys")
                                ->delimiter(',')
                                ->excludes("--peers");
  option("shards", node.pool.shards, "N",
         "Of a new cluster in that pool; later, use paramctl resize")
      ->check(CLI::Range(uint32_t{1}, uint32_t{kMaxShards}))
      ->needs(etcd);
  option("etcd-prefix", settings.etcd.prefix, "KEY", "One for each cluster in an etcd [/paramd]")
      ->needs(etcd);
  option("etcd-credentials", etcd_credentials, "DIR",
         "For TLS to etcd: ca.crt, and perhaps tls.crt and tls.key")
      ->needs(etcd);
  option("machine", node.pool.host, "NAME",
         "A standby goes on another one, if it can [the host name]")
      ->needs(etcd);
  option("replace", places.replaces, "HOST:PORT",
         "Take the shard of this primary, which is gone for good and has no standby")
      ->needs(etcd);
  option("data-dir", data_dir, "DIR", "This shard's own directory [./paramd-data]");
  option("credentials", credentials, "DIR",
         "Certificates and tokens, as `paramctl credentials` makes them");
  flag("mutual-tls", settings.server.mutual_tls, "Every gRPC caller needs a certificate too");
  flag("insecure", places.insecure, "Allow addresses beyond loopback without TLS and tokens");
  option("http", places.http, "HOST:PORT", "Serve the status page, and /metrics");
  option("health", places.health, "HOST:PORT", "Serve gRPC health checks alone, without TLS");
  option("max-memory", max_memory, "SIZE",
         "For tensors and all buffers, such as 8GiB [7/8 of the machine or cgroup]")
      ->transform(size);
  option("quota", quotas, "JOB=SIZE,...",
         "The most memory for a job's tensors on this shard; * for every other job")
      ->delimiter(',');
  option("max-connections", settings.server.max_connections, "N",
         "A trainer takes two, and more for calls at once [4096]")
      ->check(CLI::Range(16, 16'384));
  option("snapshot-interval", interval, "TIME",
         "The least time between automatic snapshots, or 0 for none [5m]");
  option("snapshot-budget", node.snapshot_budget_bytes, "SIZE",
         "Disk for this shard's automatic snapshots [half of what is free]")
      ->transform(size);
  option("backup-dir", backup_dir, "DIR", "A mounted directory that gets a copy of every snapshot");
  option("log-level", settings.log_level, "LEVEL", "debug, info, warn or error [info]")
      ->transform(CLI::IsMember({"debug", "info", "warn", "error"}, CLI::ignore_case));
  option("log-format", settings.log_format, "FORMAT", "text or json [text]")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));
  app.footer(
      "Each option can also be set in the environment, as in PARAMD_DATA_DIR=/var/lib/paramd.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }

  const absl::StatusOr<Credentials> opened = Credentials::Open(credentials);
  node.credentials = settings.server.credentials = opened.value_or(Credentials());
  const absl::StatusOr<Credentials> for_etcd = Credentials::Open(etcd_credentials);
  settings.etcd.credentials = for_etcd.value_or(Credentials()).WithoutToken();
  absl::Status status = opened.status();
  status.Update(for_etcd.status());
  if (status.ok()) status = Place(places, settings);
  status.Update(ParseQuotas(quotas, node.quotas));
  status.Update(ParseInterval(interval, node.snapshot_interval));
  if (data_dir.empty()) status.Update(absl::InvalidArgumentError("--data-dir is empty"));
  if (max_memory < uint64_t{1} << 20) {
    status.Update(absl::InvalidArgumentError(absl::StrCat(
        "--max-memory is ", HumanBytes(max_memory), "; write it with its unit, such as 8GiB")));
  }
  if (!status.ok()) {
    std::cerr << "paramd: " << status.message() << "\n";
    return kUsageError;
  }
  node.data_dir = data_dir;
  node.backup_dir = backup_dir;
  node.remembered_trainers = settings.server.max_connections;
  ShareOutMemory(max_memory, settings);
  return settings;
}

}  // namespace paramd
