// A sum over blocks that each have a scale is the sum of one product for each block. With the
// blocks along a batch axis, no scale varies within a sum, and the product lowers as any other.
#include <array>
#include <numeric>

#include "lowbit/ir/ops/decomposition.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/lowering/layer_operand.h"
#include "lowbit/passes/quantization/grid.h"

namespace lowbit {
namespace {

// Cuts the summed axis of one operand into `count` blocks of `size`, which go before its matrices.
class BlockCutter {
 public:
  BlockCutter(Patch& patch, const Layer& layer, int port, int64_t count, int64_t size)
      : patch_(patch),
        shape_(layer.shape(port)),
        axis_(layer.SummedAxis(port)),
        count_(count),
        size_(size) {}

  // A last block that is too short is filled up with `fill`.
  ValueId Codes(ValueId codes, ValueId fill, int64_t length) const {
    const int rank = shape_.rank();
    if (length != count_ * size_) {
      Ints pads(2 * static_cast<size_t>(rank), 0);
      pads[rank + axis_] = count_ * size_ - length;
      codes = patch_.Add(Pad{}, {codes, patch_.List(pads), fill});
    }
    Ints extents(axis_, 0);
    extents.insert(extents.end(), {count_, size_});
    if (axis_ < rank - 1)
      extents.push_back(shape_[rank - 1].known() ? shape_[rank - 1].value() : -1);
    return BlocksFirst(patch_.Add(Reshape{extents}, {codes}));
  }

  // For a scale or zero point that changes every `period` positions, or never if that is 0.
  ValueId Parameter(ValueId parameter, int64_t period) const {
    if (parameter == kNoValue) return parameter;
    if (patch_.shape(parameter).elements() == 1) return AsScalar(patch_, parameter);
    parameter = AtRank(patch_, parameter, shape_.rank());
    if (period > size_ && patch_.shape(parameter)[axis_] != Dim(1)) {
      Ints sources(count_);
      for (int64_t block = 0; block < count_; ++block) sources[block] = block * size_ / period;
      parameter = patch_.Add(Gather{.axis = axis_}, {parameter, patch_.List(sources)});
    }
    return BlocksFirst(patch_.Add(Unsqueeze{{axis_ + 1}}, {parameter}));
  }

 private:
  ValueId BlocksFirst(ValueId value) const {
    if (axis_ < shape_.rank() - 1) return value;
    Ints order = AxisRange(0, shape_.rank() + 1);
    std::swap(order[axis_ - 1], order[axis_]);
    return patch_.Add(Transpose{order}, {value});
  }

  Patch& patch_;
  const Shape& shape_;
  int axis_;
  int64_t count_;
  int64_t size_;
};

Outcome SplitBlocks(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  std::array<int64_t, 2> periods = {};
  for (const int port : {0, 1}) {
    const auto* dequantize = graph.Match<Dequantize>(graph.input(node, port));
    if (dequantize == nullptr) return NoMatch{};
    periods[port] = dequantize->blocks.size;
  }
  const int64_t size = std::gcd(periods[0], periods[1]);
  const std::optional<Layer> layer = size > 0 ? Layer::Match(graph, node) : std::nullopt;
  if (!layer || !IsReady(context, *layer, 0) || !IsReady(context, *layer, 1)) return NoMatch{};
  const int blocked = periods[1] != 0 ? 1 : 0;
  const int64_t length = layer->shape(blocked)[layer->SummedAxis(blocked)].value();
  const int64_t block = std::min(size, length);

  Patch patch(graph);
  const ElementType real = graph.element(layer->output());
  std::array<ValueId, 2> operands = {};
  bool fills_with_zeros = false;
  for (const int port : {0, 1}) {
    const NodeId source = graph.producer(layer->operand(port));
    const ValueId codes = graph.input(source, 0);
    const ValueId zero = graph.input(source, 2);
    const bool zero_is_code = zero != kNoValue && graph.shape(zero).elements() == 1 &&
                              graph.element(zero) == graph.element(codes);
    fills_with_zeros |= zero == kNoValue || zero_is_code;
    const int from_end = layer->shape(port).rank() - layer->SummedAxis(port);
    if (const Shape zeros = patch.shape(zero); periods[port] == 0 && zeros.rank() >= from_end &&
                                               zeros[zeros.rank() - from_end] != Dim(1)) {
      return NoMatch{};
    }
    const BlockCutter cut(patch, *layer, port, CeilDivide(length, block), block);
    operands[port] = patch.Add(
        Dequantize{WorkingType(real)},
        {cut.Codes(codes, zero_is_code ? AsScalar(patch, zero) : kNoValue, length),
         cut.Parameter(graph.input(source, 1), periods[port]), cut.Parameter(zero, periods[port])});
  }
  if (length % block != 0 && !fills_with_zeros) return NoMatch{};
  ValueId total = patch.Add(Reduce{.kind = Reduce::Kind::kSum, .axes = Ints{-3}},
                            {layer->AddProduct(patch, ElementType::kUnknown, operands)});
  if (layer->alpha() != 1) {
    total = patch.Add(kMultiply, {total, patch.Scalar(WorkingType(real), layer->alpha())});
  }
  patch.Replace(layer->output(), layer->AddBias(patch, patch.ConvertTo(total, real)));
  return patch;
}

}  // namespace

void AddBlockSplitRewrites(Rewrites& rewrites) {
  rewrites.push_back({"split-blocks", Exactness::kReal, Stage::kLower,
                      "Turns a MatMul whose scales change in blocks along the sum into a sum of "
                      "one for each block.",
                      At<MatMul, Gemm>(), SplitBlocks});
}

}  // namespace lowbit
