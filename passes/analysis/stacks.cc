#include "lowbit/passes/analysis/stacks.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/formats/npy.h"

namespace lowbit {
namespace {

absl::StatusOr<Ints> ExtentsOfSample(const Tensor& given, const TensorType& type) {
  const auto fits = [&](IntSpan extents) { return Merge(type, {.shape = Shape(extents)}).ok(); };
  Ints extents = given.extents();
  if (fits(extents)) return extents;
  if (given.rank() == type.rank() + 1) {
    extents.erase(extents.begin());
  } else if (given.rank() > 0 && type.rank() > 0 && type.shape[0].known()) {
    extents[0] = type.shape[0].value();
  }
  if (fits(extents) && given.size() > 0 && ElementCount(extents) > 0 &&
      given.size() % ElementCount(extents) == 0 && given.element() != ElementType::kString) {
    return extents;
  }
  return Invalid("it is ", ToString(given.type()), "; expected ", ToString(type),
                 ", or several of those stacked");
}

}  // namespace

absl::StatusOr<Stacks> Stacks::Of(const Graph& graph, const NamedTensors& given) {
  std::vector<std::string> names;
  for (const NodeId node : graph.parameters()) names.push_back(graph.name(graph.output(node)));
  Stacks all;
  all.stacks_.resize(names.size());
  for (const auto& [name, tensor] : given) {
    const size_t index = absl::c_find(names, name) - names.begin();
    if (index == names.size()) {
      return Invalid("there is no input named ", name,
                     "; the inputs are: ", absl::StrJoin(names, ", "));
    }
    const absl::StatusOr<Ints> extents =
        ExtentsOfSample(tensor, graph.type(graph.output(graph.parameters()[index])));
    LOWBIT_RETURN_IF_ERROR(Within(absl::StrCat("input ", name), extents.status()));
    Stack& stack = all.stacks_[index] = {tensor, *extents};
    if (tensor.extents() == *extents) continue;
    const int64_t count = tensor.size() / ElementCount(*extents);
    if (count > 1 && all.runs_ > 1 && count != all.runs_) {
      return Invalid("input ", name, " has ", count, " samples, but another has ", all.runs_);
    }
    all.runs_ = std::max(all.runs_, count);
    all.adds_axis_ |= tensor.rank() > std::ssize(*extents);
    // Each sample must start a byte.
    if (BitWidth(tensor.element()) < 8) {
      LOWBIT_ASSIGN_OR_RETURN(stack.whole, InNumpyType(tensor));
    }
    LOWBIT_ASSIGN_OR_RETURN(stack.whole, stack.whole.Materialize());
  }
  return all;
}

absl::StatusOr<Tensors> Stacks::Inputs(int64_t run) const {
  Tensors inputs;
  for (const auto& [whole, extents] : stacks_) {
    if (!whole || whole.extents() == extents) {
      inputs.push_back(whole);
      continue;
    }
    const int64_t bytes = ByteSize(whole.element(), ElementCount(extents));
    const std::byte* start = whole.data() + run * bytes % whole.byte_size();
    LOWBIT_ASSIGN_OR_RETURN(inputs.emplace_back(),
                            Tensor::View(whole.element(), extents, absl::MakeSpan(start, bytes),
                                         std::make_shared<Tensor>(whole)));
  }
  return inputs;
}

}  // namespace lowbit
