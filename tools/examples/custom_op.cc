// Adds an op with its kernel, its ONNX mapping and a rewrite.
//
//   custom_op FILE.lowbit        tests the rewrite on golden graphs
//   custom_op IN.onnx OUT.onnx   lowers and verifies a model that holds the op
#include <algorithm>
#include <iostream>

#include "lowbit/lowbit.h"
#include "lowbit/rules.h"
#include "lowbit/tools/testing/golden.h"

namespace {

using namespace lowbit;  // NOLINT(google-build-using-namespace)

// The greatest element so far, along one axis.
struct RunningMax {
  static constexpr absl::string_view kName = "running_max";
  static constexpr Traits kTraits = {.selects = true, .monotone = true, .homogeneous = true};

  int64_t axis = -1;

  FieldList Fields() { return {{"axis", &axis}}; }
  absl::StatusOr<TensorType> Infer(const Operands& in) const {
    LOWBIT_RETURN_IF_ERROR(in.Expect(1));
    if (in.shape(0).ranked())
      LOWBIT_RETURN_IF_ERROR(NormalizeAxis(axis, in.shape(0).rank()).status());
    return in.type(0);
  }
  std::optional<Interval> Bound(const RangeQuery& in) const { return in[0]; }
};

absl::StatusOr<Tensors> ComputeRunningMax(const KernelCall& call) {
  const Tensor& x = call.inputs[0];
  const int axis = FromFront(call.op.As<RunningMax>()->axis, x.rank());
  const int64_t stride = ElementCount(IntSpan(x.extents()).subspan(axis + 1));
  std::vector<double> values = x.ToReals();
  for (int64_t i = 0; i < x.size(); ++i) {
    if (i / stride % x.extents()[axis] != 0) values[i] = std::max(values[i], values[i - stride]);
  }
  return Tensors{Tensor::FromReals(x.element(), x.extents(), values)};
}

// running_max(s * (q - z)) == s * (running_max(q) - z), if s >= 0 and neither varies on the axis.
absl::StatusOr<Outcome> MoveRunningMax(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const std::optional<Dequantized> input = MatchDequantize(graph, graph.input(node, 0));
  if (!input) return NoMatch{};
  const int rank = graph.shape(input->codes).rank();
  const int axis = FromFront(graph.Match<RunningMax>(node)->axis, rank);
  if (auto why = CheckUniform(input->grid, {axis}, rank)) return *std::move(why);
  if (input->grid.scale.Hull().low < 0) {
    return Declined{
        .code = "negative-scale",
        .reason = absl::StrCat("the scale ", ToString(input->grid.scale), " reverses the order"),
        .hint = "quantize with a positive scale"};
  }

  Patch patch(graph);
  const ValueId codes = patch.AddInPlaceOf(node, graph.op(node), {input->codes});
  return ReplaceByDequantize(std::move(patch), graph.output(node), codes, input->grid);
}

Registry WithRunningMax() {
  Registry registry = Registry::Standard();
  registry.ops.Add(RunningMax{});
  registry.kernels.Add<RunningMax>(ComputeRunningMax);
  registry.formats.mappings.push_back({"com.example", "RunningMax", RunningMax{}});
  registry.rewrites.push_back({.name = "move-running-max",
                               .meaning = "Takes a running maximum of codes.",
                               .anchors = At<RunningMax>(),
                               .rule = MoveRunningMax});
  return registry;
}

absl::Status Test(const std::string& path, const Pipeline& pipeline) {
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<GoldenCase> cases, ReadGoldenFile(path));
  for (const GoldenCase& test : cases) {
    LOWBIT_RETURN_IF_ERROR(CheckGolden(test, pipeline));
    std::cout << test.name << ": passed\n";
  }
  return absl::OkStatus();
}

absl::Status LowerModel(const std::string& input, const std::string& output,
                        const Pipeline& pipeline) {
  const LowerOptions options = {.verify = true, .bound_accumulators = true};
  LOWBIT_ASSIGN_OR_RETURN(const Lowering lowering, LowerFile(input, output, options, pipeline));
  std::cout << Explain(lowering) << ToString(*lowering.verification);
  return lowering.rejection.empty() ? absl::OkStatus() : Invalid(lowering.rejection);
}

}  // namespace

int main(int argc, char** argv) {
  const Pipeline pipeline(WithRunningMax());
  const absl::Status status = argc == 2 ? Test(argv[1], pipeline)
                              : argc == 3
                                  ? LowerModel(argv[1], argv[2], pipeline)
                                  : Invalid("usage: custom_op FILE.lowbit, or custom_op IN OUT");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
