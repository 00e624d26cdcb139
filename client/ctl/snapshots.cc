#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ctl/commands.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "proto/storage/snapshot_files.h"

namespace paramd::ctl {
namespace {

// What keeps a snapshot from being a whole cut, if anything.
std::string Caveats(const v1::Manifest& manifest) {
  std::vector<std::string> caveats;
  for (const v1::Manifest::Trainer& trainer : manifest.trainers()) {
    if (trainer.partial())
      caveats.push_back(absl::StrFormat("has only part of push %d of %s", trainer.sequence(),
                                        Quoted(trainer.name())));
  }
  if (!manifest.lost().empty())
    caveats.push_back(absl::StrCat("lacks data of ", Counted(manifest.lost_size(), "tensor")));
  return absl::StrJoin(caveats, "; ");
}

absl::Status Report(Context& context, std::string_view verb, const v1::Manifest& manifest,
                    std::string_view rest = "") {
  const std::string caveats = Caveats(manifest);
  return context.Print(
      absl::StrFormat("%s snapshot %s%s: %s at step %d, %s%s\n", verb, Quoted(manifest.name()),
                      rest, Counted(manifest.tensors(), "tensor"), manifest.step(),
                      HumanBytes(TotalBytes(manifest)), caveats.empty() ? "" : "; it " + caveats),
      ToJson(manifest));
}

absl::Status CheckOneSource(const Context& context) {
  if (context.name.empty() != context.path.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError("give either a snapshot's name or --from DIR");
}

}  // namespace

absl::Status SaveSnapshot(Context& context) {
  const bool copies = !context.path.empty();
  if (copies) RETURN_IF_ERROR(Admin::CheckCopyTarget(context.path));
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::Manifest manifest, admin.SaveSnapshot(context.name, context.replace));
  if (copies) {
    RETURN_IF_ERROR(
        Within("the snapshot is saved on the shards, but `snapshot copy` is still to be done",
               admin.CopySnapshot(manifest, context.path)));
  }
  return Report(context, "saved", manifest, copies ? ", also to " + context.path : "");
}

absl::Status CopySnapshot(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::Manifest manifest, admin.FindSnapshot(context.name));
  RETURN_IF_ERROR(admin.CopySnapshot(manifest, context.path));
  return Report(context, "copied", manifest, " to " + context.path);
}

absl::Status ListSnapshots(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const std::vector<v1::Manifest> manifests, admin.ListSnapshots());
  std::vector<Row> rows = {{"NAME", "TAKEN", "STEP", "TENSORS", "SIZE", "KIND"}};
  Json list = Json::array();
  for (const v1::Manifest& manifest : manifests) {
    rows.push_back({manifest.name(), When(manifest.unix_micros()), absl::StrCat(manifest.step()),
                    absl::StrCat(manifest.tensors()), HumanBytes(TotalBytes(manifest)),
                    manifest.automatic() ? "automatic" : "named", Caveats(manifest)});
    list.push_back(ToJson(manifest));
  }
  return context.Print(Table(rows), list);
}

absl::Status VerifySnapshot(Context& context) {
  RETURN_IF_ERROR(CheckOneSource(context));
  if (context.name.empty()) {
    ASSIGN_OR_RETURN(const v1::Manifest manifest,
                     Admin::VerifyDirectory(context.path, context.on_progress()));
    return Report(context, "verified", manifest);
  }
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::Manifest manifest, admin.VerifySnapshot(context.name));
  return Report(context, "verified", manifest);
}

absl::Status RemoveSnapshot(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::Manifest manifest, admin.FindSnapshot(context.name));
  RETURN_IF_ERROR(
      context.Confirm(absl::StrFormat("Remove snapshot %s of %s, and its backup?",
                                      Quoted(manifest.name()), When(manifest.unix_micros()))));
  RETURN_IF_ERROR(admin.RemoveSnapshot(context.name));
  return Report(context, "removed", manifest);
}

absl::Status RestoreSnapshot(Context& context) {
  RETURN_IF_ERROR(CheckOneSource(context));
  const bool uploads = context.name.empty();
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::Manifest manifest,
                   uploads ? Admin::ReadDirectory(context.path) : admin.FindSnapshot(context.name));
  const RestoreOptions& options = context.restore;
  const std::string scope = absl::StrCat(
      options.prefix.empty() ? "" : ", in names that start with " + Quoted(options.prefix),
      options.shard ? absl::StrCat(", on shard ", *options.shard) : "");
  RETURN_IF_ERROR(context.Confirm(absl::StrFormat(
      "Discard the present state of job %s%s, and go back to step %d of %s?",
      Quoted(context.options.job), scope, manifest.step(), When(manifest.unix_micros()))));
  RETURN_IF_ERROR(uploads ? admin.RestoreFrom(context.path, options)
                          : admin.Restore(context.name, options));
  return Report(context, "restored", manifest, scope);
}

}  // namespace paramd::ctl
