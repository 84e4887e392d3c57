#include "lowbit/passes/lowering/layers/corrections.h"

#include <algorithm>
#include <vector>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/refusals.h"

namespace lowbit {
namespace {

// A spatial axis with most of its interior cut out, since the sums over a uniform input repeat.
struct ShortAxis {
  int64_t input = 0;
  int64_t dropped_outputs = 0;
  Ints sources;  // For each output position, the one like it on the short axis. Empty if none is
                 // dropped.
};

std::optional<ShortAxis> Shorten(const WindowAxis& axis, bool transposed, bool input_varies) {
  if (!axis.input.known() || !axis.output.known()) {
    const bool has_border = transposed || axis.pad_begin != 0 || axis.pad_end != 0;
    return has_border ? std::nullopt : std::optional(ShortAxis{.input = axis.span()});
  }
  const int64_t period = transposed ? axis.stride : 1;
  const auto border = [&](int64_t pad) {
    return transposed ? axis.span() + std::abs(pad) : (pad + axis.stride - 1) / axis.stride;
  };
  const int64_t head = border(axis.pad_begin);
  const int64_t interior = axis.output.value() - head - border(axis.pad_end) - period;
  const int64_t periods = input_varies ? 0 : std::max<int64_t>(0, interior / period);
  ShortAxis result{.input = axis.input.value() - periods * (transposed ? 1 : axis.stride),
                   .dropped_outputs = periods * period};
  for (int64_t position = 0; periods > 0 && position < axis.output.value(); ++position) {
    const bool in_tail = position >= head + result.dropped_outputs;
    result.sources.push_back(position < head ? position
                             : in_tail       ? position - result.dropped_outputs
                                             : head + (position - head) % period);
  }
  return result;
}

// The op, and the extents of a left operand, that give each distinct value of a constant sum.
struct Probe {
  Op op;
  Ints extents;
  std::vector<Ints> sources;  // By spatial axis.
};

std::optional<Probe> MakeProbe(const Layer& layer, const Param& excess) {
  const Shape& weights = layer.shape(1);
  if (layer.convolution() == nullptr) {
    if (!layer.shape(0).ranked()) return std::nullopt;
    Probe probe{layer.Product(), excess.ExtentsAt(layer.shape(0).rank())};
    probe.extents[layer.SummedAxis(0)] = weights[layer.SummedAxis(1)].value();
    return probe;
  }
  Convolution op = *layer.convolution();
  op.type = ElementType::kUnknown;
  const std::optional<WindowAxes> window = NetGeometry(op, layer.shape(0), weights);
  if (!window) return std::nullopt;
  Probe probe{.extents = excess.ExtentsAt(weights.rank())};
  probe.extents[1] = op.transposed ? weights[0].value() : weights[1].value() * op.groups;
  for (int axis = 2; axis < weights.rank(); ++axis) {
    std::optional<ShortAxis> shorter =
        Shorten((*window)[axis - 2], op.transposed, excess.VariesOn(axis, weights.rank()));
    if (!shorter) return std::nullopt;
    probe.extents[axis] = shorter->input;
    if (!op.output_extents.empty()) op.output_extents[axis - 2] -= shorter->dropped_outputs;
    probe.sources.push_back(std::move(shorter->sources));
  }
  probe.op = op;
  return probe;
}

class Corrector {
 public:
  Corrector(const RuleContext& context, Patch& patch, const Layer& layer,
            const std::array<LayerOperand, 2>& operands, const IntegerProduct& product)
      : context_(context),
        patch_(patch),
        layer_(layer),
        operands_(operands),
        product_(product),
        real_(WorkingType(context.graph.element(layer.output()))),
        type_(StaysInteger() ? product.accumulator : real_),
        result_{product.sum, Grid()} {}

  absl::StatusOr<OrDeclined<Dequantized>> Run() {
    const Param& a_excess = operands_[0].excess;

    const std::optional<Probe> probe =
        !a_excess.Is(0) && HasConstantWeights() && !HasRuntimeExcess() ? MakeProbe(layer_, a_excess)
                                                                       : std::nullopt;
    for (const int port : {0, 1}) {
      if (port == 0 && probe) continue;
      if (auto axis = layer_.AxisVaryingInSum(port, operands_[port].excess)) {
        return DeclineVaryingZero(port, *axis);
      }
    }
    if (operands_[1].has_excess()) Subtract(AddSum(false, true), AddExcess(1));
    if (probe) {
      LOWBIT_ASSIGN_OR_RETURN(std::optional<Declined> why, SubtractConstantSum(*probe));
      if (why) return *std::move(why);
    } else if (operands_[0].has_excess()) {
      Subtract(AddSum(true, false), AddExcess(0));
      if (operands_[1].has_excess()) {
        Subtract(AddSum(true, true), patch_.Add(kMultiply, {AddExcess(0), AddExcess(1, -1)}));
      }
    }
    return result_;
  }

 private:
  bool HasRuntimeExcess() const {
    return operands_[0].runtime_excess != kNoValue || operands_[1].runtime_excess != kNoValue;
  }

  bool HasConstantWeights() const {
    const Tensor* weights = context_.graph.constant(operands_[1].codes);
    return weights != nullptr && weights->size() > 0 && operands_[1].runtime_zero == kNoValue;
  }

  // Whether the corrections are whole numbers, and no step of them can overflow the accumulator.
  bool StaysInteger() const {
    const std::optional<int64_t> length =
        SumLength(layer_.Product(), layer_.shape(0), layer_.shape(1));
    if (!IsInteger(product_.accumulator) || !length || HasRuntimeExcess()) return false;
    auto bound = static_cast<double>(*length);
    for (const LayerOperand& operand : operands_) {
      if (!operand.excess.IsIntegral()) return false;
      const Interval zero = operand.runtime_zero != kNoValue
                                ? operand.range
                                : (operand.zero - static_cast<double>(operand.offset)).Hull();
      bound *= Magnitude(operand.range - zero) + Magnitude(operand.excess);
    }
    return bound <= std::min(RangeOf(product_.accumulator).high, 0x1p53);
  }

  Declined DeclineVaryingZero(int port, int axis) const {
    return {
        .code = "zero-point-varies-in-sum",
        .reason = absl::StrCat("the zero point of its ", layer_.Role(port), " varies along axis ",
                               axis, ", which is summed, and no constant can make up for it"),
        .hint = "quantize this operand symmetrically or per tensor"};
  }

  // Ones in place of an operand, in the smallest shape that gives the same sums.
  ValueId AddOnes(int port) {
    const ValueId operand = product_.operands[port];
    const ValueId one = patch_.Scalar(patch_.element(operand), 1);
    const Shape& shape = layer_.shape(port);
    const Convolution* convolution = layer_.convolution();
    Ints extents(shape.rank(), 1);
    if (convolution != nullptr && port == 1) {
      extents = shape.extents().value_or(extents);
      if (convolution->groups == 1) extents[1 - layer_.SummedAxis(1)] = 1;
    } else if (convolution == nullptr && shape.ranked() && shape[layer_.SummedAxis(port)].known()) {
      extents[layer_.SummedAxis(port)] = shape[layer_.SummedAxis(port)].value();
    } else {
      return patch_.Add(Broadcast{}, {one, patch_.Add(ShapeOf{}, {operand})});
    }
    return patch_.Add(Broadcast{}, {one, patch_.List(extents)});
  }

  // The integer op again, with ones in place of either operand.
  ValueId AddSum(bool a_is_ones, bool b_is_ones) {
    std::array<ValueId, 2> operands = product_.operands;
    std::array<ValueId, 2> zeros = product_.zeros;
    for (const int port : {0, 1}) {
      if (!(port == 0 ? a_is_ones : b_is_ones)) continue;
      operands[port] = AddOnes(port);
      zeros[port] = kNoValue;
    }
    const ValueId sum = layer_.AddProduct(patch_, product_.accumulator, operands, zeros);
    const char* part = !a_is_ones ? "/input_sum" : b_is_ones ? "/term_count" : "/weight_sum";
    patch_.NameProducer(sum, absl::StrCat(context_.graph.Label(layer_.node()), part));
    return sum;
  }

  // The sum so far, in the type in which corrections are made.
  ValueId Current() { return patch_.ConvertTo(result_.codes, type_); }

  // The excess of an operand, or its negation, as it broadcasts to the result.
  ValueId AddExcess(int port, double sign = 1) {
    const LayerOperand& operand = operands_[port];
    const ValueId known =
        AddParam(patch_, layer_.ToResult(port, operand.excess) * sign, type_, product_.sum);
    if (operand.runtime_excess == kNoValue) return known;
    const ValueId computed = AddForResult(patch_, layer_, port, operand.runtime_excess);
    if (operand.excess.Is(0) && sign > 0) return computed;
    return patch_.Add(sign > 0 ? kAdd : kSubtract, {known, computed});
  }

  void Subtract(ValueId sum, ValueId factor) {
    const ValueId term = patch_.Add(kMultiply, {patch_.ConvertTo(sum, type_), factor});
    result_.codes = patch_.Add(kSubtract, {Current(), term});
  }

  // sum da * (b - db), for constant weights.
  absl::StatusOr<Tensor> EvaluateConstantSum(const Probe& probe) const {
    const LayerOperand& b = operands_[1];
    const Tensor& codes = *context_.graph.constant(b.codes);
    const Param zero = b.zero + b.excess - static_cast<double>(b.offset);
    constexpr ElementType kF64 = ElementType::kF64;
    LOWBIT_ASSIGN_OR_RETURN(
        const Tensors centered,
        context_.evaluator.Apply(Dequantize{.type = kF64}, {codes, Tensor::Scalar(kF64, 1),
                                                            zero.ToTensor(kF64, codes.rank())}));
    const Tensor excess =
        Tensor::FromReals(kF64, probe.extents, operands_[0].excess.Expand(probe.extents));
    LOWBIT_ASSIGN_OR_RETURN(const Tensors sums,
                            context_.evaluator.Apply(probe.op, {excess, centered[0]}));
    return sums[0];
  }

  absl::StatusOr<std::optional<Declined>> SubtractConstantSum(const Probe& probe) {
    constexpr int64_t kMaxProbeSize = 16 * kMaxParamSize;
    if (ElementCount(probe.extents) > kMaxProbeSize) {
      return DeclineLargeParam(ElementCount(probe.extents));
    }
    LOWBIT_ASSIGN_OR_RETURN(const Tensor tensor, EvaluateConstantSum(probe));
    if (tensor.size() == 0) return std::nullopt;
    const Param sums(tensor);
    if (sums.size() > kMaxParamSize) return DeclineLargeParam(sums.size());
    if (auto why = CheckRepresentable({.zero = sums}, real_)) return why;
    if (sums.Is(0)) return std::nullopt;

    // An integer correction is added, so that a bias can join it.
    const bool integer = IsInteger(type_);
    const ValueId stored = AddParam(patch_, integer ? Param(0) - sums : sums, type_, result_.codes);
    ValueId term = stored;
    for (int axis = 2; axis < static_cast<int>(probe.sources.size()) + 2; ++axis) {
      const Ints& sources = probe.sources[axis - 2];
      if (sources.empty() || !sums.VariesOn(axis, tensor.rank())) continue;
      term = patch_.Add(Gather{.axis = axis}, {term, patch_.List(sources)});
    }
    if (!integer && term == stored) {
      result_.grid.zero = sums;
    } else {
      result_.codes = patch_.Add(integer ? kAdd : kSubtract, {Current(), term});
    }
    return std::nullopt;
  }

  const RuleContext& context_;
  Patch& patch_;
  const Layer& layer_;
  const std::array<LayerOperand, 2>& operands_;
  const IntegerProduct& product_;
  ElementType real_;
  ElementType type_;
  Dequantized result_;
};

}  // namespace

absl::StatusOr<OrDeclined<Dequantized>> AddCorrections(const RuleContext& context, Patch& patch,
                                                       const Layer& layer,
                                                       const std::array<LayerOperand, 2>& operands,
                                                       const IntegerProduct& product) {
  if (!operands[0].has_excess() && !operands[1].has_excess())
    return Dequantized{product.sum, Grid()};
  return Corrector(context, patch, layer, operands, product).Run();
}

}  // namespace lowbit
