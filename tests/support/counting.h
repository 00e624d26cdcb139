// The counting workload. With SGD at rate 1 and gradients of 1, every weight is minus the number of
// pushes applied, so a push that is lost, doubled or half applied shows at once.

#ifndef PARAMD_TESTS_SUPPORT_COUNTING_H_
#define PARAMD_TESTS_SUPPORT_COUNTING_H_

#include <cstdint>
#include <vector>

#include "client/client.h"
#include "tests/support/cluster.h"

namespace paramd::testing {

// A dense parameter "w" of four blocks and a table "rows", both on every one of three shards.
class Counting {
 public:
  static constexpr uint64_t kElements = (3 * kBlockBytes / sizeof(float)) + 5;
  static constexpr uint32_t kDim = 4;

  static void Create(Client& client, const v1::Mode& mode = {}) {
    Must(client.Create({Parameter("w", {kElements}, Constant(0), SGD({.lr = 1})).In(mode),
                        EmbeddingTable("rows", kDim, SGD({.lr = 1}), Constant(0)).In(mode)}));
  }

  absl::Status Push(Client& client, const PushOptions& options = {}) const {
    return client.Push({{"w", ones_}, {"rows", ids_, row_ones_}}, options);
  }

  // Minus the weights: those of "w", then those of "rows".
  absl::StatusOr<Floats> Counts(Client& client) const {
    Floats counts(ones_.size() + row_ones_.size());
    const absl::Span<float> all = absl::MakeSpan(counts);
    RETURN_IF_ERROR(
        client.Pull({{"w", all.first(kElements)}, {"rows", ids_, all.subspan(kElements)}}));
    for (float& count : counts) count = -count;
    return counts;
  }

  // The count that every weight shows, or -1 if they differ.
  int64_t Count(Client& client) const {
    const auto [low, high] = std::ranges::minmax(Must(Counts(client)));
    return low == high ? static_cast<int64_t>(low) : -1;
  }

  void PushTimes(Client& client, int times) const {
    for (int i = 0; i < times; ++i) Must(Push(client));
  }

  const std::vector<uint64_t>& ids() const { return ids_; }

 private:
  const Floats ones_ = Floats(kElements, 1);
  const std::vector<uint64_t> ids_ = Sequence(100);
  const Floats row_ones_ = Floats(ids_.size() * kDim, 1);
};

}  // namespace paramd::testing

#endif  // PARAMD_TESTS_SUPPORT_COUNTING_H_
