// Small, random quantized graphs.
#pragma once

#include "lowbit/ir/builder.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tools/testing/samples.h"

namespace lowbit {

Graph RandomGraph(uint64_t seed);

// The number in an environment variable, such as a count of graphs or a first seed.
int64_t FromEnvironment(const char* name, int64_t fallback);

// A graph in the making. It is copied before each step, so that a step which does not fit the
// shapes can be taken back.
class Draft {
 public:
  Draft(Graph& graph, Random& random, ElementType real)
      : builder(graph), random(random), real(real) {}

  ValueId Add(Op op, ValueSpan inputs) { return builder.Add(std::move(op), inputs); }
  ValueId Input(ElementType type, Shape shape);
  void Output(ValueId value);
  std::string NewName(absl::string_view prefix) const;

  int Rank(ValueId value) const { return builder.shape(value).rank(); }
  // 1 if the axis is missing or its extent is not known.
  int64_t Extent(ValueId value, int64_t axis) const;
  int64_t AnyAxis(ValueId value) { return random.Integer(0, std::max(Rank(value) - 1, 0)); }
  Ints AnyAxes(ValueId value);
  Ints Integers(int64_t count, int64_t low, int64_t high);
  // Extents that broadcast to `shape`: a scalar's, or with one or two axes, often `usual_axis`.
  Ints ParameterExtents(const Shape& shape, int usual_axis);
  Tensor Reals(IntSpan extents, double low, double high);
  ValueId RealConstant(IntSpan extents, double low, double high);
  ValueId Codes(ElementType type, IntSpan extents);

  // Each of these picks among all the ways to spell a quantization.
  ValueId Quantized(ValueId x, int usual_axis = 1);
  ValueId QuantizedInput(const Shape& shape);
  ValueId Weights(const Ints& extents, int output_axis);

  GraphBuilder builder;
  Random& random;
  ElementType real;
};

// Steps take a real value, and give another, or kNoValue if they do not fit it.
using Step = ValueId (*)(Draft&, ValueId);

absl::Span<const Step> MovementSteps();
absl::Span<const Step> ArithmeticSteps();
absl::Span<const Step> LayerSteps();

}  // namespace lowbit
