// The elementwise ops above a quantizer, as a function that a rule can evaluate.
#pragma once

#include <optional>

#include "absl/container/flat_hash_map.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Computes one value from constants and from its sources: integers, or the results of other ops.
// Constants that vary make it one function, or row, for each of their positions.
class Chain {
 public:
  // Absent if it is too long, or its shapes are not known. With a `top`, it goes no further up.
  static std::optional<Chain> Above(const RuleContext& context, ValueId result,
                                    ValueId top = kNoValue);

  ValueSpan sources() const { return sources_; }
  int length() const { return static_cast<int>(order_.size()); }
  // The highest value on all paths from the sources to the result.
  ValueId Root() const;
  // Whether its form proves that each row only rises or only falls with its one source.
  bool IsMonotone() const { return OpsThatTurn().empty(); }
  // Failing that, a monotone value on each side of whose 0 it is monotone, as the data of a PRelu
  // with a negative slope. Else kNoValue.
  ValueId Hinge() const;

  // Those of its rows, at the rank of the result.
  const Ints& extents() const { return extents_; }
  int64_t rows() const { return ElementCount(extents_); }
  // Makes a row for each position of `extents` too. False if they do not fit the result.
  bool Cover(IntSpan extents);
  // Whether the rows broadcast to `shape` without enlarging it.
  bool FitsIn(const Shape& shape) const;

  // The results, which must be integers. Each source gets a list, which is converted to its type.
  // Element i of a list is for row i % rows(). With a `hinge`, they are 1 where that is negative,
  // and else 0.
  absl::StatusOr<Ints> Evaluate(absl::Span<const Tensor> lists, ValueId hinge = kNoValue) const;

 private:
  Chain(const RuleContext& context, ValueId result);

  bool Collect(const RuleContext& context, ValueId top);
  bool CoverConstant(NodeId node, const Tensor& tensor);
  void Sort(ValueId value);
  bool Varies(ValueId value) const;
  Values OpsThatTurn() const;

  const Graph* graph_;
  const Evaluator* evaluator_;
  ValueId result_;
  Ints extents_;
  Values sources_;
  Values order_;    // What it computes, each after its operands.
  Values varying_;  // Those of them that depend on a source.
};

// A list that views `values`, which must outlive it.
Tensor ViewList(IntSpan values);

// Row by row, the results for each index from 0 on. Equal rows are stored once.
struct Table {
  // Element i of `results` is for index i / rows and row i % rows.
  Table(const Ints& extents, IntSpan results);

  int64_t width = 0;
  Ints entries;
  Param starts;  // Of the row that each element reads.
};

inline constexpr int64_t kMostTableEntries = int64_t{1} << 20;

// Adds, in place of `node`, a Gather from `table` at indices - first.
ValueId AddLookUp(Patch& patch, NodeId node, ValueId indices, double first, const Table& table);

}  // namespace lowbit
