// Q(f(D(q))) == table[q] for any elementwise f. The evaluator fills the table, so it has the bits
// of the ops that it replaces. Constants that vary give it one row for each of their positions.
#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr int64_t kMostCodes = 256;
constexpr int64_t kMostEntries = int64_t{1} << 20;

// The elementwise ops that compute one value from one tensor of codes and from constants.
class Chain {
 public:
  Chain(const RuleContext& context, ValueId result)
      : graph_(context.graph), extents_(graph_.shape(result).rank(), 1), walk_(context, result) {}

  // False unless all that the result depends on is such a chain.
  bool Collect() {
    for (const ValueId value : walk_) {
      const NodeId node = graph_.producer(value);
      if (!graph_.op(node).traits().elementwise && !graph_.Match<BatchNorm>(node)) return false;
      for (const ValueId input : graph_.inputs(node)) {
        if (input != kNoValue && !CollectOperand(node, input)) return false;
      }
    }
    return true;
  }

  ValueId codes() const { return codes_; }
  int length() const { return static_cast<int>(walk_.values().size()); }
  // To which all its constants broadcast.
  const Ints& extents() const { return extents_; }

  // The result for `codes`, which has one more axis in front of extents().
  absl::StatusOr<Tensor> Evaluate(const Evaluator& evaluator, Tensor codes) const {
    absl::flat_hash_map<ValueId, Tensor> values = {{kNoValue, Tensor()},
                                                   {codes_, std::move(codes)}};
    return Compute(evaluator, walk_.values().front(), values);
  }

 private:
  absl::StatusOr<Tensor> Compute(const Evaluator& evaluator, ValueId value,
                                 absl::flat_hash_map<ValueId, Tensor>& values) const {
    if (const Tensor* constant = graph_.constant(value)) return *constant;
    if (const auto known = values.find(value); known != values.end()) return known->second;
    Tensors inputs;
    for (const ValueId input : graph_.inputs(graph_.producer(value))) {
      LOWBIT_ASSIGN_OR_RETURN(inputs.emplace_back(), Compute(evaluator, input, values));
    }
    const Ints extents = inputs[0].extents();
    const bool merges = graph_.Match<BatchNorm>(value) && extents.size() > extents_.size();
    if (merges) {
      Ints merged(extents.begin() + 1, extents.end());
      merged[0] *= extents[0];
      inputs[0] = inputs[0].Reshaped(merged);
    }
    LOWBIT_ASSIGN_OR_RETURN(const Tensors results, evaluator.Apply(graph_.op(value), inputs));
    return values[value] = merges ? results[0].Reshaped(extents) : results[0];
  }

  bool CollectOperand(NodeId node, ValueId input) {
    const bool normalizes = graph_.Match<BatchNorm>(node) != nullptr;
    if (const Tensor* tensor = graph_.constant(input)) {
      return normalizes ? CoverChannels(node, *tensor) : Cover(tensor->extents());
    }
    if (normalizes && input != graph_.input(node, 0)) return false;
    if (!IsInteger(graph_.element(input))) return walk_.Add(input);
    if (codes_ == kNoValue) codes_ = input;
    return codes_ == input;
  }

  bool Cover(IntSpan extents) {
    if (extents.size() > extents_.size() || ElementCount(extents) == 0) return false;
    std::transform(extents.rbegin(), extents.rend(), extents_.rbegin(), extents_.rbegin(),
                   [](int64_t a, int64_t b) { return std::max(a, b); });
    return true;
  }

  bool CoverChannels(NodeId node, const Tensor& list) {
    const int rank = graph_.shape(graph_.output(node)).rank();
    if (rank < 2 || rank != std::ssize(extents_) || list.rank() != 1) return false;
    Ints extents(rank, 1);
    extents[1] = list.size();
    return Cover(extents);
  }

  const Graph& graph_;
  Ints extents_;
  Walk walk_;
  ValueId codes_ = kNoValue;
};

// Row by row, the results for each code from `first` on.
struct Table {
  int64_t first = 0;
  int64_t width = 0;
  Ints entries;
  Param starts;  // Of the row that each element reads.

  // What it adds to every code, if that is all it does.
  std::optional<int64_t> Offset() const {
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      if (entries[i] != entries[0] + i % width) return std::nullopt;
    }
    return entries[0] - first;
  }
};

absl::StatusOr<Table> Tabulate(const RuleContext& context, const Chain& chain, Table table) {
  const int64_t rows = ElementCount(chain.extents());
  Ints codes(table.width * rows);
  for (int64_t i = 0; i < std::ssize(codes); ++i) codes[i] = table.first + i / rows;
  Ints extents = chain.extents();
  extents.insert(extents.begin(), table.width);
  const ElementType type = context.graph.element(chain.codes());
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensor results,
      chain.Evaluate(context.evaluator, Tensor::FromIntegers(type, extents, codes)));

  const Ints by_code = results.ToIntegers();
  absl::flat_hash_map<Ints, int64_t> known_rows;
  Param::Reals starts;
  for (int64_t row = 0; row < rows; ++row) {
    Ints entries(table.width);
    for (int64_t code = 0; code < table.width; ++code) entries[code] = by_code[code * rows + row];
    const auto [known, added] = known_rows.try_emplace(entries, table.entries.size());
    if (added) table.entries.insert(table.entries.end(), entries.begin(), entries.end());
    starts.push_back(static_cast<double>(known->second));
  }
  table.starts = Param(chain.extents(), std::move(starts));
  return table;
}

ValueId AddLookUp(Patch& patch, NodeId node, ValueId codes, const Table& table) {
  const ElementType type = patch.element(patch.graph().output(node));
  const Param offsets = table.starts - static_cast<double>(table.first);
  const ValueId indices =
      AddOffset(patch, codes, offsets, WideTypeFor(Magnitude(offsets) + kMostEntries));
  const Tensor entries = Tensor::FromIntegers(type, {std::ssize(table.entries)}, table.entries);
  return patch.AddInPlaceOf(node, Gather{}, {patch.Constant(entries), indices});
}

bool FitsIn(IntSpan extents, const Shape& shape) {
  if (std::ssize(extents) != shape.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (extents[axis] != 1 && !shape[axis].SameAs(extents[axis])) return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<Outcome> TabulateChain(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId result = graph.output(node);
  Chain chain(context, result);
  if (!chain.Collect() || chain.codes() == kNoValue) return NoMatch{};
  const ValueId codes = chain.codes();
  const std::optional<Interval> range = context.ranges.Codes(codes);
  if (!range || range->high - range->low >= kMostCodes ||
      !FitsIn(chain.extents(), graph.shape(codes))) {
    return NoMatch{};
  }
  const auto width = static_cast<int64_t>(range->high - range->low) + 1;
  if (ElementCount(chain.extents()) > kMostEntries / width) return NoMatch{};
  const absl::StatusOr<Table> table =
      Tabulate(context, chain, {.first = static_cast<int64_t>(range->low), .width = width});
  if (absl::IsUnimplemented(table.status())) return NoMatch{};
  LOWBIT_RETURN_IF_ERROR(table.status());

  Patch patch(graph);
  const ElementType type = graph.element(result);
  if (const std::optional<int64_t> offset = table->Offset()) {
    // Not a ShiftCodes, which a second lowering would move.
    const auto added = static_cast<double>(*offset);
    const ValueId shifted =
        added == 0
            ? codes
            : AddOffset(patch, codes, added, WideTypeFor(Magnitude(*range) + std::abs(added)));
    patch.Replace(result, patch.ConvertTo(shifted, type));
    return patch;
  }
  // A change of grid alone, as before a Concat, is a multiplication.
  if (chain.length() == 2 && graph.Match<Dequantize>(graph.input(node, 0))) return NoMatch{};
  patch.Replace(result, AddLookUp(patch, node, codes, *table));
  return patch;
}

}  // namespace lowbit
