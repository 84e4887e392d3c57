// ONNX Runtime fuses QuantizeLinear and DequantizeLinear with the ops around them, and does not
// check every condition. Groups in a form that is known to fuse rightly stay as they are. Every
// other gets a barrier: a Max of one operand, which is a copy that no fusion looks through.
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/formats/onnx/program.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/pairs.h"
#include "protozero/pbf_reader.hpp"

namespace lowbit::onnx {
namespace {

using enum ElementType;

// What the runtime may do with an op between quantizers.
enum class Role : uint8_t {
  kUnknown,
  kInert,       // Nothing. It has no quantized form, and is never dropped.
  kMoves,       // Moves quantizers across it, or drops it.
  kClamps,      // Drops it before a quantizer that clamps as much.
  kArithmetic,  // Drops it, or merges it into a layer. Add and Mul have quantized forms.
  kQuantized,   // Replaces it by a quantized form that is right.
  kLayer,
  kQuantize,
  kDequantize,
};

Role RoleOf(const ProgramNode& node) {
  static const auto roles = [] {
    absl::flat_hash_map<absl::string_view, Role> all;
    const auto add = [&](Role role, std::initializer_list<absl::string_view> types) {
      for (const absl::string_view type : types) all.emplace(type, role);
    };
    add(Role::kInert, {"ConvInteger",
                       "Elu",
                       "Erf",
                       "Exp",
                       "Gelu",
                       "GRU",
                       "HardSigmoid",
                       "HardSwish",
                       "InstanceNormalization",
                       "LayerNormalization",
                       "Log",
                       "LSTM",
                       "MatMulInteger",
                       "Pow",
                       "PRelu",
                       "ReduceMean",
                       "Round",
                       "Shape",
                       "Sqrt",
                       "Tanh"});
    add(Role::kMoves, {"ArgMax", "Cast", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather",
                       "GatherElements", "Identity", "MaxPool", "Reshape", "Slice", "SpaceToDepth",
                       "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"});
    add(Role::kClamps, {"Clip", "Relu"});
    add(Role::kArithmetic, {"Add", "Div", "Mul", "Sub"});
    add(Role::kQuantized, {"AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "Sigmoid"});
    add(Role::kLayer, {"Conv", "Gemm", "MatMul"});
    add(Role::kQuantize, {"QuantizeLinear"});
    add(Role::kDequantize, {"DequantizeLinear"});
    return all;
  }();
  const auto found = roles.find(node.type);
  return found == roles.end() || !node.domain.empty() ? Role::kUnknown : found->second;
}

// 0 for one that is no integer. The writer leaves out an attribute that has its default value.
std::optional<int64_t> Attribute(const ProgramNode& node, absl::string_view name) {
  protozero::pbf_reader fields(node.attributes);
  while (fields.next(NodeField::kAttribute)) {
    protozero::pbf_reader attribute = fields.get_message();
    if (!attribute.next(AttributeField::kName) || attribute.get_string() != name) continue;
    return attribute.next(AttributeField::kInt) ? attribute.get_int64() : 0;
  }
  return std::nullopt;
}

// One positive f32 scale and one 8-bit zero point: the only grid that every fusion expects.
struct PlainGrid {
  double scale = 1;
  int64_t zero = 0;
  ElementType type = kU8;

  bool operator==(const PlainGrid&) const = default;
};

// What a value is to a fusion.
struct Origin {
  enum class Kind : uint8_t {
    kReal,         // No DequantizeLinear is near.
    kDequantized,  // The result of `dequantize`, perhaps moved.
    kFusable,      // A plain quantizer after it completes a group that fuses rightly.
    kDoubtful,
  };

  Kind kind = Kind::kReal;
  bool moved = false;      // By an op that a quantizer may cross or absorb.
  bool product = false;    // Of a MatMul, which an Add would turn into a Gemm.
  bool convolved = false;  // Of a Conv, which is never dropped.
  bool shown = false;      // Whether it, or what it was moved from, is an output of its graph.
  int dequantize = -1;
  int identity = -1;  // The node that makes it, if that is an Identity.
  double step = 0;    // Of a fusable result: the real value of one unit of its integer arithmetic.
};

using Kind = Origin::Kind;

class Guard {
 public:
  Guard(Program& program, bool assumes_vnni)
      : program_(program), assumes_vnni_(assumes_vnni), origins_(program.wires.size()) {}

  int Run() {
    const int count = static_cast<int>(program_.nodes.size());
    for (node_ = 0; node_ < count; ++node_) {
      if (!node().is_live) continue;
      Origin origin = Visit();
      origin.shown |= node().output_count > 0 && program_.wires[node().first_output].is_port;
      origin.identity = node().type == "Identity" ? node_ : -1;
      std::fill_n(origins_.begin() + node().first_output, node().output_count, origin);
    }
    if (barriers_.empty()) return count_;
    for (ProgramGraph& graph : program_.graphs) {
      for (const int position : std::exchange(graph.nodes, {})) {
        if (const auto found = barriers_.find(position); found != barriers_.end()) {
          graph.nodes.insert(graph.nodes.end(), found->second.begin(), found->second.end());
        }
        graph.nodes.push_back(position);
      }
    }
    return count_;
  }

 private:
  const ProgramNode& node() const { return program_.nodes[node_]; }

  static ValueId Input(const ProgramNode& node, int port) {
    return port < std::ssize(node.inputs) ? node.inputs[port] : kNoValue;
  }

  const Tensor* Constant(const ProgramNode& node, int port) const {
    const ValueId value = Input(node, port);
    return value == kNoValue ? nullptr : program_.wire(value).operand.constant;
  }

  Origin At(int port) const {
    return Input(node(), port) == kNoValue ? Origin() : origins_[Index(Input(node(), port))];
  }

  void Block(int port) {
    const ValueId value = node().inputs[port];
    ++count_;
    // That is how a barrier is read, and writing the file again should add none.
    if (const int identity = node().type == "Identity" ? node_ : At(port).identity; identity >= 0) {
      program_.nodes[identity].type = "Max";
      origins_[program_.nodes[identity].first_output] = {};
      return;
    }
    const ValueId copy = program_.AddWire({.operand = {program_.wire(value).operand.type},
                                           .graph = program_.wires[node().first_output].graph,
                                           .is_live = true});
    origins_.emplace_back();
    program_.nodes[node_].inputs[port] = copy;
    barriers_[node_].push_back(static_cast<int>(program_.nodes.size()));
    program_.nodes.push_back({.type = "Max",
                              .inputs = {value},
                              .first_output = Index(copy),
                              .output_count = 1,
                              .is_live = true});
  }

  std::optional<PlainGrid> GridOf(const ProgramNode& node, ValueId codes) const {
    const Tensor* scale = Constant(node, 1);
    const Tensor* zero = Constant(node, 2);
    const ElementType type = program_.wire(codes).operand.type->element;
    const bool has_zero = zero != nullptr ? zero->rank() == 0 && (type == kU8 || type == kI8)
                                          : Input(node, 2) == kNoValue && type == kU8;
    if (!has_zero || scale == nullptr || scale->element() != kF32 || scale->rank() != 0 ||
        scale->Real(0) <= 0 || !std::isnormal(static_cast<float>(scale->Real(0)))) {
      return std::nullopt;
    }
    return PlainGrid{scale->Real(0), zero != nullptr ? zero->Integer(0) : 0, type};
  }

  std::optional<PlainGrid> GridAt(int port) const {
    if (At(port).kind != Kind::kDequantized) return std::nullopt;
    const ProgramNode& dequantize = program_.nodes[At(port).dequantize];
    return GridOf(dequantize, dequantize.inputs[0]);
  }

  Origin Visit() {
    const bool near = absl::c_any_of(node().inputs, [&](ValueId value) {
      return value != kNoValue && origins_[Index(value)].kind != Kind::kReal;
    });
    const Role role = RoleOf(node());
    if (role == Role::kDequantize) return {.kind = Kind::kDequantized, .dequantize = node_};
    if (role == Role::kQuantize) return VisitQuantize();
    if (role == Role::kMoves || role == Role::kClamps) return VisitMovement();
    if (!near || role == Role::kInert) return {};
    if (role == Role::kArithmetic) return VisitArithmetic();
    if (role == Role::kLayer) return VisitLayer();
    return role == Role::kQuantized ? VisitQuantized() : VisitUnknown();
  }

  Origin VisitQuantize() {
    // Beyond this ratio of steps, the quantized kernels overflow or throw.
    constexpr double kMostGain = 256;
    const Origin input = At(0);
    const std::optional<PlainGrid> grid = GridOf(node(), ValueId{node().first_output});
    // A quantizer that moves up would round an output on its way. Two grids in a row would be
    // merged into a third.
    const bool safe = (input.kind == Kind::kReal && (!input.moved || (grid && !input.shown))) ||
                      (grid && (grid == GridAt(0) || (input.kind == Kind::kFusable &&
                                                      input.step < kMostGain * grid->scale)));
    if (!safe) Block(0);
    return {};
  }

  Origin VisitMovement() {
    if (At(0).kind == Kind::kDequantized && !GridAt(0) && RoleOf(node()) == Role::kMoves) Block(0);
    if (node().type == "Max") return {};
    Origin origin = At(0);
    if (RoleOf(node()) == Role::kClamps && origin.kind == Kind::kDequantized) {
      origin.kind = Kind::kDoubtful;
    }
    origin.moved = true;
    return origin;
  }

  Origin VisitArithmetic() {
    for (const int port : {0, 1}) {
      // The runtime would take it for a bias on the grid of the sums.
      if (At(port).product && At(1 - port).kind == Kind::kDequantized) Block(1 - port);
      const Tensor* constant = Constant(node(), port);
      if (constant == nullptr || At(1 - port).kind != Kind::kDequantized) continue;
      const double neutral = node().type == "Add" || node().type == "Sub" ? 0 : 1;
      if (constant->size() > 0 && constant->Real(0) != neutral) return {};
      Block(1 - port);
      return {};
    }
    return node().type == "Add" || node().type == "Mul" ? VisitQuantized()
                                                        : Origin{Kind::kDoubtful};
  }

  Origin VisitQuantized() const {
    if (Attribute(node(), "ceil_mode") || Attribute(node(), "dilations")) return {Kind::kDoubtful};
    // An Add or Mul with a constant may be merged into a Conv. No other op goes away there.
    if (At(0).convolved || At(1).convolved) {
      const bool merges = (node().type == "Add" || node().type == "Mul") &&
                          (At(0).kind == Kind::kReal || At(1).kind == Kind::kReal);
      return merges ? Origin{.kind = Kind::kDoubtful, .convolved = true} : Origin();
    }
    const bool multiplies = node().type == "Mul";
    double step = multiplies ? 1 : 0;
    bool all_plain = true;
    for (int port = 0; port < std::ssize(node().inputs); ++port) {
      // Only an op whose operands are all dequantized is fused.
      const bool computed = Constant(node(), port) == nullptr;
      if (At(port).kind == Kind::kReal && computed && !At(0).product && !At(1).product) return {};
      const std::optional<PlainGrid> grid = GridAt(port);
      all_plain &= grid.has_value();
      if (grid) step = multiplies ? step * grid->scale : std::max(step, grid->scale);
    }
    return {.kind = all_plain ? Kind::kFusable : Kind::kDoubtful, .step = step};
  }

  // The op may be dropped or merged into a layer, which would then read the DequantizeLinear.
  Origin VisitUnknown() {
    if (node().type == "Pad" && At(0).kind == Kind::kDequantized) Block(0);
    return {Kind::kDoubtful};
  }

  // The scales of 8-bit weights that vary at most by output channel, and cannot saturate a kernel.
  std::optional<std::vector<double>> WeightScales() const {
    if (At(1).kind != Kind::kDequantized || At(1).moved) return std::nullopt;
    const ProgramNode& dequantize = program_.nodes[At(1).dequantize];
    const Tensor* codes = Constant(dequantize, 0);
    const Tensor* scale = Constant(dequantize, 1);
    const Tensor* zero = Constant(dequantize, 2);
    if (codes == nullptr || scale == nullptr || scale->element() != kF32 ||
        Attribute(dequantize, "block_size") || zero == nullptr || !zero->IsUniform()) {
      return std::nullopt;
    }
    const bool by_rows = node().type == "Conv" || Attribute(node(), "transB");
    const bool by_channel = Attribute(dequantize, "axis").value_or(1) == (by_rows ? 0 : 1);
    if ((node().type != "Conv" && codes->rank() != 2) || (scale->rank() > 0 && !by_channel) ||
        !(codes->element() == kU8 ||
          (codes->element() == kI8 && (assumes_vnni_ || PairsFit(*codes))))) {
      return std::nullopt;
    }
    return scale->ToReals();
  }

  // The runtime rounds a real bias, and takes an integer one to lie on the grid of the sums.
  bool HasBiasOnGrid(double input_scale, absl::Span<const double> weight_scales) const {
    if (Input(node(), 2) == kNoValue) return true;
    if (At(2).kind != Kind::kDequantized || At(2).moved) return false;
    const ProgramNode& dequantize = program_.nodes[At(2).dequantize];
    const Tensor* codes = Constant(dequantize, 0);
    const Tensor* scale = Constant(dequantize, 1);
    if (codes == nullptr || codes->element() != kI32 || codes->rank() != 1 || scale == nullptr) {
      return false;
    }
    return absl::c_equal(scale->ToReals(), weight_scales, [&](double bias, double weights) {
      return std::abs(bias - input_scale * weights) <= std::abs(bias) * 0x1p-22;
    });
  }

  Origin VisitLayer() {
    const bool is_matmul = node().type == "MatMul";
    const std::optional<PlainGrid> input = GridAt(0);
    const auto scales = input ? WeightScales() : std::nullopt;
    if (input && scales && !scales->empty() && HasBiasOnGrid(input->scale, *scales) &&
        !Attribute(node(), "alpha") && !Attribute(node(), "beta")) {
      return {.kind = Kind::kFusable,
              .product = is_matmul,
              .step = input->scale * *absl::c_max_element(*scales)};
    }
    // A product of matrices is fused even with no quantizer after it. Weight-only layers become
    // MatMulNBits, which is what keeps them quick.
    if (node().type != "Conv" && At(0).kind == Kind::kDequantized &&
        At(1).kind == Kind::kDequantized) {
      Block(1);
    }
    return {.kind = Kind::kDoubtful, .product = is_matmul, .convolved = node().type == "Conv"};
  }

  Program& program_;
  bool assumes_vnni_;
  std::vector<Origin> origins_;              // By wire.
  absl::flat_hash_map<int, Ints> barriers_;  // By the node that they stand before.
  int node_ = 0;
  int count_ = 0;
};

}  // namespace

int AddFusionBarriers(Program& program, bool assumes_vnni) {
  return Guard(program, assumes_vnni).Run();
}

}  // namespace lowbit::onnx
