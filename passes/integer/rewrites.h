// The rewrites that take the floats out from between quantizers. docs/integer-only.md has the laws.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

void AddIntegerRewrites(Rewrites& rewrites);

// Whether `node` is a Quantize or FakeQuantize that turns floats, not constants, into integers.
bool QuantizesData(const Graph& graph, NodeId node);

// Whether a short search up from `value`, through floats, finds integers that are no constants.
bool ComesFromCodes(const RuleContext& context, ValueId value);

// Each is tried at the nodes for which QuantizesData holds.
absl::StatusOr<Outcome> RaiseQuantizer(const RuleContext& context, NodeId node);
absl::StatusOr<Outcome> TabulateChain(const RuleContext& context, NodeId node);
absl::StatusOr<Outcome> RescaleInIntegers(const RuleContext& context, NodeId node);

// These two also at a MultiThreshold of floats, and at the Where of a 1-bit quantizer.
absl::StatusOr<Outcome> ThresholdInIntegers(const RuleContext& context, NodeId node);
absl::StatusOr<Outcome> ThresholdFloats(const RuleContext& context, NodeId node);

// Tried at each contraction.
absl::StatusOr<Outcome> NarrowAccumulator(const RuleContext& context, NodeId node);

// Tried at each Binary.
absl::StatusOr<Outcome> CompareInIntegers(const RuleContext& context, NodeId node);

inline constexpr absl::string_view kRescaleRewrite = "rescale-in-integers";
inline constexpr absl::string_view kThresholdRewrite = "threshold-in-integers";

}  // namespace lowbit
