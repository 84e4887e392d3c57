#include "lowbit/ir/formats/openvino/layer.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/formats/openvino/onnx_equivalents.h"
#include "lowbit/ir/formats/reading.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit::openvino {
namespace {

// Larger constants are left as they are stored.
constexpr int64_t kMostRetyped = 1 << 16;

// The same numbers as `type`, if it holds them all.
std::optional<Tensor> Retyped(const Tensor* tensor, ElementType type) {
  if (tensor == nullptr || tensor->size() > kMostRetyped) return std::nullopt;
  const std::vector<double> values = tensor->ToReals();
  if (!absl::c_all_of(values, [&](double value) { return RoundTo(type, value) == value; })) {
    return std::nullopt;
  }
  return Tensor::FromReals(type, tensor->extents(), values);
}

// OpenVINO's converters often spell a list of axes as a Range of constants.
std::optional<Ints> ShortRange(const Graph& graph, NodeId range) {
  const std::optional<int64_t> count = graph.shape(graph.output(range)).elements();
  const std::optional<Ints> start = graph.operands(range).Integers(0);
  const std::optional<Ints> step = graph.operands(range).Integers(2);
  if (!count || *count > kMaxRank || !start || !step) return std::nullopt;
  Ints values;
  while (std::ssize(values) < *count)
    values.push_back(values.empty() ? start->front() : values.back() + step->front());
  return values;
}

}  // namespace

ValueId ImportCall::input(int port) {
  if (has(port)) return inputs_[port];
  builder_.Fail(Invalid("it has ", inputs_.size(), " inputs, but needs at least ", port + 1));
  return kNoValue;
}

const Tensor* ImportCall::Constant(int port) {
  const Graph& graph = builder_.graph();
  ValueId value = input(port);
  if (const auto* convert = graph.Match<Convert>(value)) {
    const ValueId stored = graph.input(graph.producer(value), 0);
    if (IsLossless(graph.element(stored), convert->type)) value = stored;
  }
  return graph.constant(value);
}

std::optional<double> ImportCall::Scalar(int port) {
  const Tensor* tensor = Constant(port);
  if (tensor == nullptr || tensor->size() != 1) return std::nullopt;
  return tensor->Real(0);
}

std::optional<Ints> ImportCall::Integers(int port) {
  if (input(port) == kNoValue) return std::nullopt;
  const Graph& graph = builder_.graph();
  if (graph.Match<Range>(input(port))) return ShortRange(graph, graph.producer(input(port)));
  return builder_.operands({input(port)}).Integers(0);
}

std::optional<int64_t> ImportCall::Integer(int port) {
  const std::optional<Ints> values = Integers(port);
  if (!values || values->size() != 1) return std::nullopt;
  return values->front();
}

std::optional<Ints> ImportCall::Axes(int port, int rank) {
  return DistinctAxes(Integers(port), rank);
}

ValueId ImportCall::Indices(int port) {
  const Tensor* tensor = builder_.constant(input(port));
  if (tensor == nullptr || tensor->element() == ElementType::kI64 ||
      !IsInteger(tensor->element()) || tensor->size() > kMostRetyped) {
    return builder_.ConvertTo(input(port), ElementType::kI64);
  }
  return builder_.Constant(
      Tensor::FromIntegers(ElementType::kI64, tensor->extents(), tensor->ToIntegers()));
}

ValueId ImportCall::IndexList(int port) {
  if (shape(port) != Shape()) return Indices(port);
  const std::optional<Ints> values = Integers(port);
  return values ? builder_.List(*values) : builder_.Add(Reshape{.shape = {1}}, {Indices(port)});
}

void ImportCall::FailOnAttribute(const char* name, absl::string_view expected) {
  builder_.Fail(Has(name) ? Invalid("attribute ", name, " is '", data_.attribute(name).value(),
                                    "'; expected ", expected)
                          : Invalid("attribute ", name, " is missing"));
}

std::string ImportCall::Text(const char* name) {
  if (!Has(name)) FailOnAttribute(name, "text");
  return data_.attribute(name).value();
}

std::string ImportCall::Word(const char* name, absl::string_view fallback) {
  if (!Has(name)) return std::string(fallback);
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(data_.attribute(name).value()));
}

bool ImportCall::Flag(const char* name, bool fallback) {
  bool value = fallback;
  if (Has(name) && !absl::SimpleAtob(Word(name, ""), &value))
    FailOnAttribute(name, "true or false");
  return value;
}

int64_t ImportCall::Int(const char* name, std::optional<int64_t> fallback) {
  if (!Has(name) && fallback) return *fallback;
  if (int64_t value = 0; absl::SimpleAtoi(data_.attribute(name).value(), &value)) return value;
  FailOnAttribute(name, "a 64-bit integer");
  return 0;
}

double ImportCall::Real(const char* name, std::optional<double> fallback) {
  if (!Has(name) && fallback) return *fallback;
  if (double value = 0; absl::SimpleAtod(data_.attribute(name).value(), &value)) return value;
  FailOnAttribute(name, "a number");
  return 0;
}

Ints ImportCall::IntList(const char* name) {
  Ints values;
  for (const absl::string_view item :
       absl::StrSplit(data_.attribute(name).value(), ',', absl::SkipWhitespace())) {
    if (absl::SimpleAtoi(item, &values.emplace_back())) continue;
    FailOnAttribute(name, "a list of 64-bit integers");
    return {};
  }
  return values;
}

std::optional<ElementType> ImportCall::Element(const char* name, absl::string_view fallback) {
  if (!Has(name) && fallback.empty()) FailOnAttribute(name, "an element type");
  return ParseElement(Word(name, fallback));
}

Values ImportCall::AddInCommonType(Op op, Values inputs) {
  const ElementType first = inputs.empty() ? ElementType::kUnknown : builder_.element(inputs[0]);
  if (!IsFloat(first)) return Add(std::move(op), inputs);
  ElementType common = first;
  for (ValueId& value : inputs) {
    const ElementType type = builder_.element(value);
    if (type == first || !IsFloat(type)) continue;
    if (std::optional<Tensor> same = Retyped(builder_.constant(value), first)) {
      value = builder_.Constant(*std::move(same));
    } else if (!IsLossless(type, common)) {
      common = IsLossless(common, type) ? type : ElementType::kF32;
    }
  }
  for (ValueId& value : inputs) {
    if (IsFloat(builder_.element(value))) value = builder_.ConvertTo(value, common);
  }
  const ValueId result = builder_.Add(std::move(op), inputs);
  return {builder_.element(result) == common ? builder_.ConvertTo(result, first) : result};
}

Importers::Importers() {
  AddMathImporters(*this);
  AddMovementImporters(*this);
  AddNetworkImporters(*this);
  AddRecurrentImporters(*this);
  AddOnnxEquivalents(*this);
}

void Importers::Add(absl::string_view type, Importer importer) {
  by_type_[absl::AsciiStrToLower(type)] = std::move(importer);
}

const Importer* Importers::Find(absl::string_view type) const {
  const auto found = by_type_.find(absl::AsciiStrToLower(type));
  return found == by_type_.end() ? nullptr : &found->second;
}

}  // namespace lowbit::openvino
