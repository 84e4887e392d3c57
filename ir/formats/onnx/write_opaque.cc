// Ops that lowbit only carries. They are written as they were read, unless the operator set has
// been raised past a change in their meaning.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/node_writer.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::onnx {
namespace {

struct Change {
  absl::string_view type;
  int since;
};

// Changes that lowbit cannot carry a node across. Nearly every op changed by operator set 7.
constexpr int kFirstConvertibleOpset = 7;
constexpr Change kBreakingChanges[] = {
    {"BatchNormalization", 9},
    {"BatchNormalization", 14},
    {"Dropout", 10},
    {"GroupNormalization", 21},
    {"Resize", 11},
    {"Scan", 9},
    {"Upsample", 10},
};

bool Crosses(const NodeWriter& w, const Change& change) {
  const auto& op = w.op<Opaque>();
  return op.type == change.type && op.version < change.since && change.since <= w.opset();
}

using Attributes = std::vector<OpaqueAttribute>;

Attributes::iterator Find(Attributes& attributes, absl::string_view name) {
  return absl::c_find_if(attributes, [&](const OpaqueAttribute& a) { return a.name == name; });
}

void AddIfAbsent(Attributes& attributes, OpaqueAttribute attribute) {
  if (Find(attributes, attribute.name) == attributes.end())
    attributes.push_back(std::move(attribute));
}

// Keeps the meaning of attributes whose names or defaults have changed.
void UpgradeAttributes(const NodeWriter& w, Attributes& attributes) {
  if (Crosses(w, {"RoiAlign", 16})) {
    attributes.push_back({"coordinate_transformation_mode", std::string("output_half_pixel")});
  }
  if (Crosses(w, {"DFT", 20})) AddIfAbsent(attributes, {"axis", int64_t{1}});
  if (Crosses(w, {"Split", 18}) && w.input(1) == kNoValue &&
      Find(attributes, "split") == attributes.end()) {
    attributes.push_back({"num_outputs", std::ssize(w.op<Opaque>().results)});
  }
  if (const auto mode = Find(attributes, "mode");
      mode != attributes.end() && Crosses(w, {"GridSample", 20})) {
    auto* text = std::get_if<std::string>(&mode->value);
    if (text != nullptr && (*text == "bilinear" || *text == "bicubic")) text->erase(0, 2);
  }
}

void MoveAttributesToOperands(NodeWriter& w, Attributes& attributes, Values& inputs) {
  for (const MovedAttribute& moved : MovedAttributesOf(w.op<Opaque>().type)) {
    const auto attribute = Find(attributes, moved.name);
    if (attribute == attributes.end() || !Crosses(w, {moved.type, moved.since})) continue;
    Tensor operand = moved.AsOperand(*attribute, w.element(w.input(0)));
    if (!operand) {
      w.Refuse(absl::StrCat("operator set ", w.opset(), " needs the attribute '", moved.name,
                            "' of ", moved.type, " as an operand, whose type is unknown"));
      return;
    }
    if (moved.port >= std::ssize(inputs)) inputs.resize(moved.port + 1, kNoValue);
    inputs[moved.port] = w.Constant(std::move(operand));
    attributes.erase(attribute);
  }
}

// It used to look at `axis` and all later axes together.
Values UpgradeHardmax(NodeWriter& w) {
  Opaque op = w.op<Opaque>();
  AddIfAbsent(op.attributes, {"axis", int64_t{1}});
  const auto* axis = std::get_if<int64_t>(&Find(op.attributes, "axis")->value);
  const ValueId rows = w.Add(Flatten{axis != nullptr ? *axis : 1}, {w.input(0)});
  const ValueId marks =
      w.Add(Opaque{.type = op.type, .version = w.opset(), .results = {w.TypeOf(rows)}}, {rows});
  return {w.Add(Reshape{}, {marks, w.Add(ShapeOf{}, {w.input(0)})})};
}

bool CanBeRaised(const NodeWriter& w) {
  const int64_t version = w.op<Opaque>().version;
  if (version > 0 && version < kFirstConvertibleOpset && version < w.opset()) return false;
  return absl::c_none_of(kBreakingChanges,
                         [&](const Change& change) { return Crosses(w, change); });
}

}  // namespace

Values WriteOpaque(NodeWriter& w) {
  const auto& op = w.op<Opaque>();
  Attributes attributes;
  for (const OpaqueAttribute& attribute : op.attributes) {
    if (const Body* body = std::get_if<Body>(&attribute.value)) {
      w.AddBody(attribute.name, *body);
    } else {
      attributes.push_back(attribute);
    }
  }
  Values inputs = w.UncapturedInputs();
  absl::string_view type = op.type;
  int64_t since = std::max<int64_t>(op.version, 1);
  const bool from_openvino = op.domain == kOpenVinoDomain;
  if (op.domain.empty()) {
    if (!CanBeRaised(w)) {
      return w.Refuse(absl::StrCat("other nodes need operator set ", w.opset(),
                                   ", and lowbit cannot convert this ", op.type,
                                   " from operator set ", op.version));
    }
    if (Crosses(w, {"Hardmax", 13})) return UpgradeHardmax(w);
    if (Crosses(w, {"Scatter", 11})) type = "ScatterElements";
    UpgradeAttributes(w, attributes);
    MoveAttributesToOperands(w, attributes, inputs);
  } else if (from_openvino && since > 1) {
    // A domain has one version in a file, so each op holds its own.
    AddIfAbsent(attributes, {"version", absl::StrCat("opset", std::exchange(since, 1))});
  }
  for (const OpaqueAttribute& attribute : attributes) w.attributes().Put(attribute);
  Values results = w.EmitAsIs(op.domain, type, since, std::move(inputs));
  for (const ValueId result : results) {
    w.program().wire(result).is_declared = true;
    w.program().wire(result).is_optional = !from_openvino;
  }
  return results;
}

Values WriteComposite(NodeWriter& w) {
  const auto& op = w.op<Composite>();
  ResultTypes types;
  for (int i = 0; i < std::ssize(op.outputs); ++i) types.push_back(w.result(i));
  const Values all = w.AddMulti(op.AsOpaque(types), w.inputs());
  if (!w.status().ok()) return {};
  Values results;
  for (const int64_t output : op.outputs) {
    results.push_back(all[output]);
    w.program().wire(all[output]).is_optional = false;
  }
  return results;
}

}  // namespace lowbit::onnx
