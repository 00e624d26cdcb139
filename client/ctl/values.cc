// The verbs that read and write a tensor's values.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iostream>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/ctl/commands.h"
#include "proto/base/cords.h"
#include "proto/base/messages.h"
#include "proto/base/text.h"
#include "proto/status_macros.h"

namespace paramd::ctl {
namespace {

// A larger table goes through export and import, or through a snapshot.
constexpr uint64_t kMostLoadBytes = uint64_t{1} << 30;

// Streams the elements in the shortest text that reads back exactly, a line or a list for each row.
void PrintElements(v1::ElementType type, Bytes values, size_t row_length, bool json) {
  VisitType(type, [&]<typename T>(T) {
    std::string text;
    std::array<char, 32> digits{};
    for (size_t i = 0; i < values.size() / sizeof(T); ++i) {
      const auto value = ReadUnaligned<T>(&values[i * sizeof(T)]);
      if (json && i > 0) text += ',';
      if (json && !std::isfinite(static_cast<double>(value))) {
        text += "null";
      } else {
        text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
      }
      if (!json) text += (i + 1) % row_length == 0 ? '\n' : ' ';
      if (text.size() > (size_t{1} << 16)) std::cout << std::exchange(text, {});
    }
    std::cout << text;
  });
}

absl::Status FlushOutput() {
  return std::cout.flush() ? absl::OkStatus()
                           : absl::UnknownError("cannot write to standard output");
}

// Appends the row of one line: an id, and then `length` values.
absl::Status ParseRow(std::string_view line, size_t length, RowBatch& rows) {
  const std::vector<std::string_view> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  if (words.size() == 1)
    return absl::InvalidArgumentError(
        "it needs an id and values, with spaces or tabs between them");
  ASSIGN_OR_RETURN(rows.ids.emplace_back(), ParseWhole(words[0]));
  if (words.size() != 1 + length) {
    return absl::InvalidArgumentError(
        absl::StrFormat("it has %d values after the id, and needs %d. Lines with optimizer state "
                        "need --step, and others must not have it",
                        words.size() - 1, length));
  }
  absl::Status status;
  VisitType(rows.type, [&]<typename T>(T) {
    for (const std::string_view word : absl::MakeConstSpan(words).subspan(1)) {
      const absl::StatusOr<T> value = ParseElement<T>(word);
      status.Update(value.status());
      const T element = value.value_or(T());
      std::ranges::copy(AsBytes(absl::MakeConstSpan(&element, 1)), std::back_inserter(rows.values));
    }
  });
  return status;
}

}  // namespace

absl::Status GetValues(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const v1::TensorInfo info, client->Describe(context.name));
  const v1::Definition& definition = info.definition();
  if (definition.has_dim() == context.ids.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(context.name), definition.has_dim()
                                  ? " is a table: pick rows with --ids 1,2,3, or use scan for all"
                                  : " is a dense parameter, and takes no --ids"));
  }
  const Layout layout(definition, 1);
  std::vector<uint64_t> shape(definition.shape().begin(), definition.shape().end());
  if (layout.is_table()) shape = {context.ids.size(), layout.dim};
  const Buffer buffer(layout.is_table() ? context.ids.size() * layout.row_bytes()
                                        : layout.elements * layout.element_bytes);
  const MutableArray values(layout.type, {buffer.data(), buffer.size()});
  Output output(context.name, values);
  if (layout.is_table()) output.ids = context.ids;
  output.missing = context.missing;
  RETURN_IF_ERROR(client->Pull({output}));
  if (context.json) {
    std::cout << absl::StrFormat(R"({"name":%s,"type":"%s","shape":%s,"values":[)",
                                 Json(context.name).dump(), TypeName(layout.type),
                                 Json(shape).dump());
  }
  PrintElements(layout.type, values.bytes, shape.empty() ? 1 : shape.back(), context.json);
  std::cout << (context.json ? "]}\n" : "");
  return FlushOutput();
}

absl::Status ShowPresence(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const std::vector<bool> present, client->Contains(context.name, context.ids));
  std::string text;
  for (size_t i = 0; i < present.size(); ++i)
    absl::StrAppend(&text, context.ids[i], present[i] ? " yes\n" : " no\n");
  return context.Print(text, {{"name", context.name}, {"present", present}});
}

absl::Status ScanRows(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  std::string_view before = context.json ? "[" : "";
  const auto print = [&](const RowBatch& batch) {
    const size_t row_bytes = batch.values.size() / batch.ids.size();
    for (size_t i = 0; i < batch.ids.size(); ++i) {
      std::cout << before
                << (context.json ? absl::StrFormat(R"({"id":"%d","values":[)", batch.ids[i])
                                 : absl::StrCat(batch.ids[i], " "));
      PrintElements(batch.type, Bytes(batch.values).subspan(i * row_bytes, row_bytes),
                    row_bytes / SizeOf(batch.type), context.json);
      before = context.json ? "]}," : "";
    }
    return FlushOutput();
  };
  using Content = ScanOptions::Content;
  RETURN_IF_ERROR(client->Scan(context.name, print,
                               {context.with_state ? Content::kWithState : Content::kWeights}));
  if (context.json) std::cout << (before == "[" ? "[]\n" : "]}]\n");
  return FlushOutput();
}

absl::Status LoadRows(Context& context) {
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const v1::TensorInfo info, client->Describe(context.name));
  if (!info.definition().has_dim())
    return absl::InvalidArgumentError(
        absl::StrCat(Quoted(context.name), " is a dense parameter; use import"));
  ASSIGN_OR_RETURN(const size_t with_state, client->StateSize(context.name));
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(context.path, kMostLoadBytes));
  RowBatch rows{.type = info.definition().type()};
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    RETURN_IF_ERROR(
        Within(absl::StrCat(context.path, ": line ", number),
               ParseRow(line, context.step ? with_state : info.definition().dim(), rows)));
  }
  const std::string count = Counted(rows.ids.size(), "row");
  if (info.rows() > 0)
    RETURN_IF_ERROR(
        context.Confirm(absl::StrFormat("Overwrite up to %s of %s?", count, Quoted(context.name))));
  const Array values(rows.type, rows.values);
  RETURN_IF_ERROR(context.step ? client->AssignState(context.name, rows.ids, values, *context.step)
                               : client->Assign(context.name, rows.ids, values));
  return context.Print(absl::StrCat("loaded ", count, "\n"),
                       {{"name", context.name}, {"rows", rows.ids.size()}});
}

absl::Status DeleteRows(Context& context) {
  if (context.names.size() != 1)
    return absl::InvalidArgumentError("--ids goes with the name of one table");
  const std::string& name = context.names[0];
  std::ranges::sort(context.ids);
  context.ids.erase(std::ranges::unique(context.ids).begin(), context.ids.end());
  ASSIGN_OR_RETURN(Client* const client, context.client());
  ASSIGN_OR_RETURN(const std::vector<bool> present, client->Contains(name, context.ids));
  const size_t stored = std::ranges::count(present, true);
  RETURN_IF_ERROR(
      context.Confirm(absl::StrFormat("Delete %s of %s?", Counted(stored, "row"), Quoted(name))));
  RETURN_IF_ERROR(client->Delete(name, context.ids));
  return context.Print(absl::StrCat("deleted ", Counted(stored, "row"), "\n"),
                       {{"name", name}, {"rows", stored}});
}

}  // namespace paramd::ctl
