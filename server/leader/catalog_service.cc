#include "server/leader/catalog_service.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "optimizer/config.h"
#include "proto/base/environment.h"
#include "proto/base/messages.h"
#include "proto/limits.h"
#include "server/leader/done_calls.h"
#include "spdlog/spdlog.h"

namespace paramd {
namespace {

using Act = v1::PeerRequest::Act;
using Response = v1::CreateResponse;

absl::StatusOr<std::vector<Spec>> CheckDefinitions(const v1::CreateRequest& request) {
  if (request.definitions_size() > kMaxTensors) {
    return absl::InvalidArgumentError(
        absl::StrCat("a cluster holds ", kMaxTensors, " tensors at most"));
  }
  std::vector<Spec> specs;
  std::set<std::string_view> names;
  for (const v1::Definition& definition : request.definitions()) {
    ASSIGN_OR_RETURN(Spec spec, Spec::Create(definition));
    if (!names.insert(definition.name()).second) {
      return absl::InvalidArgumentError(absl::StrCat(Quoted(spec.name()), " is defined twice"));
    }
    if (spec.needs_values() && request.creator() == 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(spec.name()),
                       " has no initializer, so the request needs a creator to send its values"));
    }
    specs.push_back(std::move(spec));
  }
  return specs;
}

auto Position(v1::Ledger& ledger, uint64_t generation) {
  return std::ranges::find(*ledger.mutable_tensors(), generation, &v1::CatalogEntry::generation);
}

}  // namespace

absl::StatusOr<v1::TensorInfo> CatalogService::Describe(const std::string& job,
                                                        const std::string& name) {
  v1::DescribeRequest request;
  request.add_names(name);
  v1::DescribeResponse response;
  RETURN_IF_ERROR(shard_.job(job)->reads().Describe(request, Now(), response));
  return response.tensors(0);
}

absl::Status CatalogService::CheckTarget(const std::string& job, const Spec& alias,
                                         const std::vector<Spec>& specs) {
  const auto beside = std::ranges::find(specs, alias.definition.shares(), &Spec::name);
  if (beside != specs.end()) return alias.CheckShares(beside->definition);
  ASSIGN_OR_RETURN(const v1::TensorInfo target, Describe(job, alias.definition.shares()));
  return alias.CheckShares(target.definition());
}

absl::Status CatalogService::Attach(const std::string& job, const Spec& spec,
                                    Response::Result& result) {
  ASSIGN_OR_RETURN(v1::TensorInfo existing, Describe(job, spec.name()));
  if (const std::string differences = Differences(existing.definition(), spec.definition);
      !differences.empty()) {
    return absl::AlreadyExistsError(
        absl::StrCat(Quoted(spec.name()), " exists with another definition (", differences,
                     "). Nothing has changed. ",
                     IsAlterable(existing.definition(), spec.definition)
                         ? "To change it and keep its weights, use alter, or `paramctl set`"
                         : "Use another name, or another job"));
  }
  result.set_outcome(Response::ATTACHED);
  *result.mutable_tensor() = std::move(existing);
  return absl::OkStatus();
}

absl::Status CatalogService::CheckClaims(const std::string& job, const std::vector<Spec>& specs,
                                         uint64_t creator, Response& response) {
  int count = coordinator_.ledger().tensors_size();
  size_t bytes = coordinator_.ledger_bytes();
  const bool has_quota = options_.HasQuota(job);
  int own_count = 0;
  size_t own_bytes = 0;
  for (const v1::CatalogEntry& entry : coordinator_.ledger().tensors()) {
    if (!has_quota) break;
    own_count += entry.job() == job ? 1 : 0;
    own_bytes += entry.job() == job ? entry.definition().ByteSizeLong() : 0;
  }
  for (const Spec& spec : specs) {
    Response::Result& result = *response.add_results();
    if (absl::Status attached = Attach(job, spec, result); !absl::IsNotFound(attached)) {
      RETURN_IF_ERROR(attached);
      continue;
    }
    const auto draft = coordinator_.drafts().find({job, spec.name()});
    if (draft != coordinator_.drafts().end() && draft->second.creator != creator) {
      return absl::UnavailableError(
          absl::StrCat("another trainer is creating ", Quoted(spec.name())));
    }
    if (spec.is_alias()) RETURN_IF_ERROR(CheckTarget(job, spec, specs));
    result.set_outcome(Response::CLAIMED);
    bytes += spec.definition.ByteSizeLong();
    own_bytes += spec.definition.ByteSizeLong();
    if (has_quota && (++own_count > kMaxTensors / kCatalogShares ||
                      own_bytes > kMaxCatalogBytes / kCatalogShares)) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "a job with a quota holds at most %d tensors, with definitions of %s",
          kMaxTensors / kCatalogShares, HumanBytes(kMaxCatalogBytes / kCatalogShares)));
    }
    if (++count > kMaxTensors || bytes > kMaxCatalogBytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("a cluster holds at most %d tensors, in a catalog of %s", kMaxTensors,
                          HumanBytes(kMaxCatalogBytes)));
    }
  }
  return absl::OkStatus();
}

absl::Status CatalogService::Claim(const std::string& job, const std::vector<Spec>& specs,
                                   const v1::CreateRequest& request, Response& response) {
  auto& drafts = coordinator_.drafts();
  std::vector<int> claimed;
  for (int i = 0; i < response.results_size(); ++i) {
    if (response.results(i).outcome() != Response::CLAIMED) continue;
    claimed.push_back(i);
    Draft& draft = drafts[{job, specs[i].name()}];
    if (draft.entry.generation() == 0 ||
        !Differences(draft.entry.definition(), specs[i].definition).empty()) {
      draft.entry.set_job(job);
      *draft.entry.mutable_definition() = specs[i].definition;
      draft.entry.set_generation(coordinator_.NewGeneration());
      draft.entry.set_origin(draft.entry.generation());
      draft.entry.set_draft(true);
    }
    draft.creator = request.creator();
    v1::TensorInfo& info = *response.mutable_results(i)->mutable_tensor();
    *info.mutable_definition() = specs[i].definition;
    info.set_generation(draft.entry.generation());
    info.set_block_elements(specs[i].layout.block_elements);
  }
  if (claimed.empty()) return absl::OkStatus();

  drafting_ = true;
  const absl::StatusOr<std::vector<v1::AdoptReply>> answers = coordinator_.SendDrafts();
  for (const int i : claimed) drafts[{job, specs[i].name()}].lapses = Now() + options_.claim;
  if (!answers.ok()) {
    if (absl::IsUnavailable(answers.status())) return answers.status();
    for (const int i : claimed) drafts.erase({job, specs[i].name()});
    coordinator_.SendDrafts().IgnoreError();
    return answers.status();
  }
  std::set<uint64_t> incomplete;
  for (const v1::AdoptReply& answer : *answers)
    incomplete.insert(answer.incomplete().begin(), answer.incomplete().end());
  const auto ready = [&](int i) {
    return !incomplete.contains(response.results(i).tensor().generation()) &&
           (request.publish() || !specs[i].needs_values());
  };
  const bool all_ready = std::ranges::all_of(claimed, ready);
  v1::Ledger addition;
  for (const int i : claimed) {
    Response::Result& result = *response.mutable_results(i);
    // A second name must not be usable before the tensor that it shares.
    if (specs[i].is_alias() ? !all_ready : !ready(i)) continue;
    v1::CatalogEntry& entry = *addition.add_tensors() =
        drafts.extract({job, specs[i].name()}).mapped().entry;
    entry.clear_draft();
    result.set_outcome(Response::CREATED);
    spdlog::debug("job {}: created {}", Quoted(job), Quoted(specs[i].name()));
  }
  if (addition.tensors().empty()) return absl::OkStatus();
  return coordinator_.Commit(std::move(addition), /*addition=*/true, /*sweep=*/false);
}

absl::Status CatalogService::Create(const std::string& job, const v1::CreateRequest& request,
                                    absl::Time deadline, Response& response) {
  ASSIGN_OR_RETURN(const std::vector<Spec> specs, CheckDefinitions(request));
  // A trainer that starts again only attaches, and need not wait while another job has the ledger.
  if (std::ranges::all_of(specs,
                          [&](const Spec& spec) { return Describe(job, spec.name()).ok(); })) {
    absl::Status status = coordinator_.JobTurn(job, "attaching to tensors", deadline, [&] {
      for (const Spec& spec : specs) RETURN_IF_ERROR(Attach(job, spec, *response.add_results()));
      return absl::OkStatus();
    });
    if (!absl::IsNotFound(status)) return status;
    response.Clear();
  }
  return coordinator_.LedgerTurn(job, "creating tensors", deadline, [&] {
    std::erase_if(coordinator_.drafts(), [&](const auto& draft) {
      return draft.second.creator != request.creator() && draft.second.lapses < Now();
    });
    RETURN_IF_ERROR(CheckClaims(job, specs, request.creator(), response));
    return Claim(job, specs, request, response);
  });
}

absl::Status CatalogService::DropLapsedDrafts() {
  if (!drafting_) return absl::OkStatus();
  return coordinator_.LedgerTurn("", "dropping lapsed claims", Now() + absl::Seconds(3), [&] {
    auto& drafts = coordinator_.drafts();
    const size_t lapsed =
        std::erase_if(drafts, [](const auto& draft) { return draft.second.lapses < Now(); });
    // With none left, this also reaches a shard that an earlier try has not.
    if (lapsed > 0 || drafts.empty()) RETURN_IF_ERROR(coordinator_.SendDrafts().status());
    drafting_ = !drafts.empty();
    return absl::OkStatus();
  });
}

absl::Status CatalogService::Remove(const std::string& job, const v1::RemoveRequest& request,
                                    absl::Time deadline) {
  std::map<std::string, uint64_t> wanted;
  if (request.tensors().empty()) wanted[request.name()] = request.generation();
  for (const v1::RemoveRequest::Tensor& tensor : request.tensors())
    wanted[tensor.name()] = tensor.generation();
  return coordinator_.LedgerTurn(job, "removing tensors", deadline, [&] {
    std::set<std::string_view> names;
    for (const auto& [name, generation] : wanted) {
      const absl::StatusOr<v1::TensorInfo> info = Describe(job, name);
      // An alteration gives a tensor a new generation, and leaves it the one that was meant.
      const bool gone = info.ok() ? generation < info->origin() || generation > info->generation()
                                  : absl::IsNotFound(info.status());
      if (generation != 0 && gone) continue;
      RETURN_IF_ERROR(info.status());
      names.insert(name);
    }
    if (names.empty()) return absl::OkStatus();
    v1::Ledger next = coordinator_.ledger();
    auto& entries = *next.mutable_tensors();
    entries.erase(std::remove_if(entries.begin(), entries.end(),
                                 [&](const v1::CatalogEntry& entry) {
                                   return entry.job() == job &&
                                          names.contains(entry.definition().name());
                                 }),
                  entries.end());
    for (const v1::CatalogEntry& entry : entries) {
      if (entry.job() != job || !names.contains(entry.definition().shares())) continue;
      return absl::FailedPreconditionError(
          absl::StrFormat("%s has the second name %s; remove that first",
                          Quoted(entry.definition().shares()), Quoted(entry.definition().name())));
    }
    const auto decide = [&](const Drained& /*drained*/) {
      Act act;
      *act.mutable_adopt()->mutable_ledger() = std::move(next);
      return act;
    };
    return coordinator_.Cut(job, decide).status();
  });
}

absl::Status CatalogService::Set(const std::string& job, const v1::SetRequest& request,
                                 absl::Time deadline, v1::SetResponse& response) {
  RETURN_IF_ERROR(CheckRate(request.lr()));
  return coordinator_.LedgerTurn(job, "setting a rate", deadline, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const v1::TensorInfo info, Describe(job, request.name()));
    ASSIGN_OR_RETURN(const Spec spec, Spec::Create(info.definition()));
    RETURN_IF_ERROR(spec.CheckTrainable());
    if (IsDone(coordinator_.ledger(), request.id())) {
      response.set_step(info.step());
      return absl::OkStatus();
    }
    const auto decide = [&](const Drained& drained) {
      for (const v1::TensorState& state : MergeTensors(drained)) {
        if (state.info().generation() == info.generation()) response.set_step(state.info().step());
      }
      Act act;
      v1::Ledger& next = *act.mutable_adopt()->mutable_ledger() = coordinator_.ledger();
      Position(next, info.generation())->set_lr(request.lr());
      MarkDone(request.id(), next);
      return act;
    };
    return coordinator_.Cut(job, decide).status();
  });
}

}  // namespace paramd
