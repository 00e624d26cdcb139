#include "server/job/round.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "optimizer/distinct_ids.h"
#include "proto/base/messages.h"

namespace paramd {
namespace {

struct Term {
  const BufferedGradient* gradient;
  double weight;
};

// The sum of safe gradients need not be safe.
double LargestGradient(v1::ElementType type) { return type == v1::FLOAT64 ? 0x1p511 : 0x1p63; }

// Applies a sum, and returns how many new rows did not fit.
using Stepper = absl::FunctionRef<uint64_t(Selection, Bytes sum)>;

void StepBlocks(v1::ElementType type, std::vector<Term>& terms, Stepper step) {
  std::ranges::stable_sort(terms, {}, [](const Term& term) { return term.gradient->block(); });
  Buffer buffer;
  for (auto term = terms.begin(); term != terms.end();) {
    const uint32_t block = term->gradient->block();
    const MutableBytes sum = buffer.Reserve(term->gradient->values().size());
    std::ranges::fill(sum, std::byte{0});
    for (; term != terms.end() && term->gradient->block() == block; ++term) {
      AddScaled(type, term->weight, term->gradient->values(), sum.data());
    }
    step({.block = block}, sum);
  }
}

uint64_t StepRows(const Layout& layout, uint64_t steps, const std::vector<Term>& terms,
                  Stepper step) {
  std::vector<uint64_t> all;
  for (const Term& term : terms)
    all.insert(all.end(), term.gradient->ids().begin(), term.gradient->ids().end());
  DistinctIds distinct;
  distinct.Assign(all);
  std::vector<std::byte> sums(distinct.ids().size() * layout.row_bytes());
  absl::Span<const uint32_t> places = distinct.places();
  for (const auto& [gradient, weight] : terms) {
    AddScaledRows(layout.type, layout.dim, weight, gradient->values().data(),
                  places.first(gradient->ids().size()), sums.data());
    places.remove_prefix(gradient->ids().size());
  }
  return step({.ids = distinct.ids(), .steps = steps}, sums);
}

}  // namespace

absl::Status BufferedGradient::Pack(const Tensor& tensor, PushId push, Selection selection,
                                    absl::Span<const Bytes> segments, MemoryBudget::Reach reach,
                                    std::vector<Ptr>& gradients) {
  const Layout& layout = tensor.spec().layout;
  absl::Cord values;
  for (const Bytes segment : segments)
    values.Append(absl::MakeCordFromExternal(AsText(segment), [] {}));
  CordReader reader(values);
  // A page of a state stream is of limited size.
  const size_t most_rows =
      layout.is_table() ? std::max<size_t>(kBlockBytes / layout.row_bytes(), 1) : 0;
  for (size_t left = values.size(); left > 0;) {
    const Bytes ids = AsBytes(selection.ids.subspan(0, most_rows));
    const size_t rows = ids.size() / sizeof(uint64_t);
    const size_t bytes = layout.is_table() ? rows * layout.row_bytes() : left;
    const size_t head = sizeof push + ids.size();
    TrainerMemory& memory = tensor.budget().trainers();
    if (!memory.TryTake(Charge(head + bytes), reach))
      return tensor.budget().Refusal(
          "the gradient of " + Quoted(tensor.spec().name()) + " for a round", values.size());
    auto gradient = std::make_shared<BufferedGradient>(memory, selection.block, rows, head + bytes);
    std::byte* const page = gradient->page_.data();
    WriteUnaligned(push, page);
    std::ranges::copy(ids, page + sizeof push);
    reader.CopyTo({page + head, bytes});
    gradients.push_back(std::move(gradient));
    selection.ids.remove_prefix(rows);
    left -= bytes;
  }
  return absl::OkStatus();
}

absl::Status BufferedGradient::Unpack(const Tensor& tensor, const SlotSet& slots, uint32_t block,
                                      Bytes page, std::vector<Ptr>& gradients) {
  const Layout& layout = tensor.spec().layout;
  const size_t stored_bytes = sizeof(uint64_t) + layout.row_bytes();
  const size_t bytes = page.size() - sizeof(PushId);
  if (page.size() < sizeof(PushId) ||
      (layout.is_table() ? bytes % stored_bytes != 0
                         : block >= layout.blocks() || bytes != layout.BlockBytes(block))) {
    return absl::DataLossError("a buffered gradient does not fit " + Quoted(tensor.spec().name()));
  }
  const auto push = ReadUnaligned<PushId>(page.data());
  page.remove_prefix(sizeof push);
  const size_t rows = layout.is_table() ? bytes / stored_bytes : 0;
  const Bytes values = page.subspan(rows * sizeof(uint64_t));
  std::vector<uint64_t> ids;
  std::vector<Bytes> segments;
  for (size_t row = 0; row < rows; ++row) {
    const auto id = ReadUnaligned<uint64_t>(&page[row * sizeof(uint64_t)]);
    if (!slots[RowSlot(id)]) continue;
    ids.push_back(id);
    segments.push_back(values.subspan(row * layout.row_bytes(), layout.row_bytes()));
  }
  if (!layout.is_table() && slots[BlockSlot(layout.name_hash, block)]) segments = {values};
  return Pack(tensor, push, {layout.is_table() ? 0 : block, ids}, segments,
              MemoryBudget::Reach::kAny, gradients);
}

void Round::TakeMomentum() {
  const auto first = std::ranges::find_if(
      contributions, [](const Contribution& one) { return one.terms.has_momentum(); });
  params.momentum =
      first == contributions.end() ? std::nullopt : std::optional(first->terms.momentum());
}

Round::Result Round::Apply(uint64_t generation, Tensor& tensor, ChangeLog& log) const {
  if (contributions.empty()) return {};  // All have been abandoned.
  const Spec& spec = tensor.spec();
  const v1::Mode::Reduction reduction = spec.mode().reduction();
  std::vector<Term> terms;
  for (const auto& [contribution, gradients] : contributions) {
    const double share =
        reduction == v1::Mode::BY_SAMPLES
            ? static_cast<double>(contribution.samples()) / static_cast<double>(params.samples)
            : 1;
    for (const BufferedGradient::Ptr& gradient : gradients)
      terms.push_back({gradient.get(), contribution.scale() * share});
  }
  Change change{.type = spec.layout.type, .step = spec.optimizer.Prepare(params)};
  if (reduction == v1::Mode::MEAN)
    change.step.gradient_scale /= static_cast<double>(contributions.size());
  if (reduction == v1::Mode::SUM && change.step.clip_value == 0)
    change.step.clip_value = LargestGradient(change.type);
  Result result;
  const auto step = [&](Selection selection, Bytes sum) -> uint64_t {
    if (!is_probe())
      return log.Apply({generation, tensor, change, params, selection, {&sum, 1}}, nullptr);
    const double norm = NormsOf(change.type, sum.data(), sum.size() / SizeOf(change.type)).l2 *
                        change.step.gradient_scale;
    result.squared_norm += norm * norm;
    return 0;
  };
  if (spec.layout.is_table()) {
    result.rows_skipped = StepRows(spec.layout, params.step - 1, terms, step);
  } else {
    StepBlocks(change.type, terms, step);
  }
  return result;
}

}  // namespace paramd
