// The readers of safetensors files, updater configs, and Paddle's configs and states.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "client/internal/files/safetensors.h"
#include "client/updater/config.h"
#include "optimizer/local_tensor.h"
#include "optimizer/paddle/messages.h"
#include "server/api/access.h"
#include "tests/support/fake_file_system.h"

namespace paramd {
namespace {

void ReadSafetensors(const std::string& bytes) {
  const testing::StringSource source("file", bytes);
  const absl::StatusOr<internal::Safetensors> file = internal::Safetensors::Parse(source);
  if (!file.ok()) return;
  for (const auto& [name, tensor] : file->tensors) {
    std::vector<std::byte> values(tensor.elements() * SizeOf(tensor.type));
    CHECK_OK(tensor.Read(0, absl::MakeSpan(values)));
  }
}

// An optimizer that is accepted can take a step.
absl::StatusOr<Spec> StepWith(v1::Definition definition) {
  definition.set_name("w");
  definition.add_shape(2);
  absl::StatusOr<Spec> spec = Spec::Create(definition);
  if (!spec.ok() || !spec->optimizer.trainable()) return spec;
  std::vector<float> values = {1, -2};
  LocalTensor::Create(*spec, AsMutableBytes(values).data())
      .value()
      .Step({}, AsBytes(values).data(), {}, 3);
  return spec;
}

// The first byte is the length of the config, and the state follows that.
void ReadPaddle(std::string_view bytes) {
  if (bytes.empty()) return;
  const std::string_view config = bytes.substr(1, static_cast<uint8_t>(bytes[0]));
  const absl::StatusOr<v1::OptimizerConfig> optimizer = FromPaddleConfig(config);
  if (!optimizer.ok()) return;
  v1::Definition definition;
  *definition.mutable_optimizer() = *optimizer;
  ParsePaddleState(bytes.substr(1 + config.size()), StepWith(definition).value()).IgnoreError();
}

void ReadUpdaterConfigs(std::string_view text) {
  for (const bool json : {false, true}) {
    const absl::StatusOr<v1::UpdaterConfig> config = ParseUpdaterConfig(text, json);
    if (!config.ok()) continue;
    v1::Definition definition;
    Configure(*config, definition);
    StepWith(definition).IgnoreError();
  }
}

}  // namespace
}  // namespace paramd

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(data, data + size);
  paramd::ReadSafetensors(bytes);
  paramd::ReadPaddle(bytes);
  paramd::ReadUpdaterConfigs(bytes);
  paramd::Access::Parse(std::string(data, data + size)).IgnoreError();
  return 0;
}
