#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ctl/commands.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "proto/storage/snapshot_files.h"

namespace paramd::ctl {
namespace {

using Statuses = std::vector<v1::ShardStatus>;

std::string StandbyText(const v1::Seat& seat) {
  constexpr std::array kStages = {" (being seeded)", " (copying snapshots)", ""};
  return seat.has_standby() ? seat.standby().address() + kStages.at(seat.stage() % kStages.size())
                            : "none";
}

std::string PoolSummary(const v1::PoolStatus& pool) {
  std::vector<std::string> spares;
  for (const v1::Process& spare : pool.spares())
    spares.push_back(spare.address() +
                     (spare.disk_error().empty() ? "" : " (its disk does not work)"));
  std::vector<Row> rows = {{"spares", spares.empty() ? "none" : absl::StrJoin(spares, ", ")},
                           {"takeovers", absl::StrCat(pool.map().promotions())}};
  if (pool.map().has_resize()) {
    rows.push_back(
        {"resize", absl::StrFormat("to %s, moving %d slots",
                                   Counted(pool.map().resize().target().shards(), "shard"),
                                   pool.slots_moving())});
  }

  return "\n" + Table(rows);
}

std::string ShardTable(const Statuses& statuses) {
  std::vector<Row> rows = {{"SHARD", "ADDRESS", "STATE", "MEMORY"}};
  const v1::PoolStatus& pool = statuses[0].pool();
  if (statuses[0].has_pool()) rows[0].emplace_back("STANDBY");
  for (const v1::ShardStatus& status : statuses) {
    const bool answered = status.state() != v1::ShardStatus::UNREACHABLE;
    rows.push_back({absl::StrCat(status.shard(), status.shard() == 0 ? " (leader)" : ""),
                    status.shards(static_cast<int>(status.shard())),
                    absl::StrCat(absl::AsciiStrToLower(v1::ShardStatus::State_Name(status.state())),
                                 status.lost().empty() ? "" : ", data lost"),
                    answered ? absl::StrCat(HumanBytes(status.memory_bytes()), " of ",
                                            HumanBytes(status.memory_limit_bytes()))
                             : ""});
    if (const int shard = static_cast<int>(status.shard()); shard < pool.map().seats_size())
      rows.back().push_back(StandbyText(pool.map().seats(shard)));
    rows.back().push_back(status.detail());
  }
  return Table(rows) + (statuses[0].has_pool() ? PoolSummary(pool) : "");
}

bool IsBackedUp(const Statuses& statuses) {
  return std::ranges::all_of(statuses, &v1::ShardStatus::backed_up);
}

std::string BackupText(const Statuses& statuses) {
  if (IsBackedUp(statuses))
    return "yes: every shard's part is in its --backup-dir, and survives the loss of its machine";
  const auto lacks = [](const v1::ShardStatus& status) {
    return status.state() != v1::ShardStatus::UNREACHABLE && !status.backed_up();
  };
  return std::ranges::any_of(statuses, lacks)
             ? "no: the newest snapshot would not survive the loss of a machine; see --backup-dir"
             : "unknown while a shard does not answer";
}

std::string JobSummary(const std::string& job, const v1::ShardStatus& known,
                       const std::set<std::string>& lost, const Statuses& statuses) {
  std::vector<Row> rows = {{"job", job}, {"tensors", absl::StrCat(known.tensors())}};
  const v1::Manifest& newest = known.newest_snapshot();
  if (known.has_newest_snapshot()) {
    rows.push_back({"newest snapshot", absl::StrFormat("%s at step %d, %s", newest.name(),
                                                       newest.step(), When(newest.unix_micros()))});
    rows.push_back({"backup", BackupText(statuses)});
  } else {
    rows.push_back({"newest snapshot", "none"});
  }

  if (const v1::Loss& loss = known.loss(); !loss.description().empty()) {
    rows.push_back({"data loss", absl::StrCat(When(loss.unix_micros()), ": ", loss.description())});
  }
  if (!lost.empty()) rows.push_back({"lost tensors", absl::StrJoin(lost, ", ")});
  return Table(rows);
}

std::string ProblemTable(const std::vector<v1::Problem>& problems) {
  if (problems.empty()) return "";
  std::vector<Row> rows = {{"PROCESS", "SINCE", "PROBLEM"}};
  for (const v1::Problem& problem : problems)
    rows.push_back({problem.address(), When(problem.since_unix_micros()), problem.description()});
  return "\n" + Table(rows);
}

std::string StateName(const v1::TrainerStatus& trainer) {
  return absl::AsciiStrToLower(v1::TrainerStatus::State_Name(trainer.state()));
}

std::string TrainerTable(const v1::ShardStatus& known) {
  if (known.trainers().empty()) return "";
  std::vector<Row> rows = {{"TRAINER", "RANK", "STATE", "STEP", "LAG", "LAST HEARD"}};
  for (const v1::TrainerStatus& trainer : known.trainers()) {
    rows.push_back(
        {trainer.name().empty() ? absl::StrFormat("%016x", trainer.trainer()) : trainer.name(),
         trainer.has_rank() ? absl::StrCat(trainer.rank()) : "-", StateName(trainer),
         absl::StrCat(trainer.step()), absl::StrCat(trainer.lag()),
         absl::StrFormat("%.1f s ago", trainer.silent_seconds())});
  }
  std::string text = "\n" + Table(rows);
  for (const v1::Wait& wait : known.waits()) {
    absl::StrAppendFormat(
        &text, "%s%s: waiting %.1f s for %s\n", Quoted(wait.tensor()),
        wait.tensors() > 1 ? absl::StrCat(" and ", wait.tensors() - 1, " more") : "",
        wait.seconds(), wait.waiting_for());
  }
  return text;
}

Json TrainerList(const v1::ShardStatus& known) {
  Json trainers = Json::array();
  for (const v1::TrainerStatus& trainer : known.trainers()) {
    trainers.push_back({{"trainer", absl::StrCat(trainer.trainer())},
                        {"name", trainer.name()},
                        {"rank", trainer.has_rank() ? Json(trainer.rank()) : Json()},
                        {"state", StateName(trainer)},
                        {"step", trainer.step()},
                        {"lag", trainer.lag()},
                        {"silent_seconds", trainer.silent_seconds()}});
  }
  return trainers;
}

}  // namespace

absl::Status ShowStatus(Context& context) {
  ASSIGN_OR_RETURN(const Statuses statuses, Admin::GetStatus(context.endpoint, context.options));
  // The leader, if it answers.
  auto known = std::ranges::find_if(statuses, &v1::ShardStatus::state);
  if (known == statuses.end()) known = statuses.begin();
  const size_t serving =
      std::ranges::count(statuses, v1::ShardStatus::SERVING, &v1::ShardStatus::state);
  const bool backed_up = IsBackedUp(statuses);
  std::set<std::string> lost;
  std::vector<v1::Problem> problems;
  Json shards = Json::array();
  for (const v1::ShardStatus& status : statuses) {
    problems.insert(problems.end(), status.problems().begin(), status.problems().end());
    lost.insert(status.lost().begin(), status.lost().end());
    shards.push_back({{"shard", status.shard()},
                      {"address", status.shards(static_cast<int>(status.shard()))},
                      {"state", absl::AsciiStrToLower(v1::ShardStatus::State_Name(status.state()))},
                      {"detail", status.detail()},
                      {"version", status.version()},
                      {"memory_bytes", status.memory_bytes()},
                      {"memory_limit_bytes", status.memory_limit_bytes()},
                      {"lost", std::vector(status.lost().begin(), status.lost().end())}});
  }
  Json waits = Json::array();
  for (const v1::Wait& wait : known->waits()) waits.push_back(ToJson(wait));
  Json problem_list = Json::array();
  for (const v1::Problem& problem : problems) problem_list.push_back(ToJson(problem));
  const Json value = {
      {"serving", serving == statuses.size()},
      {"problems", problem_list},
      {"shards", shards},
      {"pool", statuses[0].has_pool() ? ToJson(statuses[0].pool()) : Json()},
      {"job", context.options.job},
      {"tensors", known->tensors()},
      {"newest_snapshot", known->has_newest_snapshot() ? ToJson(known->newest_snapshot()) : Json()},
      {"backed_up", backed_up},
      {"snapshot_error", known->snapshot_error()},
      {"data_loss", known->loss().description().empty() ? Json() : ToJson(known->loss())},
      {"lost", lost},
      {"trainers", TrainerList(*known)},
      {"waits", waits}};
  const std::string job =
      "\n" + JobSummary(context.options.job, *known, lost, statuses) + TrainerTable(*known);
  RETURN_IF_ERROR(context.Print(ShardTable(statuses) + ProblemTable(problems) +
                                    (known->state() == v1::ShardStatus::UNREACHABLE ? "" : job),
                                value));
  if (serving < statuses.size()) {
    return absl::UnavailableError(
        absl::StrFormat("%d of %d shards are serving", serving, statuses.size()));
  }
  if (!lost.empty()) return absl::DataLossError("some data is lost; restore, assign or remove it");
  context.needs_attention = !problems.empty();
  return absl::OkStatus();
}

}  // namespace paramd::ctl
