// Folding throughput on one thread. Each case takes turns with its yardstick, and reports the ratio
// of their best times: `of_plain_pass` or `of_eigen_gemm`, where 1 is as fast as the yardstick.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <random>

#include "lowbit/bench/yardsticks.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/kernels/loops.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {
namespace {

using enum ElementType;

// Seeded values between 1 and 7, which every type holds. A long tensor repeats them.
Tensor Filled(ElementType type, const Ints& extents, size_t seed = 0) {
  std::mt19937 random(ElementCount(extents) + seed);
  std::vector<double> values(4096);
  for (double& value : values) value = std::uniform_real_distribution(1.0, 7.0)(random);
  const Tensor pattern = Tensor::FromReals(type, {std::ssize(values)}, values);
  Tensor tensor = Tensor::Allocate(type, extents).value();
  for (int64_t done = 0; done < tensor.byte_size(); done += pattern.byte_size()) {
    std::memcpy(tensor.mutable_data() + done, pattern.data(),
                std::min(pattern.byte_size(), tensor.byte_size() - done));
  }
  return tensor;
}

// Processor time, which other programs disturb less than they do the wall clock.
double Seconds(int64_t repeats, absl::FunctionRef<void()> work) {
  const std::clock_t start = std::clock();
  for (int64_t i = 0; i < repeats; ++i) {
    work();
    benchmark::ClobberMemory();
  }
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / static_cast<double>(repeats);
}

// `size` counts the elements or products of one run.
void Race(benchmark::State& state, int64_t size, const char* counter,
          absl::FunctionRef<void()> kernel, absl::FunctionRef<void()> yardstick) {
  // Each turn lasts long enough for the clock.
  const int64_t repeats = 1 + (1 << 21) / size;
  double best = Seconds(repeats, kernel);
  double best_yardstick = Seconds(repeats, yardstick);
  while (state.KeepRunningBatch(repeats)) {
    const double seconds = Seconds(repeats, kernel);
    state.SetIterationTime(seconds * static_cast<double>(repeats));
    best = std::min(best, seconds);
    best_yardstick = std::min(best_yardstick, Seconds(repeats, yardstick));
  }
  state.counters[counter] = best_yardstick / best;
  state.SetItemsProcessed(state.iterations() * size);
}

// One op of a chain, with the types of its operands after the first.
struct Link {
  Op op;
  std::vector<ElementType> parameters;
};

struct Chain {
  const char* name;
  ElementType input;
  std::vector<Link> links;
};

enum class Granularity : uint8_t { kTensor, kFirstAxis, kLastAxis };

// The size is that of the matrix in f32. The time covers building the lazy source and reading it.
void FoldChain(benchmark::State& state, const Chain& chain, Granularity granularity) {
  const Evaluator evaluator(KernelRegistry::Standard(), 1);
  const int64_t elements = state.range(0) / 4;
  int64_t columns = 32;
  while (columns * columns < elements) columns *= 2;
  const Tensor input = Filled(chain.input, {elements / columns, columns});
  const Ints extents[] = {{}, {elements / columns, 1}, {columns}};
  std::vector<Tensors> operands;
  for (const Link& link : chain.links) {
    Tensors& list = operands.emplace_back(1);
    for (const ElementType type : link.parameters) {
      list.push_back(Filled(type, extents[static_cast<size_t>(granularity)], list.size()));
    }
  }
  const auto fold = [&] {
    Tensor value = input;
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i][0] = std::move(value);
      value = evaluator.Defer(chain.links[i].op, operands[i]).value()[0];
    }
    return value;
  };
  Tensor output = Filled(fold().element(), input.extents());
  // Packed elements go through the plain pass a byte at a time.
  const int64_t words = std::min({elements, input.byte_size(), output.byte_size()});
  Race(
      state, elements, "of_plain_pass", [&] { fold().Read(0, elements, output.mutable_data()); },
      [&] {
        PlainPass(input.data(), static_cast<int>(input.byte_size() / words), output.mutable_data(),
                  static_cast<int>(output.byte_size() / words), words);
      });
  state.SetBytesProcessed(state.iterations() * (input.byte_size() + output.byte_size()));
}

void RegisterChains() {
  const Chain chains[] = {
      {"quantize", kF32, {{Quantize{.type = kI8}, {kF32, kI8}}}},
      {"quantize_i4", kF32, {{Quantize{.type = kI4}, {kF32, kI4}}}},
      {"quantize_f8", kF32, {{Quantize{.type = kF8E4M3}, {kF32}}}},
      {"fake_quantize", kF32, {{FakeQuantize{}, {kF32, kF32, kF32, kF32}}}},
      {"dequantize", kU8, {{Dequantize{}, {kF32, kU8}}}},
      {"dequantize_u4", kU4, {{Dequantize{}, {kF32, kU4}}}},
      {"convert_subtract_multiply",
       kU8,
       {{Convert{}, {}}, {kSubtract, {kF32}}, {kMultiply, {kF32}}}},
      {"scale_shift", kF32, {{ScaleShift{}, {kF32, kF32}}}},
      {"shift_codes", kI8, {{ShiftCodes{kU8, 128}, {}}}},
      {"convert_f16_f32", kF16, {{Convert{}, {}}}},
      {"convert_f32_f16", kF32, {{Convert{kF16}, {}}}},
      {"convert_bf16_f32", kBF16, {{Convert{}, {}}}},
      {"convert_f8_f32", kF8E4M3, {{Convert{}, {}}}},
      {"transpose_f32", kF32, {{Transpose{}, {}}}},
      {"transpose_i8", kI8, {{Transpose{}, {}}}},
  };
  const char* const suffixes[] = {"/per_tensor", "/first_axis", "/last_axis"};
  for (const Chain& chain : chains) {
    const int count = chain.links.back().parameters.empty() ? 1 : 3;
    for (int i = 0; i < count; ++i) {
      const std::string name = absl::StrCat(chain.name, count == 1 ? "" : suffixes[i]);
      benchmark::RegisterBenchmark(name.c_str(), FoldChain, chain, static_cast<Granularity>(i))
          ->Arg(4 << 10)
          ->Arg(1 << 20)
          ->Arg(16 << 20)
          ->Arg(256 << 20)
          ->UseManualTime();
    }
  }
}

// The yardstick multiplies f32 matrices with as many products, and needs no patches gathered.
void Contract(benchmark::State& state, const Op& op, const Tensors& inputs, int64_t rows,
              int64_t columns, int64_t depth) {
  const Evaluator evaluator(KernelRegistry::Standard(), 1);
  const std::vector<float> a(rows * depth, 1);
  const std::vector<float> b(depth * columns, 1);
  std::vector<float> c(rows * columns);
  Race(
      state, rows * columns * depth, "of_eigen_gemm",
      [&] { benchmark::DoNotOptimize(evaluator.Apply(op, inputs).value()); },
      [&] { EigenProduct(a.data(), b.data(), c.data(), rows, columns, depth); });
}

void MultiplyMatrices(benchmark::State& state, ElementType a, ElementType b, ElementType sum) {
  const int64_t rows = state.range(0);
  const int64_t columns = state.range(1);
  const int64_t depth = state.range(2);
  Contract(state, MatMul{.type = sum}, {Filled(a, {rows, depth}), Filled(b, {depth, columns})},
           rows, columns, depth);
}

void Convolve(benchmark::State& state, ElementType x, ElementType weights, ElementType sum) {
  const int64_t channels = state.range(0);
  const int64_t side = state.range(1);
  const int64_t taps = state.range(2);
  const Ints pads = {taps / 2, taps / 2};
  Contract(
      state, Convolution{.window = {.pads_begin = pads, .pads_end = pads}, .type = sum},
      {Filled(x, {1, channels, side, side}), Filled(weights, {channels, channels, taps, taps})},
      channels, side * side, channels * taps * taps);
}

void MatMulSizes(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"rows", "columns", "depth"})->UseManualTime();
  cases->Args({128, 3072, 768})->Args({1024, 1024, 1024})->Args({2048, 2048, 64});
}

void ConvolutionSizes(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"channels", "side", "taps"})->UseManualTime();
  cases->Args({64, 56, 3})->Args({256, 56, 1})->Args({256, 14, 3})->Args({512, 7, 3});
}

BENCHMARK_CAPTURE(MultiplyMatrices, f32, kF32, kF32, kF32)->Apply(MatMulSizes);
BENCHMARK_CAPTURE(MultiplyMatrices, u8_i8, kU8, kI8, kI32)->Apply(MatMulSizes);
BENCHMARK_CAPTURE(Convolve, f32, kF32, kF32, kF32)->Apply(ConvolutionSizes);
BENCHMARK_CAPTURE(Convolve, u8_i8, kU8, kI8, kI32)->Apply(ConvolutionSizes);

}  // namespace
}  // namespace lowbit

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::AddCustomContext("instruction_set", lowbit::SupportedLoops()->name);
  lowbit::RegisterChains();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
