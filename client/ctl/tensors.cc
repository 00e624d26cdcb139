#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ctl/commands.h"
#include "optimizer/config.h"
#include "optimizer/spec.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd::ctl {
namespace {

std::string RuleName(const v1::Definition& definition) {
  if (!definition.shares().empty()) return "shares " + definition.shares();
  const auto* field =
      v1::OptimizerConfig::descriptor()->FindFieldByNumber(definition.optimizer().rule_case());
  return field == nullptr ? "none" : std::string(field->name());
}

// The rate that the next push gets, unless it brings its own.
std::optional<double> NextRate(const v1::TensorInfo& info) {
  const absl::StatusOr<Spec> spec = Spec::Create(info.definition());
  if (!spec.ok() || !spec->optimizer.trainable()) return std::nullopt;
  return spec->optimizer.Rate({.step = info.step() + 1,
                               .samples_before = info.samples(),
                               .lr = info.has_lr() ? std::optional(info.lr()) : std::nullopt});
}

Json TensorJson(const v1::TensorInfo& info) {
  const std::optional<double> rate = NextRate(info);
  Json value = {{"name", info.definition().name()}};
  value.update(ToJson(info));
  value["lr"] = rate ? Json(*rate) : Json();
  return value;
}

absl::StatusOr<v1::Alteration> AlterationOf(const Context& context) {
  v1::Alteration alteration;
  alteration.set_name(context.name);
  if (!context.optimizer.empty())
    RETURN_IF_ERROR(
        Within("--optimizer", ParseText(context.optimizer, *alteration.mutable_optimizer())));
  if (v1::Mode::Kind kind{}; v1::Mode::Kind_Parse(absl::AsciiStrToUpper(context.mode), &kind)) {
    alteration.mutable_mode()->set_kind(kind);
  } else if (!context.mode.empty()) {
    RETURN_IF_ERROR(Within("--mode", ParseText(context.mode, *alteration.mutable_mode())));
  }
  if (context.expire_after) alteration.set_expire_after(*context.expire_after);
  return alteration;
}

// Asks first if the alteration drops optimizer state, or can make stored rows expire at once.
absl::Status ConfirmLosses(Context& context, Client& client, const v1::Alteration& alteration) {
  ASSIGN_OR_RETURN(v1::TensorInfo info, client.Describe(context.name));
  if (const std::string shared = info.definition().shares(); !shared.empty()) {
    ASSIGN_OR_RETURN(info, client.Describe(shared));
  }
  ASSIGN_OR_RETURN(const Spec from, Spec::Create(info.definition()));
  ASSIGN_OR_RETURN(const Spec to, from.Altered(alteration));
  std::vector<std::string> losses;
  for (const Rule::State& state : from.optimizer.states()) {
    const bool kept = from.optimizer.granule() == to.optimizer.granule() &&
                      std::ranges::count(to.optimizer.states(), state.name, &Rule::State::name) > 0;
    if (!kept && info.step() > 0) losses.push_back(absl::StrCat("its ", state.name));
  }
  const uint64_t expiry = to.definition.expire_after();
  if (expiry > 0 && expiry < from.definition.expire_after() && info.rows() > 0)
    losses.push_back(absl::StrCat("the rows not written in the last ", Counted(expiry, "step")));
  if (losses.empty()) return absl::OkStatus();
  return context.Confirm(absl::StrFormat("Change %s, and drop %s?", Quoted(context.name),
                                         absl::StrJoin(losses, " and ")));
}

}  // namespace

absl::Status ListTensors(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const std::vector<v1::TensorInfo> infos, client->List());
  std::vector<Row> rows = {{"NAME", "TYPE", "SHAPE", "OPTIMIZER", "STEP", "ROWS", "MEMORY"}};
  Json list = Json::array();
  for (const v1::TensorInfo& info : infos) {
    const v1::Definition& definition = info.definition();
    rows.push_back({definition.name(), TypeName(definition.type()), ShapeText(definition),
                    RuleName(definition), absl::StrCat(info.step()),
                    definition.has_dim() ? absl::StrCat(info.rows()) : "-",
                    HumanBytes(info.bytes()), info.lost() ? "data lost" : ""});
    if (context.json) list.push_back(TensorJson(info));
  }
  return context.Print(Table(rows), list);
}

absl::Status ShowTensor(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const v1::TensorInfo info, client->Describe(context.name));
  const v1::Definition& definition = info.definition();
  const std::optional<double> rate = NextRate(info);
  std::vector<Row> rows = {
      {"name", definition.name()},
      {"type", TypeName(definition.type())},
      {"shape", ShapeText(definition)},
      {"optimizer", rate ? OneLine(definition.optimizer()) : RuleName(definition)}};
  if (rate)
    rows.push_back(
        {"next rate", absl::StrCat(*rate, info.has_lr() ? " (set by an operator)" : "")});
  if (definition.has_mode()) rows.push_back({"mode", OneLine(definition.mode())});
  if (definition.expire_after() > 0)
    rows.push_back({"expire after", Counted(definition.expire_after(), "step")});
  if (definition.has_init()) rows.push_back({"init", OneLine(definition.init())});
  rows.push_back({"step", absl::StrCat(info.step())});
  rows.push_back({"samples", absl::StrCat(info.samples())});
  if (definition.has_dim()) rows.push_back({"rows", absl::StrCat(info.rows())});
  rows.push_back({"memory", HumanBytes(info.bytes())});
  if (info.lost()) rows.push_back({"data lost", "yes"});
  return context.Print(Table(rows), TensorJson(info));
}

absl::Status RemoveTensors(Context& context) {
  if (!context.ids.empty()) return DeleteRows(context);
  if (context.all != context.names.empty())
    return absl::InvalidArgumentError("give either names or --all");
  ASSIGN_OR_RETURN(Client* const client, context.client());
  std::vector<v1::TensorInfo> infos;
  if (context.all) {
    ASSIGN_OR_RETURN(infos, client->List());
  }
  for (const std::string& name : std::set(context.names.begin(), context.names.end())) {
    ASSIGN_OR_RETURN(infos.emplace_back(), client->Describe(name));
  }
  if (!infos.empty()) {
    RETURN_IF_ERROR(context.Confirm(
        absl::StrFormat("Remove %s, which is at step %d,%s from job %s?",
                        Quoted(infos.back().definition().name()), infos.back().step(),
                        infos.size() > 1 ? absl::StrCat(" and ", infos.size() - 1, " more") : "",
                        Quoted(context.options.job))));
  }
  std::vector<std::string> removed;
  removed.reserve(infos.size());
  for (const v1::TensorInfo& info : infos) removed.push_back(info.definition().name());
  RETURN_IF_ERROR(client->RemoveAll(removed));
  return context.Print(
      absl::StrCat("removed ",
                   removed.size() == 1 ? Quoted(removed[0]) : Counted(removed.size(), "tensor"),
                   "\n"),
      {{"removed", removed}});
}

absl::Status SetDefinition(Context& context) {
  const bool alters = !context.optimizer.empty() || !context.mode.empty() || context.expire_after;
  if (!alters && !context.lr)
    return absl::InvalidArgumentError("give --lr, --optimizer, --mode or --expire-after");
  if (context.lr) RETURN_IF_ERROR(CheckRate(*context.lr));
  if (alters) {
    ASSIGN_OR_RETURN(const v1::Alteration alteration, AlterationOf(context));
    ASSIGN_OR_RETURN(Client* const client, context.client());
    RETURN_IF_ERROR(ConfirmLosses(context, *client, alteration));
    RETURN_IF_ERROR(client->Alter({alteration}));
  }
  if (!context.lr) return ShowTensor(context);
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const uint64_t step, admin.SetLearningRate(context.name, *context.lr));
  return context.Print(
      absl::StrFormat("the lr of %s is %g from step %d on, before any lr_multiplier and lr_decay\n",
                      Quoted(context.name), *context.lr, step + 1),
      {{"name", context.name}, {"lr", *context.lr}, {"first_step", step + 1}});
}

absl::Status ShowDigest(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  uint32_t standbys = 0;
  ASSIGN_OR_RETURN(const std::string digest, admin.Digest(&standbys));
  return context.Print(digest + "\n", {{"digest", digest}, {"standbys", standbys}});
}

absl::Status Export(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  std::error_code ignored;
  if (std::filesystem::is_regular_file(context.path, ignored)) {
    RETURN_IF_ERROR(context.Confirm(absl::StrCat("Overwrite ", context.path, "?")));
  }
  RETURN_IF_ERROR(admin.Export(context.path));
  const uint64_t bytes = std::filesystem::file_size(context.path, ignored);
  return context.Print(absl::StrFormat("exported %s to %s\n", HumanBytes(bytes), context.path),
                       {{"file", context.path}, {"bytes", bytes}});
}

absl::Status Import(Context& context) {
  ImportOptions options;
  if (!context.optimizer.empty())
    RETURN_IF_ERROR(
        Within("--optimizer", ParseText(context.optimizer, options.optimizer.emplace())));
  options.confirm = [&](const std::vector<std::string>& existing) {
    return context.Confirm(absl::StrFormat(
        "Overwrite the weights of %s%s in job %s?", Quoted(existing[0]),
        existing.size() > 1 ? absl::StrCat(" and ", existing.size() - 1, " more") : "",
        Quoted(context.options.job)));
  };
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const int count, admin.Import(context.path, options));
  return context.Print(absl::StrFormat("imported %s\n", Counted(count, "tensor")),
                       {{"file", context.path}, {"tensors", count}});
}

}  // namespace paramd::ctl
