#include "lowbit/tools/testing/samples.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"

namespace lowbit {
namespace {

constexpr int kRunsWithState = 4;

struct Variant {
  int64_t extent;
  double amplitude;
  bool quarters = false;  // Multiples of 1/4 meet ties.
};

constexpr Variant kVariants[] = {{2, 3}, {3, 8, true}, {1, 1}, {4, 30}, {6, 0.1}, {8, 3}, {12, 1}};

// With a count, the first dynamic extent takes whatever the static ones leave.
Ints ConcreteExtents(const Shape& shape, int64_t dynamic, std::optional<int64_t> count) {
  if (!shape.ranked()) return count ? Ints{*count} : Ints{2, dynamic};
  Ints extents;
  for (const Dim& dim : shape.dims()) {
    extents.push_back(dim.known() ? dim.value() : count ? 1 : dynamic);
  }
  const auto* open = absl::c_find_if(shape.dims(), [](const Dim& dim) { return !dim.known(); });
  if (count && open != shape.dims().end()) {
    extents[open - shape.dims().begin()] = *count / std::max<int64_t>(ElementCount(extents), 1);
  }
  return extents;
}

bool MayBeIndices(const Graph& graph, ValueId value) {
  if (!IsInteger(graph.element(value)) || BitWidth(graph.element(value)) < 32) return false;
  return graph.element(value) == ElementType::kI64 ||
         absl::c_any_of(graph.uses(value), [&](const Use& use) {
           return use.port > 0 && graph.op(use.node).moves_data();
         });
}

double RandomElement(ElementType type, const Variant& variant, Random& random) {
  if (IsFloat(type)) {
    const double value = random.Real(-variant.amplitude, variant.amplitude);
    return variant.quarters ? std::copysign(std::ceil(std::abs(value) * 4) / 4, value) : value;
  }
  const auto low = static_cast<int64_t>(std::max(RangeOf(type).low, -65535.0));
  const auto high = static_cast<int64_t>(std::min(RangeOf(type).high, 65535.0));
  return static_cast<double>(random.Chance(0.1) ? random.OneOf({low, high})
                                                : random.Integer(low, high));
}

absl::StatusOr<Tensor> MakeInput(const Graph& graph, ValueId input, const NamedNumbers& given,
                                 const Variant& variant, Random& random) {
  const TensorType& type = graph.type(input);
  const auto found = given.find(graph.name(input));
  std::vector<double> values = found != given.end() ? found->second : std::vector<double>();
  const Ints extents =
      ConcreteExtents(type.shape, variant.extent,
                      values.size() > 1 ? std::optional(std::ssize(values)) : std::nullopt);
  const int64_t count = ElementCount(extents);
  if (BitWidth(type.element) == 0 || (values.size() > 1 && std::ssize(values) != count)) {
    return Invalid("cannot make input ", graph.name(input), ", ", ToString(type), ", of ",
                   values.size(), " numbers");
  }
  if (values.size() == 1) values.assign(count, double{values[0]});
  const ElementType drawn = MayBeIndices(graph, input) ? ElementType::kBool : type.element;
  while (std::ssize(values) < count) values.push_back(RandomElement(drawn, variant, random));
  return Tensor::FromReals(type.element, extents, values);
}

}  // namespace

int64_t Random::Integer(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
}

double Random::Real(double low, double high) {
  return low + (high - low) * std::ldexp(static_cast<double>(engine_() >> 11), -53);
}

absl::StatusOr<Sample> MakeSample(const Graph& graph, const NamedNumbers& given, uint64_t variant,
                                  Random& random) {
  const bool has_state = absl::c_any_of(
      graph.Order(), [&](NodeId node) { return graph.Match<ReadState>(node) != nullptr; });
  Sample sample(has_state ? kRunsWithState : 1);
  for (Tensors& inputs : sample) {
    for (const NodeId parameter : graph.parameters()) {
      LOWBIT_ASSIGN_OR_RETURN(Tensor input,
                              MakeInput(graph, graph.output(parameter), given,
                                        kVariants[variant % std::size(kVariants)], random));
      inputs.push_back(std::move(input));
    }
  }
  return sample;
}

absl::StatusOr<Tensors> RunSample(const Graph& graph, const Sample& sample,
                                  const Evaluator& evaluator, RunOptions options) {
  NamedTensors state;
  options.state = &state;
  Tensors all;
  for (const Tensors& inputs : sample) {
    if (&inputs == &sample.back()) state.clear();
    LOWBIT_ASSIGN_OR_RETURN(const Tensors outputs, evaluator.Run(graph, inputs, options));
    all.insert(all.end(), outputs.begin(), outputs.end());
  }
  return all;
}

}  // namespace lowbit
