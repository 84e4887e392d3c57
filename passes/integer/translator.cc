#include "lowbit/passes/integer/translator.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr std::array<int64_t, 4> kToChannelsLast = {0, 2, 3, 1};
constexpr int64_t kMostFoldedGrowth = 1 << 20;

// Shapes and indices, which are i64, stay as they are.
bool IsHeldInFloats(ElementType type) { return IsInteger(type) && BitWidth(type) <= 32; }

// qonnx and hls4ml know no default strides or pads.
Op WithStatedWindow(Op op, const Operands& in) {
  const auto stated = [&](auto own) {
    Window& window = own.window;
    const int count = std::max(in.type(0).rank() - 2, 0);
    if (window.strides.empty()) window.strides.assign(count, 1);
    for (Ints* pads : {&window.pads_begin, &window.pads_end}) {
      if (pads->empty() && window.auto_pad == Window::AutoPad::kExplicit) pads->assign(count, 0);
    }
    return Op(std::move(own));
  };
  if (!in.has(0)) return op;
  if (const auto* convolution = op.As<Convolution>()) return stated(*convolution);
  return op.As<Pool>() != nullptr ? stated(*op.As<Pool>()) : std::move(op);
}

}  // namespace

Translator::Translator(const Graph& old, const Evaluator& evaluator)
    : old_(old), evaluator_(evaluator), ranges_(old, evaluator), held_(old.value_capacity()) {}

absl::StatusOr<Graph> Translator::Run(absl::Span<const TensorType> inputs) && {
  for (size_t i = 0; i < old_.parameters().size(); ++i) {
    const NodeId node = old_.parameters()[i];
    Parameter parameter = *old_.Match<Parameter>(node);
    if (i < inputs.size()) parameter.type = inputs[i];
    const ValueId id = held_[Index(old_.output(node))].id = Add(parameter, {});
    LOWBIT_RETURN_IF_ERROR(status());
    graph_.SetName(id, old_.name(old_.output(node)));
    graph_.SetMetadata(graph_.producer(id), old_.metadata(node));
    const ElementType type = element(id);
    if (IsHeldInFloats(type)) Annotate(graph_, id, kDatatypeKey, QonnxDatatype(RangeOf(type)));
  }
  for (const NodeId node : old_.Order()) {
    if (!old_.Match<Parameter>(node) && !old_.Match<Result>(node)) Visit(node);
    if (!status().ok()) return Within(old_.Label(node), status());
  }
  for (const NodeId node : old_.results()) {
    const Op op = inputs.empty() ? old_.op(node) : Result{};
    LOWBIT_ASSIGN_OR_RETURN(const NodeId result, graph_.Add(op, {Original(old_.input(node, 0))}));
    graph_.SetName(result, old_.name(node));
    graph_.SetMetadata(result, old_.metadata(node));
  }
  LOWBIT_RETURN_IF_ERROR(status());
  graph_.RemoveUnusedNodes();
  return std::move(graph_);
}

void Translator::Visit(NodeId node) {
  std::optional<Held> result;
  if (old_.output_count(node) == 1 && !old_.inputs(node).empty()) {
    result = Translate(node);
    if (!result) result = TranslateCommon(node);
  }
  if (!result || result->id == kNoValue) return Copy(node);
  if (graph_.name(result->id).empty()) graph_.SetName(result->id, old_.name(old_.output(node)));
  NameAfter(result->id, node);
  held_[Index(old_.output(node))] = *std::move(result);
}

void Translator::Copy(NodeId node) {
  Values inputs;
  for (const ValueId input : old_.inputs(node)) inputs.push_back(Original(input));
  const Values results = AddMulti(old_.op(node), inputs);
  for (int i = 0; i < old_.output_count(node) && status().ok(); ++i) {
    held_[Index(old_.output(node, i))].id = results[i];
    graph_.SetName(results[i], old_.name(old_.output(node, i)));
    NameAfter(results[i], node);
  }
}

absl::StatusOr<Values> Translator::AddNode(Op op, ValueSpan inputs) {
  LOWBIT_ASSIGN_OR_RETURN(const NodeId node,
                          graph_.Add(WithStatedWindow(op, operands(inputs)), inputs));
  Values results = graph_.outputs(node);
  if (inputs.empty() || results.size() != 1 || !op.pure() || !op.bodies().empty()) return results;
  Tensors tensors;
  int64_t room = kMostFoldedGrowth;
  for (const ValueId input : inputs) {
    if (input != kNoValue && constant(input) == nullptr) return results;
    tensors.push_back(input == kNoValue ? Tensor() : *constant(input));
    room += tensors.back().size();
  }
  if (shape(results[0]).elements().value_or(kMaxElements) > room) return results;
  const absl::StatusOr<Tensors> folded = evaluator_.Apply(op, tensors);
  if (!folded.ok()) return results;
  const ValueId value = Constant(folded->front());
  if (value != kNoValue && inputs[0] != kNoValue) graph_.SetName(value, graph_.name(inputs[0]));
  return Values{value};
}

Held Translator::InFloats(ValueId value, bool channels_last) {
  Held result = held(value);
  const auto [known, is_new] = in_floats_.try_emplace({value, channels_last}, kNoValue);
  if (is_new) {
    ValueId id = result.id;
    if (IsInteger(element(id))) id = ConvertTo(id, ElementType::kF32);
    if (channels_last != result.channels_last) {
      const int missing = 4 - shape(id).rank();
      for (int i = 0; i < missing; ++i) id = Add(Unsqueeze{{0}}, {id});
      id = Add(Transpose{channels_last ? Ints{0, 2, 3, 1} : Ints{0, 3, 1, 2}}, {id});
    }
    known->second = id;
  }
  result.id = known->second;
  result.channels_last = channels_last;
  return result;
}

ValueId Translator::Plain(ValueId value, bool channels_last) {
  if (value == kNoValue) return value;
  if (const auto known = plain_.find({value, channels_last}); known != plain_.end()) {
    return known->second;
  }
  // Arithmetic comes before a change of layout, which FINN can leave to the host only at the end.
  const bool own_layout = held(value).channels_last;
  ValueId id = kNoValue;
  if (own_layout && !channels_last) {
    id = Add(Transpose{{0, 3, 1, 2}}, {Plain(value, true)});
  } else {
    const Held floats = InFloats(value, channels_last);
    id = Affine(floats.id, floats.gain, floats.offset, channels_last);
    if (!floats.gain.Is(1) || !floats.offset.IsIntegral()) id = Whole(id);
  }
  return plain_[{value, channels_last}] = id;
}

ValueId Translator::Original(ValueId value) {
  if (value == kNoValue) return value;
  const Held& own = held(value);
  const ElementType type = old_.element(value);
  const bool as_it_was = element(own.id) == type && own.gain.Is(1) && own.offset.Is(0);
  return as_it_was && !own.channels_last ? own.id : ConvertTo(Plain(value), type);
}

std::optional<Param> Translator::Known(ValueId value) const {
  if (value == kNoValue) return 0;
  const Held& own = held(value);
  const std::optional<Param> param = Param::Of(graph_, own.id);
  if (!param || !param->IsFinite() || own.channels_last) return std::nullopt;
  return *param * own.gain + own.offset;
}

ValueId Translator::Reals(const Param& param, int rank, ElementType type) {
  return Constant(param.ToTensor(type, std::max(rank, param.rank())));
}

ValueId Translator::Affine(ValueId id, const Param& gain, const Param& offset, bool channels_last) {
  const ElementType type = element(id);
  for (const auto& [op, param, neutral] : {std::tuple(kMultiply, gain, 1), {kAdd, offset, 0}}) {
    const Param rounded = param.RoundedTo(type);
    if (rounded.Is(neutral)) continue;
    const ValueId other = Reals(channels_last ? rounded.Permuted(kToChannelsLast, 4) : rounded,
                                shape(id).rank(), type);
    id = Add(op, {id, other});
  }
  return id;
}

ValueId Translator::AddCustom(std::string type, ValueSpan inputs,
                              std::vector<OpaqueAttribute> attributes, const Shape& shape,
                              int64_t version) {
  return Add(Opaque{"qonnx.custom_op.general",
                    std::move(type),
                    version,
                    std::move(attributes),
                    {{element(inputs[0]), shape}}},
             inputs);
}

ValueId Translator::AddMultiThreshold(ValueId x, const Tensor& thresholds, bool channels_last,
                                      double scale, double bias, std::string datatype) {
  const int rank = shape(x).rank();
  const int64_t count = thresholds.extents().back();
  const int64_t rows = thresholds.size() / count;
  const IntSpan own = IntSpan(thresholds.extents()).first(thresholds.rank() - 1);
  const auto axis = rows == 1 ? 1 : rank - (own.end() - absl::c_find(own, rows));
  if (rank < 2 || axis >= rank || axis == 0 || (channels_last && axis != 1)) return kNoValue;
  // qonnx looks only for the place of the C.
  std::string layout = rank == 2   ? "NC"
                       : rank == 3 ? "NCW"
                                   : "NC" + std::string(rank - 4, 'D') + "HW";
  const auto channel = layout.begin() + (channels_last ? 3 : axis);
  std::rotate(layout.begin() + 1, layout.begin() + 2, channel + 1);
  return AddCustom("MultiThreshold", {x, Constant(thresholds.Reshaped({rows, count}))},
                   {{"out_dtype", std::move(datatype)},
                    {"out_scale", scale},
                    {"out_bias", bias},
                    {"data_layout", std::move(layout)}},
                   shape(x));
}

void Translator::NameAfter(ValueId id, NodeId node) {
  if (id == kNoValue || !graph_.name(graph_.producer(id)).empty()) return;
  graph_.SetName(graph_.producer(id), old_.name(node));
}

std::optional<Held> Translator::TranslateCommon(NodeId node) {
  const Op& op = old_.op(node);
  if (op.As<Dequantize>() != nullptr) return OfDequantize(node);
  const auto is_constant = [&](ValueId v) { return v == kNoValue || constant(held(v).id); };
  const ValueId data = old_.input(node, 0);
  if (absl::c_all_of(old_.inputs(node), is_constant) || data == kNoValue) return std::nullopt;
  const ElementType type = old_.element(old_.output(node));
  // A barrier to some runtime's fusions would hide a quantizer from the layer after it.
  if (op.Is(kMaximum) && old_.input(node, 1) == data) return held(data);
  if (IsFloat(type) && old_.element(data) == type) return OfArithmetic(node);
  const bool stores_codes = op.As<Convert>() && IsFloat(old_.element(data)) && IsInteger(type) &&
                            element(held(data).id) == ElementType::kF32 && ranges_.Codes(data);
  if (!IsHeldInFloats(old_.element(data)) && !stores_codes) return std::nullopt;
  const bool last = held(data).channels_last;
  if (op.As<Convert>() != nullptr) {
    if (type == ElementType::kF32) return Held{Plain(data, last), 1, 0, last};
    if (!IsHeldInFloats(type) || !RangeOf(type).Contains(ranges_[data])) return std::nullopt;
    return InFloats(data, last);
  }
  if (!IsHeldInFloats(type)) return std::nullopt;
  if (const auto* shift = op.As<ShiftCodes>()) {
    const Held codes = InFloats(data, last);
    const double sign = shift->negate ? -1 : 1;
    return Held{codes.id, codes.gain * sign,
                codes.offset * sign + static_cast<double>(shift->offset), last};
  }
  // Floats would not wrap.
  if (!op.traits().selects && ranges_[old_.output(node)] == RangeOf(type)) return std::nullopt;
  if (op.Is(kAdd) || op.Is(kSubtract) || op.Is(kMultiply)) return OfArithmetic(node);
  return op.traits().selects ? OfSelection(node) : std::nullopt;
}

std::optional<Held> Translator::OfDequantize(NodeId node) {
  const auto& op = *old_.Match<Dequantize>(node);
  const ValueId codes = old_.input(node, 0);
  const bool last = held(codes).channels_last;
  const std::optional<Param> scale = Known(old_.input(node, 1));
  const std::optional<Param> zero = Known(old_.input(node, 2));
  if (!scale || !zero || op.blocks.size != 0 || op.type == ElementType::kF64) {
    Values inputs;
    for (const ValueId input : old_.inputs(node)) inputs.push_back(Plain(input));
    const absl::StatusOr<Values> results = op.Decompose(*this, inputs);
    Fail(results.status());
    return Held{results.ok() ? results->front() : kNoValue};
  }
  const Held stored = InFloats(codes, last);
  ValueId id = ConvertTo(stored.id, ElementType::kF32);
  id = Affine(id, 1, (stored.offset - *zero) / stored.gain, last);
  return Held{ConvertTo(Affine(id, stored.gain * *scale, 0, last), op.type), 1, 0, last};
}

// Whole constants go into the gain and the offset. Other elementwise ops keep the layout.
std::optional<Held> Translator::OfArithmetic(NodeId node) {
  const Op& op = old_.op(node);
  const ValueSpan inputs = old_.inputs(node);
  const Shape& result = old_.shape(old_.output(node));
  const bool last = result.rank() == 4 && absl::c_any_of(inputs, [&](ValueId input) {
                      return input != kNoValue && held(input).channels_last;
                    });
  const bool whole = IsInteger(old_.element(inputs[0]));
  if (!whole && (!last || !(op.As<Binary>() || op.As<Unary>()))) return std::nullopt;
  const std::optional<Param> other = whole ? Known(inputs[1]) : std::nullopt;
  if (other && old_.shape(inputs[0]) == result) {
    const Held x = InFloats(inputs[0], last);
    if (!op.Is(kMultiply)) {
      return Held{x.id, x.gain, op.Is(kAdd) ? x.offset + *other : x.offset - *other, last};
    }
    if (!other->Any([](double factor) { return factor == 0; })) {
      return Held{x.id, x.gain * *other, x.offset * *other, last};
    }
  }
  if (whole && op.Is(kAdd) && !other) {
    const Held a = InFloats(inputs[0], last);
    const Held b = InFloats(inputs[1], last);
    const auto scaled = [&](const Held& x) {
      return x.gain.Is(1) ? x.id : Whole(Affine(x.id, x.gain, 0, last));
    };
    return Held{Add(kAdd, {scaled(a), scaled(b)}), 1, a.offset + b.offset, last};
  }
  Values operands;
  for (const ValueId input : inputs) operands.push_back(Plain(input, last));
  return Held{Add(op, operands), 1, 0, last};
}

std::optional<Held> Translator::OfSelection(NodeId node) {
  const Op& op = old_.op(node);
  const Traits traits = op.traits();
  const Held& data = held(old_.input(node, 0));
  const bool keeps_grid = traits.values() == PortMask{0} && !traits.fills && !traits.elementwise &&
                          data.gain.is_scalar() && data.gain.scalar() > 0 &&
                          data.offset.is_scalar();
  Values inputs;
  for (const ValueId input : old_.inputs(node)) {
    const bool is_value = traits.values().contains(static_cast<int>(inputs.size()));
    inputs.push_back(!is_value ? Original(input) : keeps_grid ? InFloats(input).id : Plain(input));
  }
  const ValueId id = Add(op, inputs);
  return keeps_grid ? Held{id, data.gain, data.offset} : Held{id};
}

std::string AnnotationOf(const Graph& graph, ValueId value, absl::string_view key) {
  for (const auto& [own, text] : graph.metadata(graph.producer(value))) {
    if (own == absl::StrCat(kAnnotationPrefix, key)) return text;
  }
  return "";
}

void Annotate(Graph& graph, ValueId value, absl::string_view key, std::string text) {
  if (value == kNoValue || text.empty() || !AnnotationOf(graph, value, key).empty()) return;
  Metadata metadata = graph.metadata(graph.producer(value));
  metadata.emplace_back(absl::StrCat(kAnnotationPrefix, key), std::move(text));
  graph.SetMetadata(graph.producer(value), std::move(metadata));
}

std::string QonnxDatatype(const Interval& codes) {
  const CodeType type = CodeType::Holding(codes);
  return type.bits == 1 ? "BINARY" : absl::StrCat(type.is_signed ? "INT" : "UINT", type.bits);
}

absl::Status DecomposeAll(Graph& graph, absl::FunctionRef<bool(const Op&)> wanted) {
  return ForEachNode(graph, [&](NodeId node) {
    if (!wanted(graph.op(node))) return absl::OkStatus();
    Patch patch(graph);
    LOWBIT_RETURN_IF_ERROR(Within(graph.Label(node), patch.Decompose(node)));
    return graph.Apply(std::move(patch));
  });
}

}  // namespace lowbit
