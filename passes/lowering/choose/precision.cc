// Chooses the integer type of each quantizer from what its consumers take.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/acceptance.h"
#include "lowbit/passes/lowering/choose/regions.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/passes/rules/marks.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/targets/target.h"

namespace lowbit {
namespace {

using CodeTypes = std::vector<CodeType>;

std::string Listed(absl::Span<const CodeType> types) {
  return absl::StrJoin(types, ", ",
                       [](std::string* out, const CodeType& type) { *out += ToString(type); });
}

// Why a contraction cannot be lowered as it stands, if that is plain from its operands.
std::optional<std::string> WhyReal(const RuleContext& context, const Layer& layer) {
  const Graph& graph = context.graph;
  if (context.KeepsFloat(layer.node())) return "kept in float";
  for (int port = 0; port < 2; ++port) {
    const ValueId operand = layer.operand(port);
    if (graph.constant(operand) != nullptr) return "unquantized weights";
    const std::optional<Limits> limits = OutputLimits(graph, graph.producer(operand));
    const std::optional<Grid> grid = GridOf(graph, graph.producer(operand));
    const Param scale = limits ? limits->high - limits->low : grid.value_or(Grid()).scale;
    if (!layer.CheckShapes(port, scale) && layer.AxisVaryingInSum(port, scale)) {
      return absl::StrCat("the scale of its ", layer.Role(port), " varies along the sum");
    }
  }
  return std::nullopt;
}

absl::Status MarkQuantizable(PassContext& pass) {
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  return ForEachNode(graph, [&](NodeId node) {
    std::optional<std::string> why;
    if (const std::optional<Layer> layer = Layer::Match(graph, node)) {
      why = WhyReal(context, *layer);
    } else if (graph.Match<FakeQuantize>(node) != nullptr &&
               !FeedsIntegerOp(context, graph.output(node))) {
      why = "no user takes codes";
    }
    if (why) {
      pass.marks().real_nodes.insert(node);
      pass.Note(node, [&] { return absl::StrCat("stays real: ", *why); });
    }
    return absl::OkStatus();
  });
}

// Visits each port that gets real activations and could take their codes.
absl::Status ForEachIntegerPort(const RuleContext& context,
                                absl::FunctionRef<void(Use, const PortProfile&)> visit) {
  const Graph& graph = context.graph;
  return ForEachNode(graph, [&](NodeId node) {
    if (IsQuantizer(graph, node) || context.marks.real_nodes.contains(node))
      return absl::OkStatus();
    const PortMask data = graph.op(node).traits().data;
    for (int port = 0; port < std::ssize(graph.inputs(node)) && data.contains(port); ++port) {
      const ValueId value = graph.input(node, port);
      if (value == kNoValue || !IsFloat(graph.element(value))) continue;
      const NodeId source = graph.producer(value);
      const bool quantized = graph.Match<FakeQuantize>(source) != nullptr ||
                             graph.Match<Dequantize>(source) != nullptr;
      if (quantized ? graph.constant(graph.input(source, 0)) != nullptr
                    : !graph.op(source).preserves_codes()) {
        continue;
      }
      const PortProfile& profile = context.target.port(graph.op(node).name(), port);
      if (!profile.types.empty()) visit({node, port}, profile);
    }
    return absl::OkStatus();
  });
}

absl::Status RestrictPrecisions(PassContext& pass) {
  return ForEachIntegerPort(pass.context(), [&](Use use, const PortProfile& port) {
    pass.marks().type_demands.push_back({use, &port});
    pass.Note(use.node,
              [&] { return absl::StrCat("input ", use.port, " takes ", Listed(port.types)); });
  });
}

absl::Status RestrictGranularity(PassContext& pass) {
  const Graph& graph = pass.context().graph;
  return ForEachIntegerPort(pass.context(), [&](Use use, const PortProfile& port) {
    // A dense layer sums over its channels, whatever the target says.
    const auto* convolution = graph.Match<Convolution>(use.node);
    const bool dense = use.port == 0 && IsContraction(graph.op(use.node)) &&
                       (convolution == nullptr || convolution->groups == 1);
    if (!dense && port.granularity != Granularity::kPerTensor) return;
    pass.marks().per_tensor_ports.push_back(use);
    pass.Note(use.node, [&] { return absl::StrCat("input ", use.port, " takes one scale"); });
  });
}

// A quantizer of activations whose type is still open.
struct Member {
  NodeId node;
  std::optional<Levels> levels;  // Absent for a Quantize.
};

// The amount to add to the codes of `op`, and to its zero point, for `type` to hold them.
std::optional<double> OffsetInto(const CodeType& type, const Quantize& op) {
  const Interval codes = op.codes();
  const double whole_type = IsInteger(op.type) ? type.range().low - RangeOf(op.type).low : 0;
  for (const double offset : {0.0, whole_type, type.range().low - codes.low}) {
    if (type.range().Contains({codes.low + offset, codes.high + offset})) return offset;
  }
  return std::nullopt;
}

// Whether the codes of a Quantize can change type unseen: only dequantizations read them.
bool CanRetype(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const auto* op = graph.Match<Quantize>(node);
  if (op == nullptr || !context.target.update_precisions || op->blocks.size != 0) return false;
  if (IsTinyFloat(op->type)) return false;
  return std::ranges::all_of(graph.uses(graph.output(node)), [&](Use use) {
    return use.port == 0 && graph.Match<Dequantize>(use.node) != nullptr;
  });
}

std::optional<CodeType> BestType(const Graph& graph, const Member& member,
                                 absl::Span<const CodeType> types) {
  if (member.levels) return ChooseCodeType(types, *member.levels);
  const Quantize& op = *graph.Match<Quantize>(member.node);
  std::optional<CodeType> best;
  for (const CodeType& type : types) {
    const std::optional<double> offset = OffsetInto(type, op);
    if (!offset || type.bits > 16) continue;
    if (*offset == 0 && type.storage() == op.type) return type;
    const bool saves_shift = best && best->bits == type.bits && *offset == 0;
    if (!best || saves_shift) best = type;
  }
  return best;
}

// D(Q(x; z); z') == D(Q(x; z + n); z' + n) in a type that holds the shifted codes. Bit-exact,
// because the zero point is added after rounding.
Outcome Retype(const Graph& graph, NodeId node, const CodeType& type) {
  Quantize op = *graph.Match<Quantize>(node);
  const double offset = OffsetInto(type, op).value_or(0);
  if (type.storage() == op.type && offset == 0) return NoMatch{};
  const std::optional<Grid> grid = GridOf(graph, node);
  if (!grid || (op.zero_first && !grid->zero.Is(0))) return NoMatch{};
  const Param zero = grid->zero + offset;
  if (!zero.IsIntegral() || !RangeOf(type.storage()).Contains(zero.Hull())) return NoMatch{};

  const Interval codes = {op.codes().low + offset, op.codes().high + offset};
  op.type = type.storage();
  op.zero_first = false;
  SetCodes(op, codes);
  Patch patch(graph);
  const ValueId x = graph.input(node, 0);
  const ValueId new_zero = zero.Is(0) ? kNoValue : AddParam(patch, zero, op.type, x);
  const ValueId retyped = patch.AddInPlaceOf(node, op, {x, graph.input(node, 1), new_zero});
  patch.NameValue(retyped, graph.name(graph.output(node)));
  for (const Use& use : graph.uses(graph.output(node))) {
    std::optional<Grid> old = GridOf(graph, use.node);
    if (!old) return NoMatch{};
    if (!old->zero.IsIntegral()) {
      return Declined{.code = "zero-point-not-whole",
                      .reason = absl::StrCat("its codes are read with the zero point ",
                                             ToString(old->zero), ", which a shift would round"),
                      .hint = absl::StrCat("quantize this tensor to ", ToString(type))};
    }
    old->zero = old->zero + offset;
    const ValueId real = graph.output(use.node);
    const ValueId decoded = AddDequantize(patch, retyped, *old, graph.element(real));
    patch.NameProducer(decoded, graph.name(use.node));
    patch.Replace(real, decoded);
  }
  return patch;
}

struct Region {
  std::vector<Member> members;
  CodeTypes types;
};

bool Takes(const PortProfile& port, const CodeType& type) {
  return std::ranges::any_of(port.types, [&](const CodeType& taken) {
    return taken.storage() == type.storage() && taken.bits >= type.bits;
  });
}

// Keeps the types that the port takes. If there are none, that consumer alone gets other codes.
void Restrict(PassContext& pass, const PrecisionMarks::TypeDemand& demand, Region& region) {
  CodeTypes common;
  std::ranges::copy_if(region.types, std::back_inserter(common),
                       [&](const CodeType& type) { return Takes(*demand.port, type); });
  if (!common.empty()) {
    region.types = std::move(common);
    return;
  }
  pass.Note(demand.use.node, [&] {
    return absl::StrCat("input ", demand.use.port, " takes none of ", Listed(region.types));
  });
}

absl::Status Settle(PassContext& pass, Region& region) {
  const Graph& graph = pass.context().graph;
  const auto any_member_is = [&](bool is_signed) {
    return std::ranges::any_of(region.members, [&](const Member& member) {
      const std::optional<CodeType> type = BestType(graph, member, region.types);
      return type && type->is_signed == is_signed;
    });
  };
  // Codes that meet in a Concat need one type.
  if (region.members.size() > 1 && any_member_is(true) && any_member_is(false)) {
    const bool is_signed = region.types.front().is_signed;
    std::erase_if(region.types, [&](const CodeType& type) { return type.is_signed != is_signed; });
  }
  for (const Member& member : region.members) {
    const std::optional<CodeType> type = BestType(graph, member, region.types);
    if (!type) continue;
    if (member.levels) {
      pass.marks().code_types[member.node] = *type;
      pass.Note(member.node, [&] { return absl::StrCat("gives ", ToString(*type)); });
    } else {
      LOWBIT_RETURN_IF_ERROR(pass.Submit(member.node, Retype(graph, member.node, *type)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Member>> FindMembers(const RuleContext& context) {
  const Graph& graph = context.graph;
  std::vector<Member> members;
  LOWBIT_RETURN_IF_ERROR(ForEachNode(graph, [&](NodeId node) {
    if (!IsQuantizer(graph, node) || graph.constant(graph.input(node, 0)) != nullptr ||
        context.marks.real_nodes.contains(node)) {
      return absl::OkStatus();
    }
    std::optional<Levels> levels = LevelsToSplit(context, node);
    if (levels || CanRetype(context, node)) members.push_back({node, std::move(levels)});
    return absl::OkStatus();
  }));
  return members;
}

absl::Status PropagatePrecisions(PassContext& pass) {
  const RuleContext& context = pass.context();
  const Graph& graph = context.graph;
  LOWBIT_ASSIGN_OR_RETURN(std::vector<Member> members, FindMembers(context));
  if (members.empty()) return absl::OkStatus();

  Regions joined(context);
  for (const Member& member : members) {
    if (member.levels) continue;
    const ValueId codes = graph.output(member.node);
    for (const Use& use : graph.uses(codes)) joined.Join(graph.output(use.node), codes);
  }
  std::vector<Region> regions;
  absl::flat_hash_map<ValueId, size_t> slots;
  for (Member& member : members) {
    const auto [slot, is_new] =
        slots.emplace(joined.Find(graph.output(member.node)), regions.size());
    if (is_new) regions.push_back({.types = context.target.activation_types});
    regions[slot->second].members.push_back(std::move(member));
  }
  // Contractions choose first: a conflict costs them most.
  for (const bool contractions : {true, false}) {
    for (const PrecisionMarks::TypeDemand& demand : context.marks.type_demands) {
      const NodeId user = demand.use.node;
      if (!graph.contains(user) || IsContraction(graph.op(user)) != contractions) continue;
      const auto slot = slots.find(joined.Find(graph.input(user, demand.use.port)));
      if (slot != slots.end()) Restrict(pass, demand, regions[slot->second]);
    }
  }
  for (Region& region : regions) LOWBIT_RETURN_IF_ERROR(Settle(pass, region));
  return absl::OkStatus();
}

}  // namespace

void AddPrecisionRewrites(Rewrites& rewrites) {
  const auto analysis = [&](std::string name, std::string meaning, GraphPass pass) {
    rewrites.push_back({.name = std::move(name),
                        .stage = Stage::kChoose,
                        .meaning = std::move(meaning),
                        .pass = std::move(pass)});
  };
  analysis("mark-quantizable",
           "Finds the layers that cannot be lowered and the quantizers whose codes no op can use.",
           MarkQuantizable);
  rewrites.push_back(HoistQuantizerRewrite());
  analysis("restrict-precisions", "Notes the integer types that each port takes on the target.",
           RestrictPrecisions);
  analysis("restrict-granularity", "Notes the ports that take only one scale for a whole tensor.",
           RestrictGranularity);
  AddAlignmentRewrites(rewrites);
  analysis("propagate-precisions",
           "Gives quantizers that meet through type-preserving ops a type that their users take.",
           PropagatePrecisions);
}

}  // namespace lowbit
