#include <iostream>
#include <optional>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/log/initialize.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "client/ctl/command_line.h"
#include "client/ctl/commands.h"
#include "proto/base/messages.h"

namespace paramd::ctl {
namespace {

constexpr int kUsageError = 2;
constexpr int kNeedsAttention = 10;

constexpr const char* kExitCodes = R"(Exit codes:
  0 done           2 bad argument   4 not found   6 lost or damaged data   8 out of memory or disk
  1 other failure  3 not serving    5 conflict    7 not confirmed          9 not allowed
  10 status: every shard serves, but something is stuck or failing)";

int ExitCode(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk:
      return 0;
    case absl::StatusCode::kInvalidArgument:
      return kUsageError;
    case absl::StatusCode::kUnavailable:
    case absl::StatusCode::kDeadlineExceeded:
      return 3;
    case absl::StatusCode::kNotFound:
      return 4;
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kAborted:
      return 5;
    case absl::StatusCode::kDataLoss:
      return 6;
    case absl::StatusCode::kCancelled:
      return 7;
    case absl::StatusCode::kResourceExhausted:
      return 8;
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return 9;
    default:
      return 1;
  }
}

using Command = absl::Status (*)(Context&);

void AddVerbs(CLI::App& app, Context& context, Command& chosen) {
  const auto verb = [&](CLI::App& parent, const char* name, Command command,
                        const char* help) -> CLI::App& {
    return *parent.add_subcommand(name, help)->callback([&chosen, command] { chosen = command; });
  };
  const auto named = [&](CLI::App& sub) -> CLI::App& {
    sub.add_option("NAME", context.name)->required();
    return sub;
  };
  const auto sourced = [&](CLI::App& sub) -> CLI::App& {
    sub.add_option("NAME", context.name, "A snapshot on the shards");
    sub.add_option("--from", context.path, "A snapshot's directory on this machine")
        ->option_text("DIR");
    return sub;
  };

  const auto with_ids = [&](CLI::App& sub, const char* help) {
    const auto parse = [&context](const std::vector<std::string>& ids) {
      for (const std::string& id : ids)
        context.ids.push_back(ParseOption("--ids", id, WholeNumber(0, UINT64_MAX)));
    };
    return sub.add_option_function<std::vector<std::string>>("--ids", parse, help)
        ->delimiter(',')
        ->option_text("A,B,C");
  };

  // An unset shell variable must not turn into "everything", or "nowhere".
  const CLI::Validator not_empty(
      [](const std::string& text) { return text.empty() ? "it is empty" : ""; }, "");

  verb(app, "status", ShowStatus,
       "Show the shards, the trainers, the newest snapshot and any loss");
  verb(app, "ls", ListTensors, "List the parameters and tables");
  named(verb(app, "show", ShowTensor, "Show a tensor's definition and counts"));
  CLI::App& get = named(verb(app, "get", GetValues, "Print a tensor's weights"));
  with_ids(get, "The rows of a table");
  AddOption(get, "--missing", context.missing, ParseReal, "Print this for an id without a row")
      ->option_text("VALUE");
  with_ids(named(verb(app, "contains", ShowPresence, "Say which ids have a row")), "")->required();
  named(verb(app, "scan", ScanRows, "Print a line with each stored row of a table, after its id"))
      .add_flag("--state", context.with_state, "Its optimizer state follows its weights");
  CLI::App& load = named(verb(app, "load", LoadRows, "Assign rows from lines as scan prints them"));
  load.add_option("FILE", context.path)->required();
  AddOption(load, "--step", context.step, WholeNumber(0, UINT64_MAX),
            "The lines have optimizer state too, as of this step")
      ->option_text("N");
  CLI::App& remove = verb(app, "rm", RemoveTensors, "Remove tensors, or rows of a table");
  remove.add_option("NAME", context.names);
  with_ids(remove, "Only these rows")
      ->excludes(remove.add_flag("--all", context.all,
                                 "All of the job's, to start afresh. Its snapshots stay."));
  CLI::App& set = named(verb(app, "set", SetDefinition,
                             "Change how a tensor trains, on all shards at the same step"));
  AddOption(set, "--lr", context.lr, ParseReal, "It replaces the optimizer's rate and schedule")
      ->option_text("RATE");
  set.add_option("--optimizer", context.optimizer, "Such as 'adam { lr: 3e-4 }'")
      ->check(not_empty)
      ->option_text("CONFIG");
  set.add_option("--mode", context.mode, "async, sync, or such as 'kind: BOUNDED staleness: 2'")
      ->check(not_empty)
      ->option_text("MODE");
  AddOption(set, "--expire-after", context.expire_after, WholeNumber(0, UINT64_MAX),
            "Steps after which an unwritten row goes, or 0 for never")
      ->option_text("N");
  verb(app, "digest", ShowDigest, "Print one hash of all weights, optimizer state and step counts");
  AddOption(
      verb(app, "resize", Resize, "Change the number of shards while training goes on; needs etcd"),
      "N", context.shards, WholeNumber(1, kMaxShards))
      ->required();
  verb(app, "export", Export, "Write the weights as safetensors")
      .add_option("FILE", context.path)
      ->required();
  CLI::App& import =
      verb(app, "import", Import,
           "Assign or create tensors from a safetensors file, or an index of several");
  import.add_option("FILE", context.path)->required();
  import.add_option("--optimizer", context.optimizer,
                    "For new tensors, such as 'adam { lr: 3e-4 }' [sgd]");

  CLI::App& credentials = verb(app, "credentials", MakeCredentials,
                               "Make or renew certificates and tokens; needs no cluster");
  credentials.add_option("DIR", context.path)->required()->check(not_empty);
  credentials
      .add_option("--hosts", context.hosts, "The shards' names and IP addresses, beside loopback")
      ->delimiter(',')
      ->option_text("A,B,C");
  credentials
      .add_option("--jobs", context.jobs, "Each gets a reader, a trainer and an operator [default]")
      ->delimiter(',')
      ->option_text("A,B,C");
  AddOption(credentials, "--days", context.days, WholeNumber(1, 3650),
            "How long the certificates last [365]")
      ->option_text("N");

  CLI::App& snapshot =
      *app.add_subcommand("snapshot", "Save, list, verify, copy, remove and restore snapshots");
  snapshot.require_subcommand(1);
  CLI::App& save =
      named(verb(snapshot, "save", SaveSnapshot, "Save the job while training goes on"));
  save.add_flag("--replace", context.replace, "Take the place of a snapshot of that name");
  save.add_option("--to", context.path, "Also copy it to a directory on this machine")
      ->check(not_empty)
      ->option_text("DIR");
  named(verb(snapshot, "copy", CopySnapshot, "Copy a snapshot to this machine"))
      .add_option("--to", context.path, "The directory")
      ->required()
      ->option_text("DIR");
  verb(snapshot, "list", ListSnapshots, "List the job's snapshots, oldest first").alias("ls");
  sourced(verb(snapshot, "verify", VerifySnapshot, "Check every byte; --from needs no cluster"));
  named(verb(snapshot, "rm", RemoveSnapshot, "Remove a snapshot and its backup"));
  CLI::App& restore =
      sourced(verb(snapshot, "restore", RestoreSnapshot, "Replace the job's state"));
  restore.add_option("--only", context.restore.prefix, "Only names that start with this")
      ->check(not_empty)
      ->option_text("PREFIX");
  AddOption(restore, "--shard", context.restore.shard, WholeNumber(0, kMaxShards - 1),
            "Only this shard")
      ->option_text("N");
}

int Main(int argc, char** argv) {
  Context context;
  Command chosen = nullptr;
  std::optional<absl::Duration> timeout;
  CLI::App app("Operates a paramd cluster.", "paramctl");
  app.set_version_flag("--version", absl::StrCat("paramctl ", kVersion));
  app.add_option("--endpoint", context.endpoint,
                 "Any process, or several with commas [127.0.0.1:7400]")
      ->envname("PARAMD_ENDPOINT")
      ->option_text("HOST:PORT");
  app.add_option("--job", context.options.job, "The namespace [default]")
      ->envname("PARAMD_JOB")
      ->option_text("NAME");
  app.add_option("--credentials", context.options.credentials,
                 "For TLS and the token [PARAMD_CREDENTIALS]")
      ->option_text("DIR");
  AddOption(app, "--timeout", timeout, ParseTime,
            "How long to wait for a shard [3s to connect, then 2m]")
      ->option_text("TIME");
  app.add_flag("--json", context.json, "Print JSON");
  app.add_flag("-y,--yes", context.yes, "Do not ask before anything destructive");
  app.fallthrough()->require_subcommand(1)->footer(kExitCodes);
  AddVerbs(app, context, chosen);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    // CLI11 would only say that a subcommand is missing.
    if (const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
        error.get_exit_code() != 0 && !unknown.empty()) {
      std::cerr << "paramctl: " << Quoted(unknown[0]) << " is not understood here; see --help\n";
      return kUsageError;
    }
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  context.options.connect_timeout = timeout.value_or(absl::Seconds(3));
  context.options.timeout = timeout.value_or(absl::Minutes(2));
  // `status` shows what the client would log.
  context.options.log = [](std::string_view /*line*/) {};

  const absl::Status status = chosen(context);
  context.ClearProgress();
  if (!status.ok()) std::cerr << "paramctl: " << status.message() << "\n";
  return context.needs_attention ? kNeedsAttention : ExitCode(status.code());
}

}  // namespace
}  // namespace paramd::ctl

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  absl::InitializeLog();
  return paramd::ctl::Main(argc, argv);
}
