// Elementwise layers, quantizers, reductions, normalizations and state.
#include <array>
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/openvino/layer.h"
#include "lowbit/ir/formats/openvino/layer_builder.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/scanning.h"

namespace lowbit::openvino {
namespace {

bool BroadcastsAsNumpy(ImportCall& layer) {
  return layer.Word("auto_broadcast", "numpy") != "pdpd";
}

Values ImportBinary(Binary op, ImportCall& layer) {
  return BroadcastsAsNumpy(layer) ? layer.AddInCommonType(op, layer.inputs()) : Values();
}

// Of integers, OpenVINO rounds such a function to the nearest, where Unary truncates it.
Values ImportUnary(Unary op, ImportCall& layer) {
  using enum Unary::Kind;
  const ElementType type = layer.element(0);
  const bool leaves_integers = absl::c_linear_search(
      std::array{kSqrt, kExp, kLog, kSin, kCos, kTanh, kSigmoid, kErf}, op.kind);
  if (!IsInteger(type) || !leaves_integers) return layer.Add(op, layer.inputs());
  Builder& b = layer.builder();
  const ValueId real = b.Add(op, {b.ConvertTo(layer.input(0), ElementType::kF32)});
  return {b.ConvertTo(b.Add(Unary{kRound}, {real}), type)};
}

Values ImportRound(ImportCall& layer) {
  if (layer.Word("mode", "half_to_even") != "half_to_even") return {};
  return layer.Add(Unary{Unary::Kind::kRound}, layer.inputs());
}

bool IsNonNegative(const std::optional<Ints>& values) {
  return values && absl::c_all_of(*values, [](int64_t value) { return value >= 0; });
}

// Integers are divided as in Python, rounding down, unless the layer says otherwise.
Values ImportDivide(ImportCall& layer) {
  const ElementType type = layer.element(0);
  if (!IsInteger(type) || !IsSigned(type) || !layer.Flag("m_pythondiv", true) ||
      !BroadcastsAsNumpy(layer) ||
      (IsNonNegative(layer.Integers(0)) && IsNonNegative(layer.Integers(1)))) {
    return ImportBinary(kDivide, layer);
  }
  Builder& b = layer.builder();
  const ValueId excess = b.Add(Binary{Binary::Kind::kModulo}, layer.inputs());
  return layer.Add(kDivide, {b.Add(kSubtract, {layer.input(0), excess}), layer.input(1)});
}

// A list of slopes applies to the channels if it fits them.
Values ImportPRelu(ImportCall& layer) {
  const Shape x = layer.shape(0);
  const Shape slopes = layer.shape(1);
  ValueId slope = layer.input(1);
  if (!slopes.ranked()) return {};
  if (slopes.rank() == 1 && slopes[0] != Dim(1) && x.rank() != 1 && x.rank() != 2) {
    if (!x.ranked() || x.rank() == 0 || !x[1].known() || !slopes[0].known()) return {};
    if (x[1] == slopes[0]) slope = AlongAxis(layer.builder(), slope, x.rank() - 2);
  }
  return layer.AddInCommonType(kPRelu, {layer.input(0), slope});
}

Values ImportNotEqual(ImportCall& layer) {
  const Values equal = ImportBinary({Binary::Kind::kEqual}, layer);
  return equal.empty() ? equal : layer.Add(Unary{Unary::Kind::kNot}, equal);
}

Values ImportSquaredDifference(ImportCall& layer) {
  const Values difference = ImportBinary(kSubtract, layer);
  return difference.empty() ? difference : layer.Add(kMultiply, {difference[0], difference[0]});
}

Values ImportSelect(ImportCall& layer) {
  return BroadcastsAsNumpy(layer) ? layer.Add(Where(), layer.inputs()) : Values();
}

Values ImportClamp(ImportCall& layer) {
  const ElementType type = layer.element(0);
  if (!IsNumber(type)) return {};
  const double low = layer.Real("min");
  const double high = layer.Real("max");
  Builder& b = layer.builder();
  return layer.Add(Clamp(), {layer.input(0), b.Scalar(type, IsFloat(type) ? low : std::ceil(low)),
                             b.Scalar(type, IsFloat(type) ? high : std::floor(high))});
}

Values ConvertFirstInput(ImportCall& layer, std::optional<ElementType> type) {
  if (!type || type == ElementType::kUnknown) return {};
  Builder& b = layer.builder();
  ValueId x = layer.input(0);
  // OpenVINO treats its ties and negative numbers in a way of its own.
  if (type == ElementType::kF8E8M0 && type != b.element(x)) return {};
  if ((type != ElementType::kF8E4M3 && type != ElementType::kF8E5M2) || type == b.element(x)) {
    return {b.ConvertTo(x, *type)};
  }
  // OpenVINO rounds to f16 first, and does not saturate.
  if (!IsLossless(b.element(x), ElementType::kF16)) x = b.ConvertTo(x, ElementType::kF16);
  return layer.Add(Convert{*type, /*saturate=*/false}, {x});
}

Values AddActivation(ImportCall& layer, Activation::Kind kind, std::optional<double> alpha = 1,
                     std::optional<double> beta = 0) {
  if (!alpha || !beta) return {};
  return layer.Add(Activation{kind, *alpha, *beta}, {layer.input(0)});
}

void AddActivationImporters(Importers& importers) {
  using Kind = Activation::Kind;
  for (const auto& plain : kPlainActivationLayers) {
    importers.Add(plain.type,
                  [&plain](ImportCall& layer) { return AddActivation(layer, plain.kind); });
  }
  importers.Add("Elu", [](ImportCall& layer) {
    return AddActivation(layer, Kind::kElu, layer.Real("alpha"));
  });
  importers.Add("HSigmoid", [](ImportCall& layer) {
    return AddActivation(layer, Kind::kHardSigmoid, 1.0 / 6, 0.5);
  });
  importers.Add("HardSigmoid", [](ImportCall& layer) {
    return AddActivation(layer, Kind::kHardSigmoid, layer.Scalar(1), layer.Scalar(2));
  });
  importers.Add("Swish", [](ImportCall& layer) {
    return AddActivation(layer, Kind::kSwish, layer.has(1) ? layer.Scalar(1) : 1);
  });
  importers.Add("Gelu", [](ImportCall& layer) {
    const bool tanh = layer.Word("approximation_mode", "erf") == "tanh";
    return AddActivation(layer, tanh ? Kind::kGeluTanh : Kind::kGelu);
  });
}

Values ImportFakeQuantize(ImportCall& layer) {
  if (!BroadcastsAsNumpy(layer) || IsInteger(layer.element(0))) return {};
  return layer.Add(FakeQuantize{.levels = layer.Int("levels")}, layer.inputs());
}

Values ImportFakeConvert(ImportCall& layer) {
  const std::optional<ElementType> storage = layer.Element("destination_type");
  return storage ? layer.Add(FakeConvert{*storage, /*via_f16=*/true}, layer.inputs()) : Values();
}

Values AddReduce(Reduce::Kind kind, ImportCall& layer, ValueId x) {
  const Reduce op = {kind, layer.Axes(1, layer.shape(0).rank()), layer.Flag("keep_dims", false)};
  return layer.Add(op, {x, op.axes ? kNoValue : layer.IndexList(1)});
}

Values ImportMvn(ImportCall& layer) {
  Mvn op = {.normalize_variance = layer.Flag("normalize_variance", true),
            .epsilon = layer.Real("eps"),
            .epsilon_outside_root = layer.Word("eps_mode", "inside_sqrt") == "outside_sqrt"};
  if (layer.has(1)) {
    op.axes = layer.Axes(1, layer.shape(0).rank()).value_or(Ints());
  } else if (op.axes = layer.IntList("reduction_axes"); op.axes.empty()) {
    const int first = layer.Flag("across_channels", false) ? 1 : 2;
    op.axes = AxisRange(first, layer.shape(0).rank());
  }
  return op.axes.empty() ? Values() : layer.Add(op, {layer.input(0)});
}

Values ImportNormalizeL2(ImportCall& layer) {
  const NormalizeL2 op = {.axes = layer.Axes(1, layer.shape(0).rank()).value_or(Ints()),
                          .epsilon = layer.Real("eps"),
                          .epsilon_is_floor = layer.Word("eps_mode", "add") == "max"};
  return op.axes.empty() ? Values() : layer.Add(op, {layer.input(0)});
}

Values ImportBatchNorm(ImportCall& layer) {
  // Before opset5 the operands had another order.
  if (layer.version() < 5) return {};
  return layer.AddInCommonType(BatchNorm{.epsilon = layer.Real("epsilon")}, layer.inputs());
}

Values ImportReadValue(ImportCall& layer) {
  Builder& b = layer.builder();
  const absl::StatusOr<Shape> shape = ParseShape(layer.Word("variable_shape", "..."));
  b.Fail(shape.status());
  const std::optional<ElementType> element = layer.Element("variable_type", "dynamic");
  if (!shape.ok() || !element) return {};
  const ReadState op = {.variable = layer.Text("variable_id"), .type = {*element, *shape}};
  if (layer.has(0)) return layer.Add(op, layer.inputs());

  // Without an initial value a variable holds zeros, and is empty along its dynamic axes.
  if (!shape->ranked() || !IsNumber(*element)) return {};
  Ints extents;
  for (const Dim& dim : shape->dims()) extents.push_back(dim.known() ? dim.value() : 0);
  return layer.Add(op, {b.Add(Broadcast(), {b.Scalar(*element, 0), b.List(extents)})});
}

Values ImportAssign(ImportCall& layer) {
  layer.Add(WriteState{.variable = layer.Text("variable_id")}, layer.inputs());
  return {layer.input(0)};
}

Values ImportCumSum(ImportCall& layer) {
  const ValueId axis = layer.has(1) ? layer.input(1) : layer.builder().Scalar(ElementType::kI64, 0);
  return layer.Add(CumulativeSum{layer.Flag("exclusive", false), layer.Flag("reverse", false)},
                   {layer.input(0), axis});
}

// OpenVINO takes a scalar for a list.
Values ImportNonZero(ImportCall& layer) {
  const std::optional<ElementType> type = layer.Element("output_type", "i64");
  if (!type || layer.shape(0) == Shape()) return {};
  return {layer.builder().ConvertTo(layer.Add(NonZero(), layer.inputs())[0], *type)};
}

Values ImportTopK(ImportCall& layer) {
  const std::optional<ElementType> index_type = layer.Element("index_element_type", "i32");
  if (!index_type) return {};
  Builder& b = layer.builder();
  const ValueId x = layer.input(0);
  const bool largest = layer.Word("mode", "max") == "max";
  const int64_t axis = layer.Int("axis");
  Values results;
  if (layer.Integer(1) == 1) {
    const Reduce extreme = {largest ? Reduce::Kind::kMax : Reduce::Kind::kMin, Ints{axis}, true};
    results = {b.Add(extreme, {x}), b.Add(ArgExtreme{largest, axis, /*keep_dims=*/true}, {x})};
  } else if (layer.Word("sort", "value") != "index") {
    // OpenVINO takes all elements if there are fewer than it is asked for.
    const ValueId length = ExtentsAt(b, x, {axis});
    const std::optional<int64_t> k = layer.Integer(1);
    const Tensor* known = b.constant(length);
    const ValueId count = k && known != nullptr ? b.List({std::min(*k, known->Integer(0))})
                                                : b.Add(kMinimum, {layer.IndexList(1), length});
    results = layer.Add(TopK{axis, largest}, {x, count});
  }
  if (!results.empty()) results[1] = b.ConvertTo(results[1], *index_type);
  return results;
}

}  // namespace

void AddMathImporters(Importers& importers) {
  importers.Add("CumSum", ImportCumSum);
  importers.Add("NonZero", ImportNonZero);
  importers.Add("TopK", ImportTopK);
  for (const auto& unary : kUnaryLayers) {
    importers.Add(unary.type,
                  [&unary](ImportCall& layer) { return ImportUnary({unary.kind}, layer); });
  }
  for (const auto& binary : kBinaryLayers) {
    importers.Add(binary.type,
                  [&binary](ImportCall& layer) { return ImportBinary({binary.kind}, layer); });
  }
  for (const auto& reduce : kReduceLayers) {
    importers.Add(reduce.type, [&reduce](ImportCall& layer) {
      return AddReduce(reduce.kind, layer, layer.input(0));
    });
  }
  // These three replace what the tables gave.
  importers.Add("Round", ImportRound);
  importers.Add("Divide", ImportDivide);
  importers.Add("PReLU", ImportPRelu);

  AddActivationImporters(importers);
  importers.Add("NotEqual", ImportNotEqual);
  importers.Add("SquaredDifference", ImportSquaredDifference);
  importers.Add("Select", ImportSelect);
  importers.Add("Clamp", ImportClamp);
  importers.Add("Convert", [](ImportCall& layer) {
    return ConvertFirstInput(layer, layer.Element("destination_type"));
  });
  importers.Add("ConvertLike",
                [](ImportCall& layer) { return ConvertFirstInput(layer, layer.element(1)); });
  importers.Add("FakeQuantize", ImportFakeQuantize);
  importers.Add("FakeConvert", ImportFakeConvert);
  importers.Add("ReduceL1", [](ImportCall& layer) {
    return AddReduce(Reduce::Kind::kSum, layer,
                     layer.builder().Add(Unary{Unary::Kind::kAbs}, {layer.input(0)}));
  });

  importers.Add("SoftMax", [](ImportCall& layer) {
    return layer.Add(Softmax{.axis = layer.Int("axis", 1)}, layer.inputs());
  });
  importers.Add("LogSoftmax", [](ImportCall& layer) {
    return layer.Add(Softmax{.log = true, .axis = layer.Int("axis", 1)}, layer.inputs());
  });
  importers.Add("MVN", ImportMvn);
  importers.Add("NormalizeL2", ImportNormalizeL2);
  importers.Add("GRN", [](ImportCall& layer) {
    return layer.Add(NormalizeL2{.axes = {1}, .epsilon = layer.Real("bias")}, layer.inputs());
  });
  importers.Add("BatchNormInference", ImportBatchNorm);
  importers.Add("ReadValue", ImportReadValue);
  importers.Add("Assign", ImportAssign);
}

}  // namespace lowbit::openvino
