// What calls take: views of the caller's memory, and definitions of tensors.

#ifndef PARAMD_CLIENT_TENSORS_H_
#define PARAMD_CLIENT_TENSORS_H_

#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "proto/base/bytes.h"
#include "proto/layout.h"
#include "proto/paramd.pb.h"

namespace paramd {

using Ids = absl::Span<const uint64_t>;

// Elements to read, such as a std::vector<float> or an absl::Span<const double>. It owns nothing.
struct Array {
  Array() = default;
  Array(v1::ElementType type, Bytes bytes) : type(type), bytes(bytes) {}
  template <std::ranges::contiguous_range Range>
  Array(const Range& elements)  // NOLINT(*-explicit-constructor)
      : Array(TypeOf<std::ranges::range_value_t<Range>>(), AsBytes(elements)) {}

  v1::ElementType type = v1::FLOAT32;
  Bytes bytes;
};

// Elements to overwrite. It owns nothing.
struct MutableArray {
  MutableArray() = default;
  MutableArray(v1::ElementType type, MutableBytes bytes) : type(type), bytes(bytes) {}
  template <typename T>
  MutableArray(absl::Span<T> elements)  // NOLINT(*-explicit-constructor)
      : MutableArray(TypeOf<T>(), AsMutableBytes(elements)) {}
  template <typename T>
  MutableArray(std::vector<T>& elements)  // NOLINT(*-explicit-constructor)
      : MutableArray(absl::MakeSpan(elements)) {}

  v1::ElementType type = v1::FLOAT32;
  MutableBytes bytes;
};

// A whole dense parameter, or one row of a table for each id. Ids may repeat.
template <typename Elements>
struct Named {
  Named(std::string name, Elements values) : name(std::move(name)), values(values) {}
  Named(std::string name, Ids ids, Elements values)
      : name(std::move(name)), ids(ids), values(values) {}

  std::string name;
  std::optional<Ids> ids;
  Elements values;
  // Each array of optimizer state follows the weights, of the parameter or of each row.
  bool with_state = false;
};

struct Input : Named<Array> {
  using Named::Named;

  // No gradient this time. Other trainers do not wait for one, and a round counts it as zero.
  static Input Absent(std::string name) {
    Input input(std::move(name), Array());
    input.absent = true;
    return input;
  }

  // The rate of this gradient, in place of the push's.
  std::optional<double> lr;
  // SGD's or RMSprop's momentum, or Adam's beta1, for this gradient alone.
  std::optional<double> momentum;
  bool absent = false;
};

// One state of a tensor's weights.
struct Version {
  bool operator==(const Version&) const = default;

  // As TensorInfo.version.
  uint64_t number = 0;
  // Tells a tensor from an earlier one of the same name.
  uint64_t generation = 0;
};

struct Output : Named<MutableArray> {
  using Named::Named;

  // In a pull: first wait until the tensor has reached this Version::number.
  uint64_t at_least = 0;
  // In a pull: `values` hold this version already, and are not sent again if it is still current.
  std::optional<Version> have;
  // If set, receives a version whose every push the weights include.
  Version* version = nullptr;
  // Of a table: an id without a row reads as this value, and not as its initial row.
  std::optional<double> missing;
  // Of a table: `values` get a uint32 for each id, which is 1 if it has a row.
  bool presence = false;
  // The weights travel as they are, whatever the client's weight_encoding.
  bool exact = false;
};

// How far a pass over a table has got. Start with a default one.
struct ScanCursor {
  bool done = false;
  // As in TensorInfo and ScanRequest.
  uint64_t origin = 0;
  uint64_t position = 0;
};

struct ScanOptions {
  enum class Content : uint8_t {
    kWeights,
    kWithState,
    // No values, and also the ids that are being counted for admission: all that Delete would
    // change.
    kIdsOnly,
  };
  Content content = Content::kWeights;
  // About so many rows make a batch. 0 stands for as many as take 16 MiB.
  size_t batch_rows = 0;
};

// Some rows of a table, in no fixed order.
struct RowBatch {
  std::vector<uint64_t> ids;
  v1::ElementType type = v1::FLOAT32;
  // A row for each id.
  std::vector<std::byte> values;
};

// A gradient that was dropped or damped: as too stale, or as too late for its round.
struct StaleGradient {
  std::string name;
  // How many versions it was behind. 0 for one that missed its round.
  uint64_t staleness = 0;
  // The share of the rate at which it stepped: 0 if it was dropped.
  double damping = 0;
};

struct PushOptions {
  // The rate of this push, in place of each optimizer's rate and schedule.
  std::optional<double> lr;
  // How many samples the gradients come from.
  uint64_t samples = 1;
  // Up to 4 KiB, such as a position in the data. It is kept with the push's first tensor, under the
  // client's rank, once that has stepped. Client::Record returns it.
  std::optional<std::string> record;
  // If set, receives the gradients that were not applied in full. Otherwise some are logged.
  std::vector<StaleGradient>* stale = nullptr;
  // As in PushRequest. A probe takes no step. It is how trainers learn the norm of a round's mean
  // before they push their gradients, clipped.
  bool probe = false;
  bool veto = false;
  // If set, receives what the rounds have found, over all shards.
  v1::RoundReport* round = nullptr;
};

// A tensor to create.
struct NewTensor {
  // As in Parameter(...).In(Sync({.trainers = 4})).
  NewTensor In(v1::Mode mode) && {
    *definition.mutable_mode() = std::move(mode);
    return std::move(*this);
  }

  v1::Definition definition;
  // The first values of a dense parameter that has no initializer.
  Array values;
};

// A dense parameter that starts from `values`. With an empty optimizer config it is not trainable.
NewTensor Parameter(std::string name, const std::vector<uint64_t>& shape, Array values,
                    v1::OptimizerConfig optimizer);

// A dense parameter that the shards initialise.
NewTensor Parameter(std::string name, const std::vector<uint64_t>& shape, v1::Initializer init,
                    v1::OptimizerConfig optimizer, v1::ElementType type = v1::FLOAT32);

// A second name for a tensor, as for tied weights. Gradients pushed under both names are summed.
NewTensor SharedName(std::string name, const v1::Definition& target);

// A table. Without `init`, its rows start as N(0, 1).
NewTensor EmbeddingTable(std::string name, uint32_t dim, v1::OptimizerConfig optimizer,
                         std::optional<v1::Initializer> init = std::nullopt,
                         v1::ElementType type = v1::FLOAT32);

}  // namespace paramd

#endif  // PARAMD_CLIENT_TENSORS_H_
