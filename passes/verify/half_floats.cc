#include "lowbit/passes/verify/half_floats.h"

#include <cmath>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

std::vector<absl::string_view> HalfConstants(const Graph& outermost) {
  std::vector<absl::string_view> constants;
  ForEachNodeWithin(outermost, [&](const Graph& graph, NodeId node) {
    const Tensor* tensor =
        graph.output_count(node) == 1 ? graph.constant(graph.output(node)) : nullptr;
    if (tensor == nullptr || !IsHalf(tensor->element()) || tensor->data() == nullptr) return;
    constants.emplace_back(reinterpret_cast<const char*>(tensor->data()), tensor->byte_size());
  });
  return constants;
}

template <typename T>
void WidenType(Op& op) {
  const T* narrow = op.As<T>();
  if (narrow == nullptr || !IsHalf(narrow->type)) return;
  T wide = *narrow;
  wide.type = ElementType::kF32;
  op = wide;
}

bool Decodes(const Op& op) { return op.As<Dequantize>() || op.As<FakeQuantize>(); }

// A rewrite multiplies scales together in f32, whereas it may round a bias or a limit to a code.
bool IsScale(const Op& op) {
  return Decodes(op) || op.As<Quantize>() || op.Is(kMultiply) || op.Is(kDivide);
}

}  // namespace

bool IsHalf(ElementType type) { return Roundoff(type) > kUlp; }

double CoarsestRoundoff(const Graph& outermost) {
  double coarsest = kUlp;
  ForEachNodeWithin(outermost, [&](const Graph& graph, NodeId node) {
    for (const ValueId value : graph.outputs(node)) {
      if (!graph.constant(value)) coarsest = std::max(coarsest, Roundoff(graph.element(value)));
    }
  });
  return coarsest;
}

HalfFloats::HalfFloats(const Graph& reference, const Graph& candidate, double coarsest)
    : coarsest_(coarsest) {
  if (coarsest <= kUlp) return;
  const std::vector<absl::string_view> lists[] = {HalfConstants(reference),
                                                  HalfConstants(candidate)};
  for (const int side : {0, 1}) {
    const absl::flat_hash_set<absl::string_view> others(lists[1 - side].begin(),
                                                        lists[1 - side].end());
    for (const absl::string_view bytes : lists[side]) {
      if (others.contains(bytes)) shared_.insert(reinterpret_cast<const std::byte*>(bytes.data()));
    }
  }
}

bool HalfFloats::MayBeRounded(const Tensor& constant) const {
  return Covers(constant.element()) && !shared_.contains(constant.data()) &&
         !(constant.size() == 1 && constant.Real(0) == 0);
}

absl::StatusOr<Op> HalfFloats::Prepare(const Graph& graph, NodeId node, bool summed,
                                       bool is_reference, const ErrorArithmetic& math,
                                       absl::Span<Approximation* const> operands) const {
  Op op = graph.op(node);
  const bool fixed = std::ranges::all_of(operands, &Approximation::fixed);
  const bool layer = IsContraction(op) && !fixed;
  const bool selects = !operands.empty() && op.traits().selects;
  const bool follows_layer = summed && !IsBarrier(op);
  const bool wide = (layer || selects || follows_layer || Decodes(op) || op.As<Convert>()) &&
                    std::ranges::all_of(graph.outputs(node), [&](ValueId result) {
                      return Roundoff(graph.element(result)) <= coarsest_;
                    });
  for (int port = 0; port < std::ssize(operands); ++port) {
    Approximation& operand = *operands[port];
    const ValueId value = graph.input(node, port);
    if (!operand.value || !IsHalf(graph.element(value))) continue;
    const ElementType type = graph.element(value);
    const bool granted = !is_reference || (wide && !IsScale(op));
    if (granted && graph.constant(value) && MayBeRounded(*graph.constant(value))) {
      operand.relative = Roundoff(type);
    }
    const bool unrounded = operand.fixed ? (layer && port < 2) || (fixed && selects)
                                         : layer || selects || follows_layer;
    if (!wide || !unrounded) {
      LOWBIT_ASSIGN_OR_RETURN(operand, math.RoundedTo(type, operand));
    }
    // The type of a limit says how far its zero point may have been moved.
    if (!wide || (op.As<FakeQuantize>() && port > 0)) continue;
    LOWBIT_ASSIGN_OR_RETURN(operand.value, math.Real(operand).tensor());
  }
  if (!wide) return op;
  WidenType<Convert>(op);
  WidenType<Dequantize>(op);
  WidenType<FakeQuantize>(op);
  WidenType<MatMul>(op);
  WidenType<Convolution>(op);
  return op;
}

absl::Status HalfFloats::Overflow(ElementType type, const ErrorArithmetic& math,
                                  Approximation& approx) const {
  if (!Covers(type) || approx.fixed || approx.value.element() != ElementType::kF32)
    return absl::OkStatus();
  if (std::isfinite(RoundTo(type, std::max(Magnitude(HullOf(approx.value)), 0.0)))) {
    return absl::OkStatus();
  }
  LOWBIT_ASSIGN_OR_RETURN(approx, math.RoundedTo(type, approx));
  return absl::OkStatus();
}

}  // namespace lowbit
