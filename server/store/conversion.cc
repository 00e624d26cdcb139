#include "server/store/conversion.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "proto/status_macros.h"

namespace paramd {
namespace {

// Copies so many weights, and each array of their state that both optimizers have.
void ConvertRun(const Spec& from, const Spec& to, size_t elements, const std::byte* in,
                std::byte* out) {
  const size_t weight_bytes = elements * from.layout.element_bytes;
  const size_t array_bytes = to.optimizer.ArrayBytes(elements);
  std::byte* array = std::copy_n(in, weight_bytes, out);
  to.optimizer.ResetState(array, elements);
  if (from.optimizer.granule() != to.optimizer.granule()) return;
  const absl::Span<const Rule::State> had = from.optimizer.states();
  for (const Rule::State& state : to.optimizer.states()) {
    if (const auto* same = std::ranges::find(had, state.name, &Rule::State::name);
        same != had.end())
      std::copy_n(in + weight_bytes + ((same - had.begin()) * array_bytes), array_bytes, array);
    array += array_bytes;
  }
}

std::vector<std::byte> ConvertPage(const Spec& from, const Spec& to, uint32_t block, Bytes page,
                                   uint64_t steps) {
  if (!from.layout.is_table()) {
    std::vector<std::byte> converted(to.BlockBytes(block, /*with_state=*/true));
    ConvertRun(from, to, from.layout.BlockElements(block), page.data(), converted.data());
    return converted;
  }
  constexpr size_t kIdBytes = sizeof(uint64_t);
  const size_t in_bytes = from.StoredRowBytes(block);
  const size_t out_bytes = to.StoredRowBytes(block);
  std::vector<std::byte> converted(page.size() / in_bytes * out_bytes);
  for (std::byte* out = converted.data(); !page.empty();
       page.remove_prefix(in_bytes), out += out_bytes) {
    const bool is_count = block == Spec::kCounts;
    std::copy_n(page.data(), kIdBytes + (is_count ? sizeof(uint32_t) : 0), out);
    if (!is_count) ConvertRun(from, to, from.layout.dim, &page[kIdBytes], out + kIdBytes);
    const uint64_t written =
        from.expires() ? ReadUnaligned<uint64_t>(&page[in_bytes - sizeof steps]) : steps;
    if (to.expires()) WriteUnaligned(written, out + out_bytes - sizeof written);
  }
  return converted;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Tensor>> Convert(std::shared_ptr<Tensor> tensor, Spec spec,
                                                uint64_t steps) {
  const Spec& from = tensor->spec();
  if (from.definition.expire_after() != spec.definition.expire_after())
    tensor->Rewind(steps, steps);
  if (from.StoresLike(spec)) {
    tensor->Redefine(std::move(spec));
    return tensor;
  }
  ASSIGN_OR_RETURN(std::shared_ptr<Tensor> copy,
                   Tensor::Create(std::move(spec), tensor->owned_slots(), tensor->budget(),
                                  Tensor::Start::kLoaded));
  copy->SetLost(tensor->lost());
  Tensor::Cursor cursor;
  std::vector<std::byte> page;
  for (; const std::optional<uint32_t> block = tensor->CopyNext(cursor, ~SlotSet(), page);
       page.clear()) {
    if (!page.empty())
      RETURN_IF_ERROR(copy->Insert(*block, ConvertPage(from, copy->spec(), *block, page, steps)));
  }
  RETURN_IF_ERROR(copy->FinishLoad(1));
  return copy;
}

}  // namespace paramd
