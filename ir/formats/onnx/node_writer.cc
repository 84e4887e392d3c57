#include "lowbit/ir/formats/onnx/node_writer.h"

#include <cmath>
#include <protozero/pbf_writer.hpp>

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/schema.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

// Decompositions may nest this deep, which stops one that leads back to its own op.
constexpr int kMaxDepth = 32;
// A constant of at most this many elements is converted here and not by a Cast.
constexpr int64_t kMaxConvertedSize = 1 << 14;
// The same for codes as floats, which take far more room.
constexpr int64_t kMaxUnpackedSize = 256;

const WriteFunctions& Writers() {
  static const WriteFunctions writers = [] {
    WriteFunctions all = StandardWriters();
    all.merge(QuantizerWriters());
    all.merge(ContractionWriters());
    all.emplace(&kOpClass<Opaque>, WriteOpaque);
    all.emplace(&kOpClass<Composite>, WriteComposite);
    return all;
  }();
  return writers;
}

bool Holds(ElementSet set, ElementType type) { return (set & SetOf(type)) != 0; }
bool Holds(PortSet set, size_t port) { return ((set >> std::min<size_t>(port, 7)) & 1) != 0; }

// `data` if there is a kernel for it, else the narrowest type that has one and holds its values.
ElementType KernelType(const Kernels& kernels, ElementType data) {
  const ElementSet all = kernels.always | kernels.later;
  if (data == kUnknown || data >= kComplex64 || Holds(all, data)) return data;
  for (const ElementType wider : {kU8, kI8, kI32, kI64, kF32, kF64}) {
    if (Holds(all, wider) && IsLossless(data, wider) && (IsFloat(wider) || !IsFloat(data)))
      return wider;
  }
  return data;
}

// Null unless `type` holds every element.
Tensor ConvertedExactly(const Tensor& tensor, ElementType type) {
  if (tensor.element() >= kComplex64) return {};
  const std::vector<double> values = tensor.ToReals();
  const bool fits = absl::c_all_of(values, [&](double value) {
    return RoundTo(type, value) == value && (IsFloat(tensor.element()) || std::abs(value) < 0x1p53);
  });
  return fits ? Tensor::FromReals(type, tensor.extents(), values) : Tensor();
}

struct AttributeFields {
  protozero::pbf_writer& out;

  AttributeKind operator()(int64_t value) {
    out.add_int64(AttributeField::kInt, value);
    return AttributeKind::kInt;
  }
  AttributeKind operator()(double value) {
    out.add_float(AttributeField::kFloat, static_cast<float>(RoundTo(kF32, value)));
    return AttributeKind::kFloat;
  }
  AttributeKind operator()(const std::string& value) {
    out.add_string(AttributeField::kString, value);
    return AttributeKind::kString;
  }
  AttributeKind operator()(const Ints& values) {
    for (const int64_t value : values) out.add_int64(AttributeField::kInts, value);
    return AttributeKind::kInts;
  }
  AttributeKind operator()(const std::vector<double>& values) {
    for (const double value : values) {
      out.add_float(AttributeField::kFloats, static_cast<float>(RoundTo(kF32, value)));
    }
    return AttributeKind::kFloats;
  }
  AttributeKind operator()(const std::vector<std::string>& values) {
    for (const std::string& value : values) out.add_string(AttributeField::kStrings, value);
    return AttributeKind::kStrings;
  }
  AttributeKind operator()(const Tensor& value) {
    out.add_message(AttributeField::kTensor, SerializeTensor(value));
    return AttributeKind::kTensor;
  }
  AttributeKind operator()(const Body& /*body*/) { return AttributeKind::kGraph; }
};

}  // namespace

int SinceOf(ElementType type) {
  switch (type) {
    case kBF16:
      return 13;
    case kF8E4M3:
    case kF8E4M3Fnuz:
    case kF8E5M2:
    case kF8E5M2Fnuz:
      return 19;
    case kU4:
    case kI4:
      return 21;
    case kF4E2M1:
      return 23;
    case kF8E8M0:
      return 24;
    case kU2:
    case kI2:
      return 25;
    case kF6E2M3:
    case kF6E3M2:
      return 28;
    default:
      return 1;
  }
}

bool AttributeWriter::States(absl::string_view name, int since) const {
  constexpr absl::string_view kNeeded[] = {"alpha", "beta",   "epsilon", "group",
                                           "mode",  "transA", "transB"};
  return since <= stated_opset_ && absl::c_linear_search(kNeeded, name);
}

void AttributeWriter::Int(absl::string_view name, int64_t& value, std::optional<int64_t> fallback,
                          int since) {
  if (value == fallback && !States(name, since)) return;
  Require(since);
  Put({std::string(name), value});
}

void AttributeWriter::Real(absl::string_view name, double& value, float fallback) {
  if (RoundTo(kF32, value) != fallback || States(name, 1)) Put({std::string(name), value});
}

void AttributeWriter::Text(absl::string_view name, absl::string_view& value,
                           absl::string_view fallback, int since) {
  if (value == fallback && !States(name, since)) return;
  Require(since);
  Put({std::string(name), std::string(value)});
}

void AttributeWriter::List(absl::string_view name, Ints& value, int since) {
  if (value.empty()) return;
  Require(since);
  Put({std::string(name), value});
}

void AttributeWriter::Put(const OpaqueAttribute& attribute) {
  protozero::pbf_writer node(bytes_);
  const auto* text = std::get_if<std::string>(&attribute.value);
  if (text != nullptr && attribute.name == kRawAttribute) {
    return node.add_message(NodeField::kAttribute, FromHex(*text));
  }
  protozero::pbf_writer out(node, NodeField::kAttribute);
  out.add_string(AttributeField::kName, attribute.name);
  const AttributeKind kind = std::visit(AttributeFields{out}, attribute.value);
  out.add_enum(AttributeField::kKind, static_cast<int32_t>(kind));
}

NodeWriter::NodeWriter(Program& program, int graph, const Op& op, Values inputs,
                       TypePointers results, int depth)
    : program_(&program),
      graph_(graph),
      op_(&op),
      inputs_(std::move(inputs)),
      results_(std::move(results)),
      depth_(depth),
      first_capture_(inputs_.size()) {
  if (program.for_qonnx) attributes_.StateDefaults(program.opset);
}

absl::StatusOr<Values> NodeWriter::Write() {
  if (depth_ > kMaxDepth) return Unsupported(op_->name(), " has no ONNX form");
  const auto writer = Writers().find(op_->op_class());
  Values results = writer != Writers().end() ? writer->second(*this) : Mapped(inputs_);
  LOWBIT_RETURN_IF_ERROR(status());
  if (results.size() != results_.size()) return Invalid(op_->name(), " decomposes wrongly");
  return results;
}

Operand NodeWriter::operand(ValueId value) const {
  return value == kNoValue ? Operand() : program_->wire(value).operand;
}

const TensorType& NodeWriter::TypeOf(ValueId value) const {
  static const TensorType unknown;
  return value == kNoValue ? unknown : *program_->wire(value).operand.type;
}

std::optional<Ints> NodeWriter::Integers(ValueId value) const {
  const Tensor* tensor = constant(value);
  if (tensor == nullptr || !IsInteger(tensor->element())) return std::nullopt;
  return tensor->ToIntegers();
}

ValueId NodeWriter::AddConstant(Tensor tensor, absl::string_view name) {
  const TensorType& type = program_->types.emplace_back(tensor.type());
  return program_->AddWire({{&type, &program_->tensors.emplace_back(std::move(tensor))}, name});
}

absl::StatusOr<Values> NodeWriter::AddNode(Op op, ValueSpan inputs) {
  if (const auto* literal = op.As<lowbit::Constant>()) return Values{AddConstant(literal->value)};
  while (!inputs.empty() && inputs.back() == kNoValue) inputs.remove_suffix(1);
  const Operands in = operands(inputs);
  LOWBIT_ASSIGN_OR_RETURN(ResultTypes types, op.InferTypes(in));
  if (const Tensor* tensor = in.constant(0)) {
    const bool unpacks = IsFloat(types[0].element) && BitWidth(tensor->element()) <= 8;
    if (op.As<Convert>() != nullptr &&
        tensor->size() <= (unpacks ? kMaxUnpackedSize : kMaxConvertedSize) &&
        (tensor->size() == 1 || !MustLookUp(tensor->element()))) {
      if (Tensor exact = ConvertedExactly(*tensor, types[0].element))
        return Values{AddConstant(exact)};
    }
    if (op.As<Reshape>() != nullptr || op.As<Unsqueeze>() != nullptr) {
      if (const std::optional<Ints> extents = types[0].shape.extents()) {
        return Values{AddConstant(tensor->Reshaped(*extents), program_->wire(inputs[0]).name)};
      }
    }
  }
  TypePointers results;
  for (TensorType& type : types) results.push_back(&program_->types.emplace_back(std::move(type)));
  std::optional<Dims> contents = op.InferContents(in);
  program_->ops.push_back(op);
  LOWBIT_ASSIGN_OR_RETURN(Values values,
                          NodeWriter(*program_, graph_, op, Values(inputs.begin(), inputs.end()),
                                     std::move(results), depth_ + 1)
                              .Write());
  if (contents) {
    program_->wire(values[0]).operand.contents =
        &program_->contents.emplace_back(*std::move(contents));
  }
  return values;
}

Values NodeWriter::EmitAsIs(absl::string_view domain, absl::string_view type, int64_t since,
                            Values inputs) {
  const int first = static_cast<int>(program_->wires.size());
  Values outputs;
  for (const TensorType* result : results_) {
    outputs.push_back(program_->AddWire({.operand = {result}, .graph = graph_}));
  }
  program_->graphs[graph_].nodes.push_back(static_cast<int>(program_->nodes.size()));
  program_->nodes.push_back({.type = type,
                             .domain = domain,
                             .op_class = op_->op_class(),
                             .inputs = std::move(inputs),
                             .first_output = first,
                             .output_count = static_cast<int>(outputs.size()),
                             .since = since,
                             .attributes = attributes_.TakeBytes(),
                             .bodies = std::move(bodies_)});
  return outputs;
}

Values NodeWriter::Emit(absl::string_view type, Values inputs) {
  MoveOperandsToAttributes(type, inputs);
  // Loop is the one op that must list operands that it leaves out.
  while (!inputs.empty() && inputs.back() == kNoValue && type != "Loop") inputs.pop_back();
  for (const ValueId value : inputs) attributes_.Require(SinceOf(TypeOf(value).element));
  for (const TensorType* result : results_) attributes_.Require(SinceOf(result->element));
  return EmitAsIs("", type, attributes_.since(), std::move(inputs));
}

void NodeWriter::MoveOperandsToAttributes(absl::string_view type, Values& inputs) {
  for (const MovedAttribute& moved : MovedAttributesOf(type)) {
    if (opset() >= moved.since || moved.port >= std::ssize(inputs)) continue;
    ValueId& value = inputs[moved.port];
    if (value == kNoValue) continue;
    const Tensor* tensor = constant(value);
    if (tensor == nullptr) {
      attributes_.Require(moved.since);
    } else if (moved.form == MovedAttribute::Form::kList) {
      const Ints list = tensor->ToIntegers();
      const bool negative = absl::c_any_of(list, [](int64_t entry) { return entry < 0; });
      if (negative && moved.name == "axes") attributes_.Require(kNegativeAxesSince);
      attributes_.Put({std::string(moved.name), list});
    } else {
      if (RoundTo(kF32, tensor->Real(0)) != tensor->Real(0)) attributes_.Require(moved.since);
      attributes_.Put({std::string(moved.name), tensor->Real(0)});
    }
    if (tensor != nullptr) value = kNoValue;
  }
}

Values NodeWriter::Mapped(const Op& op, Values inputs) {
  const Mapping* mapping = FindMapping(op);
  if (mapping == nullptr) return Decomposed();
  attributes_.Require(mapping->since);
  mapping->write(op, attributes_);
  if (attributes_.declined()) return Decomposed();

  ElementType data = kUnknown;
  for (size_t port = 0; port < inputs.size(); ++port) {
    const ElementType type = element(inputs[port]);
    if (data == kUnknown && Holds(mapping->data_ports, port)) data = type;
    const bool takes_i32 = mapping->type == "Gather" || mapping->type == "GatherElements";
    if (Holds(mapping->index_ports, port) && type != kUnknown && !(takes_i32 && type == kI32)) {
      inputs[port] = ConvertTo(inputs[port], kI64);
    }
  }
  const ElementType computed = KernelType(mapping->kernels, data);
  // Integers are better off in simpler ops than in floats.
  if (attributes_.since() > opset() || (IsInteger(data) && !IsInteger(computed))) {
    if (std::optional<Values> simpler = TryDecomposed()) return *std::move(simpler);
  }
  if (!Holds(mapping->kernels.always, computed) && Holds(mapping->kernels.later, computed)) {
    attributes_.Require(mapping->kernels.later_since);
  }
  if (computed == data) return Emit(mapping->type, std::move(inputs));
  return EmitWidened(*mapping, std::move(inputs), data, computed);
}

Values NodeWriter::EmitWidened(const Mapping& mapping, Values inputs, ElementType from,
                               ElementType to) {
  for (size_t port = 0; port < inputs.size(); ++port) {
    if (inputs[port] == kNoValue || !Holds(mapping.data_ports, port)) continue;
    inputs[port] = ConvertTo(inputs[port], to);
  }
  const TypePointers narrow = results_;
  for (const TensorType*& type : results_) {
    if (type->element == from) type = &program_->types.emplace_back(TensorType{to, type->shape});
  }
  Values outputs = Emit(mapping.type, std::move(inputs));
  results_ = narrow;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (narrow[i]->element == from) outputs[i] = Add(Convert{from, false}, {outputs[i]});
  }
  return outputs;
}

std::optional<Values> NodeWriter::TryDecomposed() {
  if (!op_->decomposes()) return std::nullopt;
  NodeWriter trial(*program_, graph_, *op_, inputs_, results_, depth_);
  Values results = trial.Decomposed();
  if (!trial.status().ok()) return std::nullopt;
  return results;
}

Values NodeWriter::Decomposed() {
  if (!op_->decomposes()) return Refuse("ONNX has no such op");
  absl::StatusOr<Values> results = op_->Decompose(*this, inputs_);
  Fail(results.status());
  return std::move(results).value_or(Values());
}

Values NodeWriter::Refuse(absl::string_view reason) {
  Fail(Unsupported("cannot write ", op_->name(), " to ONNX: ", reason));
  return {};
}

void NodeWriter::AddBody(absl::string_view name, const Body& body) {
  Values captured;
  for (const int64_t port : body.captures) {
    captured.push_back(inputs_[port]);
    first_capture_ = std::min<size_t>(first_capture_, port);
  }
  const absl::StatusOr<int> graph = SpellGraph(*body.graph, captured, *program_);
  if (!graph.ok()) return Fail(Within(name, graph.status()));
  bodies_.emplace_back(name, *graph);
}

Values NodeWriter::UncapturedInputs() const {
  return {inputs_.begin(), inputs_.begin() + first_capture_};
}

ValueId NodeWriter::Extent(ValueId x, int64_t axis) {
  const Shape& shape = TypeOf(x).shape;
  const Dim dim = shape.ranked() ? shape[FromFront(axis, shape.rank())] : Dim();
  return dim.known() ? Integer(dim.value()) : Add(Gather{}, {Add(ShapeOf{}, {x}), Integer(axis)});
}

ValueId NodeWriter::WithRank(ValueId value, int rank) {
  const auto has_rank = [&](ValueId v) {
    return TypeOf(v).shape.ranked() && TypeOf(v).rank() == rank;
  };
  if (value == kNoValue || has_rank(value)) return value;
  const Wire wire = program_->wire(value);
  if (const Tensor* tensor = wire.operand.constant) {
    return AddConstant(tensor->Reshaped(Ints(rank, tensor->size())), wire.name);
  }
  if (has_rank(wire.reshaped_from)) return wire.reshaped_from;
  return Add(Reshape{.shape = Ints(rank, -1)}, {value});
}

ValueId NodeWriter::Cast(ValueId value, ElementType type) {
  const Op op = Convert{type};
  const TensorType& result = program_->types.emplace_back(TensorType{type, TypeOf(value).shape});
  const absl::StatusOr<Values> results =
      NodeWriter(*program_, graph_, op, {value}, {&result}, depth_ + 1).Write();
  Fail(results.status());
  return results.ok() ? results->front() : kNoValue;
}

bool NodeWriter::MustLookUp(ElementType type) const {
  if (type == kNF4) return true;
  return program_->keeps_types_until < SinceOf(type) && IsTinyFloat(type) &&
         (BitWidth(type) < 8 || type == kF8E8M0);
}

ValueId NodeWriter::Exactly(ValueId value, ElementType type) {
  if (value == kNoValue || element(value) == type) return value;
  if (const Tensor* tensor = constant(value)) {
    Tensor exact = ConvertedExactly(*tensor, type);
    return exact ? AddConstant(std::move(exact)) : kNoValue;
  }
  return IsLossless(element(value), type) ? ConvertTo(value, type) : kNoValue;
}

}  // namespace lowbit::onnx
