#include "lowbit/passes/analysis/ranges.h"

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/resize.h"
#include "lowbit/ir/ops/slicing.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/tests/support/network.h"

namespace lowbit {
namespace {

using enum ElementType;

void ExpectWithinRanges(const Graph& graph, const Tensor& input, const Interval& bounds,
                        const Evaluator& evaluator) {
  const Ranges ranges(graph, evaluator, {bounds});
  const auto observe = [&](NodeId node, Tensors& results) {
    for (int i = 0; i < std::ssize(results); ++i) {
      const Interval& range = ranges[graph.output(node, i)];
      const Interval found = HullOf(results[i]);
      EXPECT_TRUE(range.Contains(found))
          << graph.Label(node) << " spans " << found.low << " to " << found.high << ", not "
          << range.low << " to " << range.high << "\n"
          << PrintGraph(graph);
      if (!IsContraction(graph.op(node)) || results[i].element() != ElementType::kI32) continue;
      EXPECT_TRUE(ranges.Sums(node).value_or(kAnyNumber).Contains(found)) << graph.Label(node);
    }
    return absl::OkStatus();
  };
  EXPECT_OK(evaluator.Run(graph, {input}, {.observe = observe}));
}

// Half of the elements lie at the ends of `range`.
Tensor Extreme(Random& random, ElementType type, IntSpan extents, const Interval& range) {
  const double width = range.high - range.low;
  std::vector<double> values(ElementCount(extents));
  for (double& value : values) {
    value = std::clamp(random.Real(range.low - width / 2, range.high + width / 2), range.low,
                       range.high);
  }
  return Tensor::FromReals(type, extents, values);
}

// Adds an op that keeps the shape [1, 4, 4, 4].
ValueId AddRandomOp(GraphBuilder& builder, Random& random, ValueId x, ValueId other) {
  const ElementType type = builder.element(x);
  const auto constant = [&](const Ints& extents, Interval range) {
    return builder.Constant(RandomTensor(random, type, extents, range));
  };
  const Window same = {.pads_begin = {1, 1}, .pads_end = {1, 1}};
  using U = Unary::Kind;
  using B = Binary::Kind;
  switch (random.Integer(0, 12)) {
    case 0:
      return builder.Add(Unary{random.OneOf({U::kAbs, U::kNegate, U::kSign, U::kRelu, U::kFloor,
                                             U::kRound, U::kTanh, U::kSigmoid, U::kErf, U::kSin})},
                         {x});
    case 1:
    case 2:
      return builder.Add(Binary{random.OneOf({B::kAdd, B::kSubtract, B::kMultiply, B::kMinimum,
                                              B::kMaximum, B::kPRelu})},
                         {x, random.Chance(0.5) ? other : constant({4, 1, 1}, {-2, 2})});
    case 3:
      return builder.Add(Activation{static_cast<Activation::Kind>(random.Integer(0, 6)), 0.3, 0.4},
                         {x});
    case 4:
      return builder.Add(Convolution{.transposed = random.Chance(0.5), .window = same},
                         {x, constant({4, 4, 3, 3}, {-0.3, 0.3}), constant({4}, {-1, 1})});
    case 5:
      return builder.Add(MatMul{}, {x, random.Chance(0.5) ? other : constant({4, 4}, {0, 1})});
    case 6:
      return builder.Add(
          Pool{random.OneOf({Pool::Kind::kMax, Pool::Kind::kAverage}), {3, 3}, same, false, false},
          {x});
    case 7:
      return builder.Add(
          kAdd, {other, builder.Add(Reduce{random.OneOf({Reduce::Kind::kSum, Reduce::Kind::kMean,
                                                         Reduce::Kind::kMin, Reduce::Kind::kL2}),
                                           Ints{1}, true},
                                    {x})});
    case 8:
      return builder.Add(Pad{},
                         {x, builder.List({0, 0, 1, -1, 0, 0, -1, 1}), constant({}, {-9, 9})});
    case 9: {
      const auto mode = random.OneOf({Resize::Mode::kLinear, Resize::Mode::kCubic});
      const ValueId larger = builder.Add(Resize{.mode = mode, .sizes = {1, 4, 7, 9}}, {x});
      return builder.Add(Resize{.sizes = {1, 4, 4, 4}}, {larger});
    }
    case 10:
      return random.Chance(0.5) ? builder.Add(Softmax{}, {x})
                                : builder.Add(Mvn{.axes = {1}, .epsilon = 1e-3}, {x});
    case 11:
      return builder.Add(FakeQuantize{16}, {x, constant({}, {-2, -1}), constant({}, {1, 2}),
                                            constant({}, {-3, 3}), constant({4, 1, 1}, {-3, 3})});
    default: {
      const ValueId scale = constant({}, {0.01, 0.2});
      const ValueId zero = builder.Scalar(kU8, random.Real(0, 255));
      const ValueId codes = builder.Add(Quantize{}, {x, scale, zero});
      const ValueId wrapped = builder.Add(kAdd, {codes, builder.Scalar(kU8, random.Real(0, 60))});
      return builder.Add(Dequantize{type}, {wrapped, scale, zero});
    }
  }
}

TEST(Ranges, HoldEveryValueOfRandomGraphs) {
  const Evaluator evaluator;
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    Random random(seed);
    const ElementType type = random.OneOf({kF32, kF32, kF16, kF64});
    Graph graph;
    GraphBuilder builder(graph);
    Values values = {builder.Input("x", {type, {1, 4, 4, 4}})};
    for (int i = 0; i < 6; ++i) {
      values.push_back(AddRandomOp(builder, random, values.back(), values[random.Integer(0, i)]));
    }
    builder.Output("y", values.back());
    ASSERT_OK(builder.status());
    const double low = static_cast<double>(random.Integer(-8, 2)) / 4;
    const Interval bounds = {low, low + static_cast<double>(random.Integer(0, 8)) / 4};
    ExpectWithinRanges(graph, Extreme(random, type, {1, 4, 4, 4}, bounds), bounds, evaluator);
  }
}

TEST(Ranges, HoldEveryValueOfLoweredNetworks) {
  Random random(1);
  for (const char* target : {"generic", "onnx", "openvino"}) {
    const Lowered lowered = Lower(Network(3, random.Chance(0.5)).graph(), target);
    ExpectWithinRanges(lowered.graph, Extreme(random, kF32, {2, 3, 8, 8}, {-9, 9}), kAnyNumber,
                       Evaluator());
  }
}

// A layer on u8 codes, with its zero points.
struct SingleLayer {
  Op op;
  Ints data;
  Ints weights;
  Ints data_zero;
  Ints weights_zero;
  bool weights_first = false;
};

// The layer is affine, so the response to each code alone says which end of its range to take.
Interval Reached(const Graph& graph, const Ints& extents, const Evaluator& evaluator) {
  const auto run = [&](const std::vector<double>& codes) {
    return evaluator.Run(graph, {Tensor::FromReals(kU8, extents, codes)}).value()[0].ToReals();
  };
  const size_t count = ElementCount(extents);
  const std::vector<double> base = run(std::vector<double>(count));
  std::vector<std::vector<double>> responses;
  for (size_t i = 0; i < count; ++i) {
    std::vector<double> codes(count);
    codes[i] = 1;
    responses.push_back(run(codes));
  }
  Interval reached = kNoNumber;
  for (size_t output = 0; output < base.size(); ++output) {
    for (const double sign : {-1, 1}) {
      std::vector<double> codes;
      codes.reserve(count);
      for (const auto& response : responses) {
        codes.push_back(sign * (response[output] - base[output]) > 0 ? 255 : 0);
      }
      reached = Hull(reached, run(codes)[output]);
    }
  }
  return reached;
}

TEST(Ranges, OfASingleLayerAreReachedBySomeInput) {
  const Window padded = {.pads_begin = {1}, .pads_end = {1}};
  const Evaluator evaluator;
  Random random(2);
  for (const SingleLayer& layer : std::vector<SingleLayer>{
           {MatMul{.type = kI32}, {2, 7}, {7, 3}, {2, 1}, {3}},
           {MatMul{true, true, kI32}, {7, 2}, {2, 3, 7}, {}, {2, 3, 1}},
           {MatMul{.type = kI32}, {7}, {7}, {}, {}},
           {MatMul{.type = kI32}, {1, 83}, {83, 3}, {}, {3}},
           {Convolution{.type = kI32}, {1, 21, 3}, {2, 21, 3}, {}, {2, 1, 1}},
           {MatMul{.type = kI32}, {5, 2}, {3, 5}, {}, {3, 1}, true},
           {Convolution{.window = padded, .type = kI32}, {1, 3, 4}, {4, 3, 3}, {}, {4, 1, 1}},
           {Convolution{.groups = 3, .type = kI32}, {1, 3, 3}, {6, 1, 3}, {1, 3, 1}, {}},
           {Convolution{true, {.strides = {2}}, 2, {}, {}, kI32}, {1, 4, 4}, {4, 2, 5}, {}, {}},
           {Convolution{true, {{2}, {2}}, 1, {}, {}, kI32}, {1, 2, 4}, {2, 2, 3}, {}, {1, 2, 1}}}) {
    Graph graph;
    GraphBuilder builder(graph);
    const auto constant = [&](ElementType type, const Ints& extents) {
      return builder.Constant(
          RandomTensor(random, type, extents, RangeOf(type == kI32 ? kI16 : type)));
    };
    Values inputs = {builder.Input("x", {kU8, Shape(layer.data)}), constant(kI8, layer.weights),
                     constant(kU8, layer.data_zero), constant(kI8, layer.weights_zero)};
    if (layer.weights_first) inputs = {inputs[1], inputs[0], inputs[3], inputs[2]};
    if (const auto* convolution = layer.op.As<Convolution>()) {
      const int64_t channels =
          convolution->transposed ? layer.weights[1] * convolution->groups : layer.weights[0];
      inputs.insert(inputs.begin() + Convolution::kBiasPort, constant(kI32, {channels}));
    }
    const ValueId y = builder.Add(layer.op, inputs);
    builder.Output("y", y);
    ASSERT_OK(builder.status());
    const Interval range = Ranges(graph, evaluator)[y];
    const Interval reached = Reached(graph, layer.data, evaluator);
    EXPECT_EQ(std::pair(range.low, range.high), std::pair(reached.low, reached.high))
        << PrintGraph(graph);
  }
}

class Unreadable final : public TensorSource {
  void Read(int64_t, int64_t, std::byte*) const override { ADD_FAILURE() << "weights were read"; }
};

TEST(Accumulator, ReadsNoWeightsWhenTheCodesDecide) {
  const Factor data = {{Dim(), 1000}, {0, 127}};
  const Factor weights = {
      {1000, 9}, {-128, 127}, Tensor::Lazy(kI8, {1000, 9}, std::make_shared<Unreadable>())};
  EXPECT_EQ(AccumulatorRange(MatMul{}, data, weights, RangeOf(kI32)),
            (Interval{-128 * 127 * 1000, 127 * 127 * 1000}));
  EXPECT_FALSE(PairsCanSaturate(MatMul{}, data, weights));
  EXPECT_EQ(AccumulatorRange(MatMul{}, {Shape::OfRank(2)}, {Shape::OfRank(2)}), std::nullopt);
}

TEST(Accumulator, FindsASaturatingPairOnlyWithinOneSum) {
  const auto saturates = [](double first, double last, bool same_column) {
    std::vector<double> weights(20000);
    weights.front() = first;
    weights[weights.size() - (same_column ? 2 : 1)] = last;
    return PairsCanSaturate(MatMul{}, {{1, 10000}, {0, 255}},
                            {{10000, 2}, {-128, 127}, Tensor::FromReals(kI8, {10000, 2}, weights)});
  };
  EXPECT_TRUE(saturates(127, 2, true));
  EXPECT_TRUE(saturates(-64, -65, true));
  EXPECT_FALSE(saturates(127, 1, true));
  EXPECT_FALSE(saturates(-64, -64, true));
  EXPECT_FALSE(saturates(127, -127, true));
  EXPECT_FALSE(saturates(127, 127, false));
}

TEST(Report, GivesEachLayerItsSumsOrItsRefusal) {
  ASSERT_OK_AND_ASSIGN(const Graph graph,
                       ParseGraph(R"(graph(%c: bool[], %q: u8[1,2], %x: f32[1,2]) {
    %inner = if(%c, %q, i8[2,1]{100, 100}) {
      then=graph(%a: u8[1,2], %w: i8[2,1]) { %wide = matmul(%a, %w) {type=i32} return %wide } captures [1,2],
      else=graph(%a: u8[1,2]) { %narrow = matmul(%a, i8[2,1]{1, -2}) {type=i32} return %narrow } captures [1]}
    %real = matmul(%x, f32[2,1]{1, 2})
    return %inner, %real })"));
  const PassLog log = {.refusals = {{"lower-matmul", "real", {.reason = "early"}},
                                    {"lower-matmul", "real", {.reason = "late"}},
                                    {"move-relu", "real", {.reason = "unrelated"}}}};
  Report report = MakeReport(graph, {}, log);
  AddAccumulators(graph, Evaluator(), report);
  ASSERT_EQ(report.layers.size(), 3);
  EXPECT_EQ(report.integer_layers(), 2);
  EXPECT_EQ(report.layers[2].why.reason, "late");
  const AccumulatorReport wide = report.layers[0].sums.value();
  const AccumulatorReport narrow = report.layers[1].sums.value();
  EXPECT_EQ(wide.range, (Interval{0, 51000}));
  EXPECT_EQ(std::tuple(wide.bits, wide.fits, wide.pairs_can_saturate), std::tuple(17, true, true));
  EXPECT_EQ(std::tuple(narrow.bits, narrow.pairs_can_saturate), std::tuple(10, false));
}

}  // namespace
}  // namespace lowbit
