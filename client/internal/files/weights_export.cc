#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/internal/files/safetensors.h"
#include "client/internal/files/weights_file.h"
#include "optimizer/config.h"
#include "optimizer/spec.h"
#include "proto/base/messages.h"
#include "proto/status_macros.h"

namespace paramd::internal {
namespace {

// Where one of the snapshot's tensors goes in the file.
struct Place {
  Spec spec;
  Safetensors::Tensor* values = nullptr;
  Safetensors::Tensor* ids = nullptr;
  uint64_t steps = 0;
  uint64_t rows_written = 0;
  // The indexes of the places of its second names, which get the same values.
  std::vector<size_t> aliases;
};

absl::StatusOr<Safetensors::Tensor*> AddTensor(Safetensors& file, const std::string& name,
                                               v1::ElementType type,
                                               const std::vector<uint64_t>& shape) {
  const auto [entry, added] = file.tensors.try_emplace(name, type, shape);
  if (added && name != kMetadataKey) return &entry->second;
  return absl::FailedPreconditionError(
      absl::StrCat("the file would need the name ", Quoted(name), " for two things"));
}

absl::StatusOr<Place> AddPlace(const v1::Definition& definition, const std::string& name,
                               uint64_t rows, Safetensors& file) {
  ASSIGN_OR_RETURN(Spec spec, Spec::Create(definition));
  Place place{std::move(spec)};
  std::vector<uint64_t> shape(definition.shape().begin(), definition.shape().end());
  if (definition.has_dim()) {
    shape = {rows, definition.dim()};
    ASSIGN_OR_RETURN(place.ids,
                     AddTensor(file, absl::StrCat(name, kIdsSuffix), v1::UINT64, {rows}));
  }
  ASSIGN_OR_RETURN(place.values, AddTensor(file, name, definition.type(), shape));
  return place;
}

// Tied weights go under each of their names, because a loader may ask for any of them.
absl::StatusOr<std::vector<Place>> AddPlaces(const v1::StreamHeader& header,
                                             const std::vector<uint64_t>& rows, Safetensors& file) {
  std::map<std::string_view, int> indexes;
  for (int i = 0; i < header.tensors_size(); ++i)
    indexes[header.tensors(i).info().definition().name()] = i;
  std::vector<Place> places;
  std::vector<std::pair<int, int>> ties;
  for (int i = 0; i < header.tensors_size(); ++i) {
    const v1::Definition& definition = header.tensors(i).info().definition();
    const auto shared = indexes.find(definition.shares());
    const int holder = shared == indexes.end() ? i : shared->second;
    const v1::TensorInfo& held = header.tensors(holder).info();
    ASSIGN_OR_RETURN(Place place,
                     AddPlace(held.definition(), definition.name(), rows[holder], file));
    file.metadata[absl::StrCat(kDefinitionPrefix, definition.name())] = OneLine(definition);
    place.steps = held.step();
    places.push_back(std::move(place));
    if (holder != i) ties.emplace_back(holder, i);
  }
  for (const auto& [holder, alias] : ties) places[holder].aliases.push_back(alias);
  return places;
}

absl::Status WritePage(Place& place, uint32_t block, Bytes page, AtomicFile& out) {
  const Layout& layout = place.spec.layout;
  if (!layout.is_table()) {
    return out.WriteAt(place.values->offset + layout.BlockOffset(block),
                       page.subspan(0, layout.BlockBytes(block)));
  }
  if (block == Spec::kCounts) return absl::OkStatus();
  const size_t stored_bytes = place.spec.StoredRowBytes();
  std::vector<uint64_t> ids;
  std::vector<std::byte> rows;
  for (; page.size() >= stored_bytes; page.remove_prefix(stored_bytes)) {
    ids.push_back(ReadUnaligned<uint64_t>(page.data()));
    const Bytes row = page.subspan(sizeof(uint64_t), layout.row_bytes());
    rows.insert(rows.end(), row.begin(), row.end());
    if (place.spec.HasExpired(page.first(stored_bytes), place.steps))
      place.spec.initializer.FillRow(ids.back(), absl::MakeSpan(rows).last(row.size()));
  }
  const uint64_t first = std::exchange(place.rows_written, place.rows_written + ids.size());
  RETURN_IF_ERROR(out.WriteAt(place.ids->offset + (first * sizeof(uint64_t)), AsBytes(ids)));
  return out.WriteAt(place.values->offset + (first * layout.row_bytes()), rows);
}

}  // namespace

absl::Status ExportWeights(const v1::Manifest& snapshot,
                           const std::vector<std::unique_ptr<Source>>& parts, AtomicFile& out,
                           const OnBytes& on_bytes) {
  if (!snapshot.lost().empty())
    return absl::DataLossError(
        absl::StrCat("a shard has lost its share of ", Quoted(snapshot.lost(0))));
  // The parts of one cut list the same tensors, in the same order.
  std::deque<RecordReader> readers;
  v1::StreamHeader header;
  std::vector<uint64_t> rows(snapshot.tensors());
  for (const std::unique_ptr<Source>& part : parts) {
    RETURN_IF_ERROR(readers.emplace_back(*part).Start(RecordKind::kStreamHeader, header));
    if (std::cmp_not_equal(header.tensors_size(), rows.size()))
      return readers.back().Damaged("it lists other tensors");
    for (int i = 0; i < header.tensors_size(); ++i) rows[i] += header.tensors(i).info().rows();
  }
  Safetensors file;
  // transformers and accelerate refuse a file without this.
  file.metadata["format"] = "pt";
  ASSIGN_OR_RETURN(std::vector<Place> places, AddPlaces(header, rows, file));
  RETURN_IF_ERROR(out.WriteAt(0, AsBytes(file.Lay())));
  for (int part = 0; part < snapshot.parts_size(); ++part) {
    RecordReader& reader = readers[part];
    RETURN_IF_ERROR(ForEachPage(reader, &snapshot.parts(part), /*threads=*/1, on_bytes,
                                [&](const RecordReader::Record& page, MutableBytes bytes) {
                                  RETURN_IF_ERROR(reader.Read(page, bytes));
                                  if (page.header.kind != RecordKind::kPage)
                                    return absl::OkStatus();
                                  if (page.header.tensor >= places.size())
                                    return reader.Damaged("a page is of no tensor");
                                  Place& place = places[page.header.tensor];
                                  for (const size_t alias : place.aliases)
                                    RETURN_IF_ERROR(
                                        WritePage(places[alias], page.header.block, bytes, out));
                                  return WritePage(place, page.header.block, bytes, out);
                                }));
  }
  return absl::OkStatus();
}

}  // namespace paramd::internal
