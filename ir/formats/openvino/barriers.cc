#include "lowbit/ir/formats/openvino/barriers.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/patch.h"

namespace lowbit::openvino {
namespace {

// What OpenVINO may do with a layer that reads a scaled value.
enum class Role : uint8_t {
  kUnknown,
  kInert,       // Nothing.
  kRelu,        // Moves the scale past it.
  kArithmetic,  // Merges it with the scale.
  kProduct,
  kConvert,
  kQuantizer,
  kReduction,  // Fuses a FakeQuantize into it, wrongly.
};

Role RoleOf(const Opaque& layer) {
  static const auto roles = [] {
    absl::flat_hash_map<absl::string_view, Role> all;
    const auto add = [&](Role role, std::initializer_list<absl::string_view> types) {
      for (const absl::string_view type : types) all.emplace(type, role);
    };
    // The sequences are there to be run on the codes.
    add(Role::kInert,
        {"Elu", "Erf", "Exp", "Gelu", "GRUSequence", "HSigmoid", "HSwish", "LSTMSequence", "Mish",
         "Round", "ShapeOf", "Sigmoid", "SoftMax", "Swish", "Tanh"});
    add(Role::kRelu, {"Clamp", "PReLU", "ReLU"});
    add(Role::kArithmetic, {"Add", "BatchNormInference", "Divide", "Multiply", "Subtract"});
    add(Role::kProduct, {"Convolution", "ConvolutionBackpropData", "GroupConvolution",
                         "GroupConvolutionBackpropData", "MatMul"});
    add(Role::kReduction, {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin",
                           "ReduceProd", "ReduceSum"});
    add(Role::kConvert, {"Convert"});
    add(Role::kQuantizer, {"FakeQuantize"});
    return all;
  }();
  const auto found = roles.find(layer.type);
  return found == roles.end() ? Role::kUnknown : found->second;
}

template <typename T>
std::optional<T> Attribute(const Opaque& layer, absl::string_view name) {
  for (const OpaqueAttribute& attribute : layer.attributes) {
    const T* value = std::get_if<T>(&attribute.value);
    if (attribute.name == name && value != nullptr) return *value;
  }
  return std::nullopt;
}

// The axis along which a fused constant may vary.
enum class Channels : uint8_t { kSecond, kLast, kNone };

struct Origin {
  enum class Kind : uint8_t {
    kReal,      // No scale is near.
    kConstant,  // OpenVINO computes it when it loads.
    kFactor,    // Reals times a constant, which OpenVINO takes for a scale too.
    kCodes,     // Integers as floats, perhaps less a zero point and times a scale.
    kSums,      // Of a layer, or of two scaled values, and what is fused with them.
  };

  Kind kind = Kind::kReal;
  Channels channels = Channels::kSecond;
  bool packed = false;  // Of a constant: whether it is converted from a narrow type.
  // Whether a reduction, a deconvolution or a Clamp that matters may take in all layers up to this
  // one. Each miscomputes a FakeQuantize that is fused with it.
  bool reduced = false;
  bool clamped = false;
  // Likewise for a constant behind a barrier, which joins the limits along the wrong axis.
  bool barred = false;

  bool scaled() const { return kind >= Kind::kCodes; }
};

using Kind = Origin::Kind;

class Guard {
 public:
  Guard(Graph& graph, Holdings& holds, bool assumes_vnni)
      : graph_(graph),
        holds_(holds),
        assumes_vnni_(assumes_vnni),
        origins_(graph.value_capacity()) {}

  absl::Status Run() {
    for (const NodeId node : graph_.Order()) {
      node_ = node;
      const auto* layer = graph_.Match<Opaque>(node);
      Origin origin = {graph_.Match<Constant>(node) != nullptr ? Kind::kConstant : Kind::kReal};
      if (layer != nullptr) {
        origin = Visit(*layer);
        TrackFusion(*layer, origin);
      }
      for (const ValueId output : graph_.outputs(node)) origins_[Index(output)] = origin;
    }
    absl::flat_hash_map<ValueId, ValueId> copies;
    Patch patch(graph_);
    for (const auto& [node, port] : blocked_) {
      const ValueId value = graph_.input(node, port);
      const auto [copy, is_new] = copies.try_emplace(value);
      if (is_new) {
        const Opaque barrier = {.domain = std::string(kOpenVinoDomain),
                                .type = "Maximum",
                                .version = 1,
                                .results = {graph_.type(value)}};
        copy->second = patch.Add(barrier, {value, value});
      }
      patch.ReplaceInput(node, port, copy->second);
    }
    return blocked_.empty() ? absl::OkStatus() : graph_.Apply(std::move(patch));
  }

 private:
  ValueId Input(int port) const { return graph_.input(node_, port); }
  Origin At(int port) const {
    const Origin origin = Of(Input(port));
    return origin.kind != Kind::kConstant && blocked_.contains({node_, port}) ? Origin() : origin;
  }
  Origin Of(ValueId value) const { return value == kNoValue ? Origin() : origins_[Index(value)]; }

  // Cuts the node off from all scales.
  Origin Block(Kind least = Kind::kFactor) {
    for (int port = 0; port < std::ssize(graph_.inputs(node_)); ++port) {
      if (At(port).kind >= least) blocked_.insert({node_, port});
    }
    return {};
  }

  // Whether the operand at `port` is a constant that varies at most by the channel of `data`.
  bool IsPerChannel(int port, int data) const {
    const Shape& shape = graph_.shape(Input(port));
    const Shape& whole = graph_.shape(Input(data));
    if (At(port).kind != Kind::kConstant || !whole.ranked() || shape.rank() > whole.rank()) {
      return false;
    }
    if (At(data).channels == Channels::kNone) return shape.elements() == 1;
    const int channel = At(data).channels == Channels::kLast ? whole.rank() - 1 : 1;
    const int axis = channel - (whole.rank() - shape.rank());
    return shape.elements() == 1 ||
           (axis >= 0 && axis < shape.rank() && shape[axis].SameAs(whole[channel]) &&
            shape.elements() == shape[axis].value());
  }

  // An operand of the layer that makes `value`, if that is of this type. Else kNoValue.
  ValueId OperandOf(ValueId value, absl::string_view type, int port = 0) const {
    const auto* layer = graph_.Match<Opaque>(value);
    return layer != nullptr && layer->type == type ? graph_.input(graph_.producer(value), port)
                                                   : kNoValue;
  }

  // Whether ExportIntegerLayer wrote this operand.
  bool HasUnitScale(ValueId value) const {
    if (const ValueId flat = OperandOf(value, "Reshape"); flat != kNoValue) value = flat;
    const Tensor* scale = graph_.constant(OperandOf(value, "Multiply", 1));
    return scale != nullptr && scale->size() == 1 && scale->Real(0) == 1;
  }

  // Whether OpenVINO may change a scale for this node, though others read it too.
  bool SharesScale(int port) const {
    if (!At(port).scaled() || graph_.uses(Input(port)).size() == 1) return false;
    return At(port).kind == Kind::kSums ||
           (At(1 - port).kind == Kind::kConstant &&
            OperandOf(Input(port), "Multiply") != kNoValue && !HasUnitScale(Input(port)));
  }

  Origin Visit(const Opaque& layer) {
    const auto is_constant = [&](ValueId value) { return Of(value).kind == Kind::kConstant; };
    if (absl::c_all_of(graph_.inputs(node_), is_constant) && layer.type != "ReadValue") {
      if (layer.type != "Convert") return {.kind = Kind::kConstant, .packed = At(0).packed};
      const ElementType from = graph_.element(Input(0));
      return {.kind = Kind::kConstant,
              .packed = At(0).packed || BitWidth(from) <= (IsInteger(from) ? 16 : 8)};
    }
    if (layer.type == "Gather" && At(0).packed && HasGroupsOfRows(Input(0)))
      blocked_.insert({node_, 0});
    if (!holds_.quantizer && RoleOf(layer) != Role::kProduct) return {};
    if (SharesScale(0) || SharesScale(1)) Block();
    switch (RoleOf(layer)) {
      case Role::kInert:
        return {};
      case Role::kRelu:
        if (layer.type == "PReLU" && !IsPerChannel(1, 0)) return Block();
        return At(0).kind == Kind::kSums ? At(0) : Block();
      case Role::kArithmetic:
        return VisitArithmetic(layer);
      case Role::kProduct:
        return VisitProduct(layer);
      case Role::kConvert:
        return VisitConvert();
      case Role::kQuantizer:
        if (!MayFuseQuantizer()) blocked_.insert({node_, 0});
        return {holds_.unlowered() ? Kind::kReal : Kind::kCodes};
      case Role::kReduction:
      case Role::kUnknown:
        break;
    }
    return Block();
  }

  // A Gather keeps its table packed, and takes the groups to lie within the rows.
  bool HasGroupsOfRows(ValueId table) const {
    const ValueId groups = OperandOf(table, "Reshape");
    return groups != kNoValue && graph_.shape(groups).rank() == 3 &&
           graph_.shape(table).rank() == 2 && graph_.shape(groups)[0] != graph_.shape(table)[0];
  }

  // A matrix whose scale is the same along the sum, or that is scaled in blocks and then reshaped.
  bool AreReadRightly(const Opaque& layer) const {
    if (graph_.shape(Input(1)).rank() != 2) return false;
    const bool transposed = Attribute<std::string>(layer, "transpose_b") == "true";
    if (const ValueId blocks = OperandOf(Input(1), "Reshape"); blocks != kNoValue) {
      const Shape& shape = graph_.shape(blocks);
      return shape.rank() == 3 && shape[transposed ? 1 : 0] != 1 &&
             shape[transposed ? 0 : 2] == graph_.shape(Input(1))[transposed ? 0 : 1];
    }
    const ValueId scale = OperandOf(Input(1), "Multiply", 1);
    const int axis = scale == kNoValue ? -1 : graph_.shape(scale).rank() - (transposed ? 1 : 2);
    return axis < 0 || graph_.shape(scale)[axis] == 1;
  }

  // The Convert of the codes in an operand of an integer layer.
  ValueId Widened(ValueId operand) const {
    if (const ValueId flat = OperandOf(operand, "Reshape"); flat != kNoValue) operand = flat;
    const ValueId real = OperandOf(operand, "Multiply");
    const ValueId raw = OperandOf(real, "Subtract");
    return raw != kNoValue ? raw : real;
  }

  // In a model with a quantizer, OpenVINO rounds the zero points of all weights.
  bool HasFractionalZero(ValueId weights) const {
    if (const ValueId flat = OperandOf(weights, "Reshape"); flat != kNoValue) weights = flat;
    if (const ValueId raw = OperandOf(weights, "Multiply"); raw != kNoValue) weights = raw;
    const ValueId zero = OperandOf(weights, "Subtract", 1);
    const ValueId narrow = OperandOf(zero, "Convert");
    const Tensor* stored = graph_.constant(narrow != kNoValue ? narrow : zero);
    return stored != nullptr && IsFloat(stored->element()) &&
           absl::c_any_of(stored->ToReals(), [](double z) { return z != std::floor(z); });
  }

  // Keeps an integer layer apart from what makes its codes, where OpenVINO would mix them up.
  void GuardCodes(const Opaque& layer, int port) {
    const bool is_matmul = layer.type == "MatMul";
    const ValueId real = Widened(Input(port));
    const ValueId codes = OperandOf(real, "Convert");
    if (codes == kNoValue) return;
    bool bars = false;
    if (Of(real).scaled()) {
      // A Transpose would sink below the scale, and leave the layer in f32. Before a convolution,
      // it would also have that taken for a MatMul, whatever its strides.
      bars = OperandOf(codes, "Transpose") != kNoValue || (is_matmul && HasSingleWeight());
    } else if (!is_matmul && !graph_.shape(Input(0)).is_static()) {
      // It would reuse the weights as it has packed them for another window.
      std::vector<std::optional<Ints>> window;
      for (const char* name : {"strides", "dilations", "pads_begin", "pads_end"}) {
        window.push_back(Attribute<Ints>(layer, name));
      }
      bars = windows_.try_emplace(codes, window).first->second != window;
    }
    if (bars) blocked_.insert({graph_.producer(real), 0});
  }

  // After another MatMul, this has the pair taken for attention, which cannot compile.
  bool HasSingleWeight() const { return graph_.shape(Input(1)).elements() == 1; }

  Origin VisitProduct(const Opaque& layer) {
    const bool is_matmul = layer.type == "MatMul";
    if (At(0).scaled() && HasUnitScale(Input(0)) && HasUnitScale(Input(1))) {
      // The products of attention are quicker in f32 than behind barriers.
      if (!assumes_vnni_ || At(1).kind == Kind::kConstant) {
        for (const int port : {0, 1}) GuardCodes(layer, port);
      }
      if (!is_matmul) return {Kind::kSums, Channels::kSecond};
      const bool by_column = At(1).kind == Kind::kConstant && graph_.shape(Input(1)).rank() == 2;
      return {Kind::kSums, by_column ? Channels::kLast : Channels::kNone};
    }
    if (is_matmul && HasSingleWeight()) blocked_.insert({node_, 0});
    if (At(0).kind == Kind::kCodes && At(1).packed) ++holds_.barred_layers;
    if (At(1).kind == Kind::kConstant && !At(1).packed && !is_matmul) return {};
    // It keeps such weights packed, or looks for a scale in them.
    if (At(1).packed && ((is_matmul ? !AreReadRightly(layer) : !holds_.unlowered()) ||
                         (holds_.quantizer && HasFractionalZero(Input(1))))) {
      blocked_.insert({node_, 1});
    }
    return Block();
  }

  // Whether the only user of a Clamp is a FakeQuantize that clamps as much.
  bool IsNeedless(const Opaque& clamp) const {
    const std::optional<NodeId> user = graph_.sole_user(graph_.output(node_));
    const auto* layer = user ? graph_.Match<Opaque>(*user) : nullptr;
    if (layer == nullptr || RoleOf(*layer) != Role::kQuantizer) return false;
    const double low = Attribute<double>(clamp, "min").value_or(0);
    const double high = Attribute<double>(clamp, "max").value_or(0);
    const double slack = (high - low) * 1e-6;
    return absl::c_all_of(graph_.inputs(*user).subspan(1, 2), [&](ValueId value) {
      const Tensor* limits = graph_.constant(value);
      return limits != nullptr && absl::c_all_of(limits->ToReals(), [&](double limit) {
               return limit >= low - slack && limit <= high + slack;
             });
    });
  }

  void TrackFusion(const Opaque& layer, Origin& origin) {
    const Role role = RoleOf(layer);
    const int data = At(0).kind == Kind::kConstant ? 1 : 0;
    const ValueId other = Input(1 - data);
    bool fuses = origin.kind != Kind::kConstant &&
                 (other == kNoValue || Of(other).kind == Kind::kConstant) &&
                 (role == Role::kInert || role == Role::kRelu || role == Role::kArithmetic ||
                  role == Role::kConvert);
    // A reduction takes the wrong elements of a constant.
    if (fuses && other != kNoValue && !At(data).scaled() && At(data).reduced &&
        graph_.shape(other).elements() != 1) {
      blocked_.insert({node_, data});
      fuses = false;
    }
    const bool deconvolves = origin.scaled() && absl::EndsWith(layer.type, "BackpropData");
    // The kernel for groups that make several channels of one has the same fault.
    const bool widens = origin.scaled() && layer.type == "GroupConvolution" &&
                        graph_.shape(Input(1))[1] != 1 && graph_.shape(Input(1))[2] == 1;
    const bool reduces = role == Role::kReduction && origin.kind != Kind::kConstant;
    origin.reduced = reduces || deconvolves || widens || (fuses && At(data).reduced);
    origin.clamped = layer.type == "Clamp" ? !IsNeedless(layer)
                                           : fuses && role != Role::kInert && At(data).clamped;
    origin.barred = fuses && role == Role::kArithmetic && !origin.scaled() &&
                    (blocked_.contains({node_, 1 - data}) || At(data).barred);
  }

  // A factor goes into the limits of a FakeQuantize, which is right only if it is positive.
  bool MayNegate(ValueId value) const {
    const std::string& type = graph_.Match<Opaque>(value)->type;
    if (type != "Multiply" && type != "Divide") return false;
    return absl::c_none_of(graph_.inputs(graph_.producer(value)), [&](ValueId operand) {
      const Tensor* factor = graph_.constant(operand);
      return factor != nullptr && absl::c_all_of(factor->ToReals(), [](double x) { return x > 0; });
    });
  }

  bool MayFuseQuantizer() const {
    const Origin input = At(0);
    if (holds_.unlowered() && !input.scaled()) return true;
    if (input.reduced || input.clamped || input.barred) return false;
    if (!input.scaled()) {
      if (input.kind == Kind::kFactor && MayNegate(Input(0))) return false;
      const auto is_single = [&](int port) { return graph_.shape(Input(port)).elements() == 1; };
      if (is_single(1) && is_single(2)) return true;
      // One that varies is raised above a Concat, or fused into a MatMul, along the wrong axis.
      const auto* host = graph_.Match<Opaque>(Input(0));
      return host == nullptr ||
             (graph_.shape(Input(0)).rank() == 4 &&
              (RoleOf(*host) == Role::kInert || RoleOf(*host) == Role::kArithmetic));
    }
    if (input.kind != Kind::kSums || !IsPerChannel(1, 0) || !IsPerChannel(2, 0)) return false;
    if (input.channels == Channels::kSecond) return true;
    // A run of small matrix products would become one kernel, which is wrong.
    constexpr int64_t kMostRows = 8;
    constexpr int64_t kMostColumns = 256;
    const Shape& shape = graph_.shape(Input(0));
    const auto exceeds = [&](int axis, int64_t most) {
      return axis >= 0 && shape[axis].known() && shape[axis].value() > most;
    };
    return exceeds(shape.rank() - 2, kMostRows) || exceeds(shape.rank() - 1, kMostColumns);
  }

  Origin VisitConvert() {
    const ElementType from = graph_.element(Input(0));
    if (!IsFloat(graph_.element(graph_.output(node_)))) {
      if (At(0).reduced) blocked_.insert({node_, 0});
      return {};
    }
    if (!IsInteger(from) || BitWidth(from) > 16 || holds_.unlowered()) return At(0);
    // A constant would go into the quantizer, and with that perhaps into a MatMul.
    return {Kind::kCodes, graph_.shape(Input(0)).rank() == 4 ? Channels::kSecond : Channels::kNone};
  }

  Origin VisitArithmetic(const Opaque& layer) {
    const bool adds = layer.type == "Add";
    const bool commutes = adds || layer.type == "Multiply";
    const int data = commutes && At(0).kind == Kind::kConstant ? 1 : 0;
    if (At(1 - data).kind == Kind::kConstant) {
      // The scale of a quantized constant would be moved like any other.
      if (At(1 - data).packed && !holds_.unlowered() &&
          OperandOf(Input(1 - data), "Multiply") != kNoValue) {
        blocked_.insert({node_, 1 - data});
      }
      if (At(data).scaled() && IsPerChannel(1 - data, data)) return At(data);
      const bool enlarges = graph_.shape(Input(1 - data)).rank() > graph_.shape(Input(data)).rank();
      Block(enlarges ? Kind::kFactor : Kind::kCodes);
      if (holds_.unlowered() || !IsFloat(graph_.element(Input(0)))) return {};
      const bool shifts = adds || layer.type == "Subtract";
      return {shifts && At(data).kind != Kind::kFactor ? Kind::kReal : Kind::kFactor};
    }
    const Shape& shape = graph_.shape(Input(0));
    if (adds && At(0).scaled() && At(1).scaled() && shape.is_static() &&
        shape == graph_.shape(Input(1)) &&
        (At(0).channels == At(1).channels || At(0).kind != At(1).kind)) {
      return {Kind::kSums, std::max(At(0).channels, At(1).channels)};
    }
    return Block(Kind::kCodes);
  }

  Graph& graph_;
  Holdings& holds_;
  bool assumes_vnni_;
  std::vector<Origin> origins_;               // By value.
  std::set<std::pair<NodeId, int>> blocked_;  // With the port.
  // By weights, that of the first integer convolution to use them.
  absl::flat_hash_map<ValueId, std::vector<std::optional<Ints>>> windows_;
  NodeId node_ = {};
};

}  // namespace

absl::Status AddBarriers(Graph& layers, Holdings& holds, bool assumes_vnni) {
  return Guard(layers, holds, assumes_vnni).Run();
}

}  // namespace lowbit::openvino
