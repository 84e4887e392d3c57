// Q(f(D(q))) == table[q] for any elementwise f. The evaluator fills the table, so it has the bits
// of the ops that it replaces. Constants that vary give it one row for each of their positions.
#include <cmath>

#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/integer/chain.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/integer/rewrites.h"

namespace lowbit {
namespace {

constexpr int64_t kMostCodes = 256;

// What `table` adds to every index, if that is all it does.
std::optional<int64_t> OffsetOf(const Table& table) {
  for (int64_t i = 0; i < std::ssize(table.entries); ++i) {
    if (table.entries[i] != table.entries[0] + i % table.width) return std::nullopt;
  }
  return table.entries[0];
}

}  // namespace

absl::StatusOr<Outcome> TabulateChain(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  const ValueId result = graph.output(node);
  const std::optional<Chain> chain = Chain::Above(context, result);
  if (!chain || chain->sources().size() != 1 || !IsInteger(graph.element(chain->sources()[0]))) {
    return NoMatch{};
  }
  const ValueId codes = chain->sources()[0];
  const std::optional<Interval> range = context.ranges.Codes(codes);
  if (!range || Width(*range) >= kMostCodes || !chain->FitsIn(graph.shape(codes))) return NoMatch{};
  const auto width = static_cast<int64_t>(Width(*range)) + 1;
  if (chain->rows() > kMostTableEntries / width) return NoMatch{};
  Ints inputs;
  for (int64_t i = 0; i < width; ++i) {
    inputs.insert(inputs.end(), chain->rows(), static_cast<int64_t>(range->low) + i);
  }
  const absl::StatusOr<Ints> results = chain->Evaluate({ViewList(inputs)});
  if (absl::IsUnimplemented(results.status())) return NoMatch{};
  LOWBIT_RETURN_IF_ERROR(results.status());
  const Table table(chain->extents(), *results);

  Patch patch(graph);
  if (const std::optional<int64_t> offset = OffsetOf(table)) {
    // Not a ShiftCodes, which a second lowering would move.
    const double added = static_cast<double>(*offset) - range->low;
    const ValueId shifted =
        added == 0
            ? codes
            : AddOffset(patch, codes, added, WideTypeFor(Magnitude(*range) + std::abs(added)));
    patch.Replace(result, patch.ConvertTo(shifted, graph.element(result)));
    return patch;
  }
  // A change of grid alone, as before a Concat, is a multiplication.
  if (chain->length() == 2 && graph.Match<Dequantize>(graph.input(node, 0))) return NoMatch{};
  patch.Replace(result, AddLookUp(patch, node, codes, range->low, table));
  return patch;
}

}  // namespace lowbit
