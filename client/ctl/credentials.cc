// `paramctl credentials`: a directory for the shards, and one for each role of each job.

#include <sys/stat.h>

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/ctl/certificates.h"
#include "client/ctl/commands.h"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/net/address.h"
#include "proto/net/credentials.h"
#include "proto/status_macros.h"

namespace paramd::ctl {
namespace {

struct Holder {
  std::string name;
  std::string role;
  std::string job;
};

absl::Status Write(const Path& path, std::string_view text) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file,
                   AtomicFile::Create(FileSystem::Local(), path));
  RETURN_IF_ERROR(file->Append(AsBytes(text)));
  return file->Commit();
}

// Empty if there is no such file.
absl::StatusOr<std::string> Read(const Path& path) {
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  return absl::IsNotFound(text.status()) ? "" : text;
}

absl::StatusOr<Identity> FindAuthority(const Path& directory) {
  Identity authority;
  ASSIGN_OR_RETURN(authority.certificate, Read(directory / Credentials::kAuthority));
  ASSIGN_OR_RETURN(authority.key, Read(directory / "ca.key"));
  if (!authority.certificate.empty()) return authority;
  ASSIGN_OR_RETURN(authority, MakeAuthority());
  RETURN_IF_ERROR(Write(directory / "ca.key", authority.key));
  RETURN_IF_ERROR(Write(directory / Credentials::kAuthority, authority.certificate));
  return authority;
}

// Those of earlier runs stay, so that to add a job does not take the shards' names away.
absl::StatusOr<std::vector<std::string>> Remember(const Path& file,
                                                  const std::vector<std::string>& given) {
  ASSIGN_OR_RETURN(const std::string text, Read(file));
  std::set<std::string> all = absl::StrSplit(text, absl::ByAsciiWhitespace(), absl::SkipEmpty());
  all.insert(given.begin(), given.end());
  RETURN_IF_ERROR(Write(file, absl::StrJoin(all, "\n") + "\n"));
  return std::vector(all.begin(), all.end());
}

absl::StatusOr<std::vector<std::string>> CheckHosts(const std::vector<std::string>& given) {
  std::vector<std::string> hosts = {"localhost", "127.0.0.1", "::1"};
  for (const std::string& text : given) {
    const std::string_view host = absl::StripAsciiWhitespace(text);
    const std::string_view bare = absl::StripPrefix(host, "*.");
    const bool six = std::ranges::count(bare, ':') > 1;
    if (!Address::Parse(absl::StrCat(six ? "[" : "", bare, six ? "]" : "", ":1")).ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(text), " is no host name or IP address; leave the port out"));
    }
    hosts.push_back(absl::AsciiStrToLower(host));
  }
  return hosts;
}

}  // namespace

absl::Status MakeCredentials(Context& context) {
  const Path root = context.path;
  ASSIGN_OR_RETURN(std::vector<std::string> hosts, CheckHosts(context.hosts));
  std::vector<std::string> jobs = context.jobs;
  ASSIGN_OR_RETURN(const bool renews, FileSystem::Local().Exists(root / "authority/jobs"));
  if (jobs.empty() && !renews) jobs = {context.options.job};
  for (const std::string& job : jobs) RETURN_IF_ERROR(CheckPlainName("job", job));
  umask(S_IRWXG | S_IRWXO);
  ASSIGN_OR_RETURN(const Identity authority, FindAuthority(root / "authority"));
  ASSIGN_OR_RETURN(hosts, Remember(root / "authority/hosts", hosts));
  ASSIGN_OR_RETURN(jobs, Remember(root / "authority/jobs", jobs));
  std::vector<Holder> holders = {
      {"shard", "shard", "*"}, {"operator", "operator", "*"}, {"monitor", "reader", "*"}};
  for (const std::string& job : jobs) {
    for (const char* role : {"reader", "trainer", "operator"})
      holders.push_back({absl::StrCat(job, "-", role), role, job});
  }

  const Path list = root / "shard" / Credentials::kTokens;
  ASSIGN_OR_RETURN(std::string tokens, Read(list));
  if (tokens.empty()) tokens = "# NAME ROLE JOB TOKEN\n";
  std::vector<Row> rows = {{"DIRECTORY", "ROLE", "JOB"}};
  Json made = Json::array();
  for (const auto& [name, role, job] : holders) {
    const Path directory = root / name;
    ASSIGN_OR_RETURN(
        const Identity identity,
        Issue(authority, name, role == "shard" ? hosts : std::vector<std::string>(), context.days));
    RETURN_IF_ERROR(Write(directory / Credentials::kAuthority, authority.certificate));
    RETURN_IF_ERROR(Write(directory / Credentials::kKey, identity.key));
    RETURN_IF_ERROR(Write(directory / Credentials::kCertificate, identity.certificate));
    // A token that has been taken off the list stays off it.
    ASSIGN_OR_RETURN(const bool has_token,
                     FileSystem::Local().Exists(directory / Credentials::kToken));
    if (!has_token) {
      const std::string token = MakeToken();
      absl::StrAppend(&tokens, tokens.ends_with('\n') ? "" : "\n", name, " ", role, " ", job, " ",
                      token, "\n");
      RETURN_IF_ERROR(Write(list, tokens));
      RETURN_IF_ERROR(Write(directory / Credentials::kToken, token + "\n"));
    }
    rows.push_back({directory.string(), role, job == "*" ? "all" : job});
    made.push_back({{"directory", directory.string()}, {"role", role}, {"job", job}});
  }
  return context.Print(
      absl::StrCat(Table(rows), "\nThe certificates last ", context.days, " days. Keep ",
                   (root / "authority").string(), " to yourself: it renews them.\n"),
      made);
}

}  // namespace paramd::ctl
