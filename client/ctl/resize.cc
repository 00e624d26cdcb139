#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/ctl/commands.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "proto/placement.h"
#include "proto/status_macros.h"

namespace paramd::ctl {
namespace {

std::string Describe(const v1::ResizePlan& plan) {
  std::vector<Row> rows = {{"FROM", "TO", "SLOTS", "ABOUT"}};
  uint32_t slots = 0;
  for (const v1::ResizePlan::Move& move : plan.moves()) {
    const int added = static_cast<int>(move.to()) - static_cast<int>(plan.shards_before());
    rows.push_back({absl::StrCat("shard ", move.from()),
                    absl::StrCat("shard ", move.to(),
                                 added < 0 ? "" : absl::StrCat(" (new, ", plan.added(added), ")")),
                    absl::StrCat(move.slots()), HumanBytes(move.bytes())});
    slots += move.slots();
  }
  std::string text =
      absl::StrFormat("%s%d of %d slots move, in all jobs.\n", Table(rows), slots, kSlots);
  if (!plan.unprotected().empty()) {
    absl::StrAppend(&text, "The pool has too few processes for these shards to have a standby: ",
                    absl::StrJoin(plan.unprotected(), ", "), ".\n");
  }
  return text;
}

}  // namespace

absl::Status Resize(Context& context) {
  ASSIGN_OR_RETURN(Admin admin, context.admin());
  ASSIGN_OR_RETURN(const v1::ResizePlan plan, admin.PlanResize(context.shards));
  const std::string shards = Counted(context.shards, "shard");
  if (plan.moves().empty())
    return context.Print(absl::StrCat("the cluster has ", shards, " already\n"), ToJson(plan));
  if (!context.json) RETURN_IF_ERROR(context.Print(Describe(plan), {}));
  RETURN_IF_ERROR(context.Confirm(absl::StrFormat(
      "Go from %s to %d?", Counted(plan.shards_before(), "shard"), context.shards)));
  RETURN_IF_ERROR(admin.Resize(context.shards));
  return context.Print(absl::StrCat("resized to ", shards, "\n"), ToJson(plan));
}

}  // namespace paramd::ctl
