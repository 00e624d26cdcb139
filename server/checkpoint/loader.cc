#include "server/checkpoint/loader.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "optimizer/config.h"
#include "proto/base/machine.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"
#include "server/job/importer.h"

namespace paramd {

absl::StatusOr<Entry*> Loader::Prepare(int index, const v1::TensorState& state) {
  const v1::TensorInfo& saved = state.info();
  Entry& entry = entries_[index];
  // The tensor may have been altered since. It is loaded as it was saved, and converted at the end.
  const v1::Definition& expected =
      entry.tensor == nullptr ? wanted_[index]->definition() : entry.tensor->spec().definition;
  if (const std::string differences = Differences(expected, saved.definition());
      !differences.empty() &&
      (entry.tensor != nullptr || !IsAlterable(saved.definition(), expected))) {
    return absl::DataLossError(
        absl::StrCat("it holds another ", Quoted(expected.name()), ": ", differences));
  }
  if (entry.tensor == nullptr) {
    ASSIGN_OR_RETURN(entry,
                     MakeEmptyEntry(saved.definition(), slots_, budget_.Of(wanted_[index]->job())));
    entry.generation = wanted_[index]->generation();
  }
  ImportCounters(state, entry);
  return &entry;
}

absl::Status Loader::Load(const Source& source, const v1::Manifest::Part* part, Matcher match,
                          const OnBytes& on_bytes) {
  RecordReader reader(source);
  v1::StreamHeader header;
  RETURN_IF_ERROR(reader.Start(RecordKind::kStreamHeader, header));
  std::vector<Entry*> tensors;
  for (const v1::TensorState& state : header.tensors()) {
    const int index = match(state);
    const absl::StatusOr<Entry*> tensor = index < 0 ? nullptr : Prepare(index, state);
    RETURN_IF_ERROR(Within(source.name(), tensor.status()));
    tensors.push_back(*tensor);
  }
  jobs_.insert(jobs_.end(), header.jobs().begin(), header.jobs().end());
  return ForEachPage(reader, part, WorkerThreads(), on_bytes,
                     [&](const RecordReader::Record& page, MutableBytes scratch) {
                       if (page.header.tensor >= tensors.size())
                         return reader.Damaged("a page is of no tensor");
                       const Entry* entry = tensors[page.header.tensor];
                       if (entry != nullptr && page.header.kind == RecordKind::kPage)
                         return entry->tensor->Load(reader, page, scratch);
                       // Only its checksum can tell that a page really is one to pass over.
                       RETURN_IF_ERROR(reader.Read(page, scratch));
                       if (entry == nullptr) return absl::OkStatus();
                       const absl::Status status = ImportGradients(
                           *entry, page.header.block, scratch, /*unless_whole=*/false, mu_);
                       return absl::IsDataLoss(status) ? reader.Damaged(status.message()) : status;
                     });
}

absl::StatusOr<std::vector<Entry>> Loader::Finish() {
  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (entry.tensor == nullptr) continue;
    RETURN_IF_ERROR(entry.tensor->FinishLoad(WorkerThreads()));
    if (Differences(entry.tensor->spec().definition, wanted_[i]->definition()).empty()) continue;
    RETURN_IF_ERROR(entry.Alter(wanted_[i]->definition()));
  }
  return std::move(entries_);
}

}  // namespace paramd
