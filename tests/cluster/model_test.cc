// Seeded random operations, against a model too simple to be wrong. All numbers are small integers
// and halves of them, so there is no rounding.

#include <array>
#include <map>
#include <random>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "tests/support/cluster.h"

namespace paramd::testing {
namespace {

// A dense parameter is a table with the one row 0.
struct ModelTensor {
  bool is_table = false;
  size_t width = 0;
  float initial = 0;
  float lr = 0.5;
  uint64_t step = 0;
  std::map<uint64_t, Floats> rows;

  Floats Row(uint64_t id) const { return rows.contains(id) ? rows.at(id) : Floats(width, initial); }
};

using Model = std::map<std::string, ModelTensor>;

class RandomOperations : public ::testing::TestWithParam<std::tuple<int, int>> {
 protected:
  static int shards() { return std::get<0>(GetParam()); }
  static int seed() { return (100 * shards()) + std::get<1>(GetParam()); }
  // Each has its own idea of the catalog, which the others' work outdates.
  Client& AnyClient() { return clients_[Below(clients_.size())]; }
  // A write to a tensor that another client has restored or replaced is refused once, whole.
  void Call(absl::FunctionRef<absl::Status(Client&)> call) {
    Client& client = AnyClient();
    const absl::Status status = call(client);
    EXPECT_OK(absl::IsAborted(status) ? call(client) : status);
  }
  size_t Below(size_t limit) { return random_() % limit; }
  std::string AnyName() { return absl::StrCat("n", Below(6)); }

  std::vector<uint64_t> AnyIds(const ModelTensor& tensor) {
    std::vector<uint64_t> ids(tensor.is_table ? Below(Below(8) == 0 ? 3000 : 20) : 1);
    for (uint64_t& id : ids) id = tensor.is_table ? Below(2000) * 0x0123456789ABCDEF : 0;
    return ids;
  }

  void Create() {
    const std::string name = AnyName();
    if (model_.contains(name)) return;
    ModelTensor& tensor =
        model_[name] = {.is_table = Below(2) == 0, .initial = static_cast<float>(Below(5))};
    tensor.width = tensor.is_table ? 1 + Below(Below(3) == 0 ? 300 : 9)
                                   : 1 + Below(Below(3) == 0 ? 600'000 : 50);
    ASSERT_OK(AnyClient().Create(
        tensor.is_table
            ? EmbeddingTable(name, tensor.width, SGD({.lr = 0.5}), Constant(tensor.initial))
            : Parameter(name, {tensor.width}, tensor.Row(0), SGD({.lr = 0.5}))));
  }

  // A push, an assign or an add of some of the tensors.
  void Write() {
    const size_t kind = Below(4);
    std::map<std::string, std::pair<std::vector<uint64_t>, Floats>> arguments;
    std::vector<Input> inputs;
    for (auto& [name, tensor] : model_) {
      if (Below(2) == 0) continue;
      auto& [ids, values] = arguments[name];
      ids = AnyIds(tensor);
      for (const uint64_t id : ids) {
        Floats row = tensor.Row(id);
        for (float& weight : row) {
          const float value = values.emplace_back(static_cast<float>(Below(9)) - 4);
          weight = kind == 0 ? value : weight + (value * (kind == 1 ? 1 : -tensor.lr));
        }
        tensor.rows[id] = std::move(row);
      }
      tensor.step += kind >= 2 ? 1 : 0;
      inputs.push_back(tensor.is_table ? Input(name, ids, values) : Input(name, values));
    }
    if (kind == 0) Call([&](Client& client) { return client.Assign(inputs); });
    if (kind == 1) Call([&](Client& client) { return client.Add(inputs); });
    if (kind == 2) Call([&](Client& client) { return client.Push(inputs); });
    if (kind == 3) Read(inputs);
  }

  // Pulls some of the tensors, in one trip with `gradients`.
  void Read(const std::vector<Input>& gradients) {
    std::map<std::string, std::pair<std::vector<uint64_t>, Floats>> results;
    std::vector<Output> outputs;
    for (const auto& [name, tensor] : model_) {
      if (Below(2) == 0) continue;
      auto& [ids, values] = results[name];
      ids = AnyIds(tensor);
      values.resize(ids.size() * tensor.width);
      outputs.push_back(tensor.is_table ? Output(name, ids, values) : Output(name, values));
    }
    Call([&](Client& client) { return client.PushPull(gradients, outputs); });
    for (const auto& [name, result] : results) {
      Floats expected;
      for (const uint64_t id : result.first)
        std::ranges::copy(model_[name].Row(id), std::back_inserter(expected));
      ASSERT_TRUE(result.second == expected) << name;
    }
  }

  void List() {
    const std::vector<v1::TensorInfo> infos = Must(AnyClient().List());
    ASSERT_THAT(infos, SizeIs(model_.size()));
    for (const v1::TensorInfo& info : infos) {
      const ModelTensor& tensor = model_.at(info.definition().name());
      EXPECT_EQ(info.step(), tensor.step);
      EXPECT_EQ(info.rows(), tensor.is_table ? tensor.rows.size() : 0);
    }
  }

  void Operate() {
    Admin admin(AnyClient());
    const std::string name = AnyName();
    const Code found = model_.contains(name) ? Code::kOk : Code::kNotFound;
    const size_t choice = Below(5);
    if (choice == 0) {
      EXPECT_STATUS(AnyClient().Remove(name), found);
      model_.erase(name);
    } else if (choice == 1) {
      const auto lr = static_cast<float>(Below(3));
      EXPECT_STATUS(admin.SetLearningRate(name, lr), found);
      if (found == Code::kOk) model_[name].lr = lr;
    } else if (choice == 2 && !model_.empty()) {
      ASSERT_OK(admin.SaveSnapshot(absl::StrCat(saved_.size())));
      saved_.push_back(model_);
    } else if (choice == 3 && !saved_.empty()) {
      const size_t snapshot = Below(saved_.size());
      ASSERT_OK(admin.Restore(absl::StrCat(snapshot)));
      model_ = saved_[snapshot];
    } else {
      const int shard = static_cast<int>(Below(cluster_.shards()));
      cluster_.Stop(shard);
      cluster_.Start(shard);
    }
  }

  std::mt19937_64 random_{static_cast<uint64_t>(seed())};
  Cluster cluster_{shards()};
  std::array<Client, 3> clients_{cluster_.Connect(), cluster_.Connect(), cluster_.Connect()};
  Model model_;
  std::vector<Model> saved_;
};

TEST_P(RandomOperations, AgreeWithTheModel) {
  for (int i = 0; i < 300 && !HasFailure(); ++i) {
    SCOPED_TRACE(absl::StrCat("seed=", seed(), ", operation ", i));
    const size_t choice = Below(12);
    if (choice == 0) Create();
    if (choice == 1) List();
    if (choice == 2) Operate();
    if (choice >= 3 && choice < 6) Read({});
    if (choice >= 6) Write();
  }
}

INSTANTIATE_TEST_SUITE_P(ShardsAndSeeds, RandomOperations,
                         ::testing::Combine(::testing::Values(1, 2, 4), ::testing::Range(0, 4)));

}  // namespace
}  // namespace paramd::testing
