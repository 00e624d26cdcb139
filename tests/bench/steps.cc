// The timed steps, as C functions, so that the peers' own harness can check, pin and time them.
// Each calls the C++ interface as a trainer would. A failure ends the process.

#include <atomic>
#include <barrier>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "client/admin.h"
#include "client/client.h"
#include "client/updater/updater.h"
#include "optimizer/config.h"
#include "optimizer/local_tensor.h"
#include "proto/base/environment.h"

namespace paramd {
namespace {

struct Bench {
  std::optional<Client> client;
  // Set by whichever function prepared the workload.
  std::function<void()> step;
  std::optional<SharedBuffer> shared;
};

v1::OptimizerConfig ConfigOf(const char* text) {
  v1::OptimizerConfig config;
  CHECK_OK(ParseText(text, config));
  return config;
}

absl::Span<float> Floats(float* data, size_t size) { return {data, size}; }

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, readability-identifier-naming)
extern "C" {

Bench* bench_open(const char* address, size_t transport, size_t encoding) {
  auto bench = std::make_unique<Bench>();
  if (address != nullptr)
    bench->client =
        Client::Connect(address, {.transport = static_cast<Transport>(transport),
                                  .gradient_encoding = static_cast<v1::Encoding>(encoding),
                                  .weight_encoding = static_cast<v1::Encoding>(encoding)})
            .value();
  return bench.release();
}

void bench_close(Bench* bench) { delete bench; }

void bench_step(Bench* bench) { bench->step(); }

// Creates a tensor from a definition in text format, with `size` first values, if any.
void bench_create(Bench* bench, const char* text, float* values, size_t size) {
  NewTensor tensor{.values = Floats(values, size)};
  CHECK_OK(ParseText(text, tensor.definition));
  CHECK_OK(bench->client.value().Create(tensor));
}

// The step is a push-pull of the parameters w0, w1 and so on.
void bench_prepare_dense(Bench* bench, size_t count, size_t size, float** gradients,
                         float** weights) {
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  for (size_t i = 0; i < count; ++i) {
    inputs.emplace_back(absl::StrCat("w", i), Floats(gradients[i], size));
    outputs.emplace_back(absl::StrCat("w", i), Floats(weights[i], size));
  }
  bench->step = [=] { CHECK_OK(bench->client.value().PushPull(inputs, outputs)); };
}

// The same in shared buffers, which start with the gradients. Returns the weights.
float* bench_prepare_shared(Bench* bench, size_t count, size_t size, float** gradients) {
  if (!bench->shared)
    bench->shared = SharedBuffer::Allocate(2 * count * size * sizeof(float)).value();
  float* const all = bench->shared->As<float>().data();
  std::vector<float*> arrays(2 * count);
  for (size_t i = 0; i < arrays.size(); ++i) arrays[i] = all + (i * size);
  for (size_t i = 0; i < count; ++i) std::copy_n(gradients[i], size, arrays[i]);
  bench_prepare_dense(bench, count, size, arrays.data(), &arrays[count]);
  return arrays[count];
}

// Each of `trainers` threads push-pulls w0, w1 and so on. Returns their pushes a second.
size_t bench_crowd(Bench* /*bench*/, const char* address, size_t trainers, size_t count,
                   size_t size, size_t milliseconds) {
  std::atomic<size_t> pushes = 0;
  std::vector<absl::Time> times;
  std::barrier together(static_cast<ptrdiff_t>(trainers),
                        [&]() noexcept { times.push_back(Now()); });
  std::vector<std::jthread> threads;
  threads.reserve(trainers);
  for (uint32_t rank = 0; rank < trainers; ++rank) {
    threads.emplace_back([&, rank] {
      Bench own{
          Client::Connect(address, {.rank = rank, .trainers = static_cast<uint32_t>(trainers)})
              .value()};
      std::vector<std::vector<float>> memory(2 * count, std::vector<float>(size, 0.5F));
      std::vector<float*> arrays(memory.size());
      std::ranges::transform(memory, arrays.begin(),
                             [](std::vector<float>& array) { return array.data(); });
      bench_prepare_dense(&own, count, size, arrays.data(), &arrays[count]);
      own.step();
      together.arrive_and_wait();
      for (const absl::Time end = times[0] + absl::Milliseconds(milliseconds); Now() < end;
           ++pushes)
        own.step();
      own.client.reset();  // Or a round would wait for it.
      together.arrive_and_wait();
    });
  }
  threads.clear();
  return static_cast<size_t>(static_cast<double>(pushes) /
                             absl::ToDoubleSeconds(times[1] - times[0]));
}

void bench_assign_rows(Bench* bench, const uint64_t* ids, size_t count, size_t dim, float* rows) {
  CHECK_OK(bench->client.value().Assign("table", {ids, count}, Floats(rows, count * dim)));
}

void bench_pull_then_push(Bench* bench, const uint64_t* ids, size_t count, size_t dim, float* rows,
                          float* gradients) {
  CHECK_OK(bench->client.value().Pull("table", {ids, count}, Floats(rows, count * dim)));
  CHECK_OK(bench->client.value().Push("table", {ids, count}, Floats(gradients, count * dim)));
}

void bench_save(Bench* bench, const char* name) {
  CHECK_OK(Admin(bench->client.value()).SaveSnapshot(name));
}

void bench_restore(Bench* bench, const char* name) {
  CHECK_OK(Admin(bench->client.value()).Restore(name));
}

// The step is the kernel alone or, if `reads_first`, after one read of the gradient.
void bench_prepare_kernel(Bench* bench, const char* config, size_t size, float* weights,
                          float* gradient, bool reads_first) {
  const Spec spec =
      Spec::Create(Parameter("w", {size}, Array(), ConfigOf(config)).definition).value();
  const auto tensor = std::make_shared<LocalTensor>(
      LocalTensor::Create(spec, AsMutableBytes(Floats(weights, size)).data()).value());
  const Bytes bytes = AsBytes(Floats(gradient, size));
  bench->step = [=] {
    CHECK(!reads_first || IsSafeGradient(v1::FLOAT32, bytes));
    tensor->Step({}, bytes.data(), {}, 1);
  };
}

void bench_prepare_updater(Bench* bench, const char* config, size_t size, float* weights,
                           float* gradient) {
  v1::UpdaterConfig settings;
  *settings.mutable_optimizer() = ConfigOf(config);
  const auto updater = std::make_shared<Updater>(Updater::Open(settings).value());
  CHECK_OK(updater->AddParameter("w", {size}, Floats(weights, size)));
  CHECK_OK(updater->Start());
  bench->step = [=] {
    CHECK_OK(updater->Update("w", Floats(gradient, size)));
    CHECK_OK(updater->FinishBatch());
  };
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, readability-identifier-naming)

}  // namespace paramd
