// Bounds on the tensors of a graph, from its types, quantizers and weights, without any data.
#pragma once

#include <array>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/accumulator.h"

namespace lowbit {

// Works out what it is asked, by the range rules of the ops, and remembers it. So one thread at a
// time may use it. The graph must outlive it, and Forget must hear of each change.
class Ranges {
 public:
  // Without an evaluator, it computes no constant expression.
  explicit Ranges(const Graph& graph) : graph_(&graph) {}
  // `inputs` bounds the first parameters. The others hold any value of their type.
  Ranges(const Graph& graph, const Evaluator& evaluator, absl::Span<const Interval> inputs = {});

  // Holds every element of `value` but NaN, with float rounding and integer wrapping allowed for.
  // An end is infinite where nothing is known. Reads every weight above it.
  Interval operator[](ValueId value) const { return Get(value, kReals).range; }

  // The range of `value` if it is sure to hold whole numbers: the limits of the quantizer that
  // makes them, after the ops that select, shift or convert them. Reads no integer weights.
  std::optional<Interval> Codes(ValueId value) const;

  // The range of integers, also through the layers and the arithmetic since their quantizers.
  // Weights are read only if the ranges of the codes do not keep it within `enough`.
  Interval Integers(ValueId value, const Interval& enough = kNoNumber) const;

  // Holds every partial sum of a contraction, with or without its bias, were none to wrap or round.
  // Absent if the length of the sum is unknown.
  std::optional<Interval> Sums(NodeId layer) const;
  // The same for a product that is not yet in the graph, from the range of each channel of `data`,
  // whose factor is `a`. Absent unless `b` holds the weights of a convolution or of one matrix.
  std::optional<Interval> SumsByChannel(const Op& product, ValueId data, const Factor& a,
                                        const Factor& b) const;
  // An operand of a contraction, without its zero point.
  Factor Stored(ValueId value) const { return Stored(value, kReals); }

  // The ranges within one of the bodies of `node`. These must outlive them.
  Ranges OfBody(NodeId node, const Body& body) const;

  // Drops what rests on the old operands of `node`.
  void Forget(NodeId node);

 private:
  // How far up a question looks. Each sees all that the one before it does.
  enum Depth : uint8_t { kCodes, kSums, kWeights, kReals, kDepths };

  struct Fact {
    Interval range = kAnyNumber;
    bool whole = false;                // Not tracked at kReals.
    const Tensor* constant = nullptr;  // Its elements, if they depend on no input. May be lazy.
  };

  Fact Get(ValueId value, Depth depth) const;
  PortMask PortsFollowed(NodeId node, Depth depth) const;
  Fact OfWholeNumbers(ValueId value, Depth depth) const;
  void AnalyzeReals(NodeId node) const;
  bool Fold(NodeId node) const;
  std::vector<Interval> OfDecomposition(NodeId node) const;
  void SetReal(ValueId value, Fact fact) const;

  Factor Stored(ValueId value, Depth depth) const;
  std::array<Factor, 2> Factors(NodeId layer, Depth depth) const;
  std::optional<SumRanges> Results(NodeId layer) const;
  Interval OfRealContraction(NodeId layer) const;

  // A range for each position along axis 1. Empty if there is no such axis of a modest extent.
  const std::vector<Interval>& Channels(ValueId value) const;
  std::vector<Interval> OfChannels(ValueId value) const;

  const Graph* graph_;
  const Evaluator* evaluator_ = nullptr;
  mutable std::array<absl::flat_hash_map<ValueId, Fact>, kDepths> facts_;
  mutable absl::flat_hash_map<ValueId, std::vector<Interval>> channels_;
  mutable std::vector<std::unique_ptr<const Tensor>> folded_;
};

}  // namespace lowbit
