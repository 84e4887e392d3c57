// ONNX Runtime scales the sums of a MatMulInteger in separate passes unless the scale is computed
// at run time. Its own MatMulIntegerToFloat does so while they are in the cache.
#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/program.h"

namespace lowbit::onnx {
namespace {

using enum ElementType;

// Null unless a standard node of this type makes `value`.
const ProgramNode* Producer(const Program& program, ValueId value, absl::string_view type) {
  const auto node = absl::c_partition_point(
      program.nodes, [&](const ProgramNode& n) { return n.first_output < Index(value); });
  const bool found = node != program.nodes.end() && node->first_output == Index(value);
  return found && node->type == type && node->domain.empty() ? &*node : nullptr;
}

// The elements of a constant that has one, or one for each column.
std::optional<std::vector<double>> ByColumn(const Program& program, ValueId value,
                                            int64_t columns) {
  const Tensor* tensor = program.wire(value).operand.constant;
  if (tensor == nullptr) return std::nullopt;
  if (tensor->size() == 1) return std::vector<double>(columns, tensor->Real(0));
  if (tensor->size() != columns || tensor->extents().back() != columns) return std::nullopt;
  return tensor->ToReals();
}

ValueId AddReals(Program& program, IntSpan extents, absl::Span<const double> values) {
  const Tensor& tensor = program.tensors.emplace_back(Tensor::FromReals(kF32, extents, values));
  return program.AddWire({{&program.types.emplace_back(tensor.type()), &tensor}});
}

// Mul(Cast(MatMulInteger [+ bias]), scale), for a constant matrix.
void FuseScale(Program& program, ProgramNode& node) {
  const ProgramNode* cast = Producer(program, node.inputs[0], "Cast");
  if (cast == nullptr) return;
  const ProgramNode* add = Producer(program, cast->inputs[0], "Add");
  const ProgramNode* product = Producer(program, (add ? add : cast)->inputs[0], "MatMulInteger");
  if (product == nullptr) return;
  const TensorType& data = *program.wire(product->inputs[0]).operand.type;
  const Tensor* weights = program.wire(product->inputs[1]).operand.constant;
  Wire& result = program.wires[node.first_output];
  if (weights == nullptr || weights->rank() != 2 || weights->size() == 0 || data.element != kU8 ||
      data.rank() < 2 || result.operand.type->element != kF32 ||
      result.operand.type->shape != program.wires[product->first_output].operand.type->shape) {
    return;
  }
  const int64_t columns = weights->extents()[1];
  const auto scale = ByColumn(program, node.inputs[1], columns);
  auto bias = add ? ByColumn(program, add->inputs[1], columns) : std::vector<double>();
  if (!scale || !bias) return;
  result.is_declared = true;
  for (size_t i = 0; i < bias->size(); ++i) (*bias)[i] *= (*scale)[i];
  Values inputs = product->inputs;
  inputs.insert(inputs.begin() + 2,
                {AddReals(program, {}, {1}), AddReals(program, {columns}, *scale)});
  if (add != nullptr) {
    inputs.resize(6, kNoValue);
    inputs.push_back(AddReals(program, {columns}, *bias));
  }
  node = {.type = "MatMulIntegerToFloat",
          .domain = "com.microsoft",
          .name = product->name,
          .metadata = product->metadata,
          .inputs = std::move(inputs),
          .first_output = node.first_output,
          .output_count = 1};
}

}  // namespace

void UseRuntimeOperators(Program& program) {
  for (ProgramNode& node : program.nodes) {
    if (node.type == "Mul" && node.domain.empty() && node.inputs.size() == 2)
      FuseScale(program, node);
  }
}

}  // namespace lowbit::onnx
