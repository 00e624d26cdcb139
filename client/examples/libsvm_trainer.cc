// Trains a classifier on a LIBSVM file: in this process or, with --endpoint, on a cluster.

#include <algorithm>
#include <iostream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "client/ctl/command_line.h"
#include "client/examples/classifier.h"
#include "client/examples/libsvm.h"
#include "client/updater/updater.h"
#include "optimizer/config.h"
#include "proto/limits.h"
#include "proto/status_macros.h"

namespace paramd::example {
namespace {

constexpr size_t kBatchSize = 32;
constexpr size_t kMaxClasses = 10'000;

struct Flags {
  std::string train;
  std::string test;
  std::string config;
  std::optional<std::string> endpoint;
  std::optional<size_t> epochs;
  size_t rank = 0;
  size_t trainers = 1;
  std::string mode;
};

// What each --mode adds to the config.
const std::map<std::string, std::string> kModes = {
    {"async", ""},
    {"damped", "mode { staleness: 4 on_stale: DAMP }"},
    {"sync", "mode { kind: SYNC }"},
    {"bounded", "mode { kind: BOUNDED staleness: 2 }"},
    {"delta", "local_steps { every: 4 }"},
    {"elastic", "local_steps { every: 4 elastic: 0.25 }"}};

std::vector<const Sample*> ShareOf(const std::vector<Sample>& samples, size_t rank,
                                   size_t trainers) {
  std::vector<const Sample*> share;
  for (size_t i = rank; i < samples.size(); i += trainers) share.push_back(&samples[i]);
  return share;
}

absl::Status Train(const Flags& flags, const std::vector<Sample>& samples, Classifier& model) {
  const size_t epochs = flags.epochs.value_or(std::clamp<size_t>(60'000 / samples.size(), 2, 100));
  std::vector<const Sample*> share = ShareOf(samples, flags.rank, flags.trainers);
  std::mt19937_64 random(flags.rank);
  for (size_t epoch = 1; epoch <= epochs && !share.empty(); ++epoch) {
    std::ranges::shuffle(share, random);
    double loss = 0;
    for (size_t first = 0; first < share.size(); first += kBatchSize) {
      const Classifier::Batch batch = Classifier::Batch(share).subspan(first, kBatchSize);
      const absl::StatusOr<double> batch_loss = model.Train(batch);
      // After a restore the batch is dropped, and training goes on from the restored weights.
      if (!absl::IsAborted(batch_loss.status())) RETURN_IF_ERROR(batch_loss.status());
      loss += batch_loss.value_or(0) * static_cast<double>(batch.size()) /
              static_cast<double>(share.size());
    }
    if (epoch % ((epochs + 4) / 5) == 0 || epoch == epochs) {
      std::cout << absl::StrFormat("trainer %d: epoch %d of %d, loss %.4f\n", flags.rank, epoch,
                                   epochs, loss)
                << std::flush;
    }
  }
  return absl::OkStatus();
}

absl::Status Evaluate(const std::vector<Sample>& samples, Classifier& model) {
  const std::vector<const Sample*> all = ShareOf(samples, 0, 1);
  size_t correct = 0;
  for (size_t first = 0; first < all.size(); first += kBatchSize) {
    ASSIGN_OR_RETURN(const size_t count,
                     model.CountCorrect(Classifier::Batch(all).subspan(first, kBatchSize)));
    correct += count;
  }
  std::cout << absl::StrFormat("accuracy %.3f\n",
                               static_cast<double>(correct) / static_cast<double>(all.size()));
  return absl::OkStatus();
}

absl::Status Run(const Flags& flags) {
  if (flags.rank >= flags.trainers)
    return absl::InvalidArgumentError("--rank must be below --trainers");
  ASSIGN_OR_RETURN(const std::vector<Sample> training, ReadLibsvm(flags.train));
  ASSIGN_OR_RETURN(const std::vector<Sample> test,
                   flags.test.empty() ? std::vector<Sample>() : ReadLibsvm(flags.test));
  ASSIGN_OR_RETURN(v1::UpdaterConfig config,
                   flags.config.empty() ? ParseUpdaterConfig("optimizer { adagrad { lr: 0.05 } }")
                                        : ReadUpdaterConfig(flags.config));
  if (flags.endpoint) config.set_endpoint(*flags.endpoint);

  config.set_rank(flags.rank);
  config.set_trainers(flags.trainers);
  v1::UpdaterConfig mode;
  if (!flags.mode.empty()) RETURN_IF_ERROR(ParseText(kModes.at(flags.mode), mode));
  config.MergeFrom(mode);
  ASSIGN_OR_RETURN(Updater updater, Updater::Open(config));
  Classifier model(updater, training);
  if (model.classes() < 2 || model.classes() > kMaxClasses) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d distinct labels; a classifier takes 2 to %d", flags.train,
                        model.classes(), kMaxClasses));
  }
  RETURN_IF_ERROR(model.Start());
  RETURN_IF_ERROR(Train(flags, training, model));
  RETURN_IF_ERROR(updater.Pause());
  if (config.has_averaging()) RETURN_IF_ERROR(updater.SwapInAverage());
  return test.empty() ? absl::OkStatus() : Evaluate(test, model);
}

}  // namespace
}  // namespace paramd::example

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using paramd::AddOption;
  using paramd::WholeNumber;
  paramd::example::Flags flags;
  CLI::App app("Trains an embedding table under a dense layer on a LIBSVM file.", "libsvm_trainer");
  app.add_option("--train", flags.train, "The training set")->required();
  app.add_option("--test", flags.test, "Held-out samples, to print the accuracy on");
  app.add_option("--config", flags.config, "An updater config [Adagrad at a rate of 0.05]");
  app.add_option("--endpoint", flags.endpoint, "Any shard's address, in place of the config's");
  AddOption(app, "--epochs", flags.epochs, WholeNumber(0, UINT32_MAX),
            "0 only evaluates [enough for 60,000 samples, from 2 to 100]");
  AddOption(app, "--trainers", flags.trainers, WholeNumber(1, paramd::kMaxRanks),
            "How many processes share the training set [1]");
  AddOption(app, "--rank", flags.rank, WholeNumber(0, paramd::kMaxRanks - 1),
            "Which of them this is [0]");
  app.add_option("--mode", flags.mode, "How the trainers work together [async]")
      ->transform(CLI::IsMember(paramd::example::kModes, CLI::ignore_case));
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = paramd::example::Run(flags);
  if (!status.ok()) std::cerr << "libsvm_trainer: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
