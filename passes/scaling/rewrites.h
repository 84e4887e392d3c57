// The optional rewrites behind the scale-shift and fp16 targets.
#pragma once

#include "lowbit/passes/lowering/param.h"
#include "lowbit/passes/registry.h"

namespace lowbit {

// x * scale + shift
struct Affine {
  ValueId x;
  Param scale = 1;
  Param shift = 0;
};

// Also matches an Add, Subtract or Multiply with a constant.
std::optional<Affine> MatchScaleShift(const Graph& graph, ValueId value);
std::optional<Affine> MatchBatchNorm(const Graph& graph, NodeId node);

// Floats in which ops compute: not those of 8 bits and fewer.
inline bool IsWideFloat(ElementType type) { return IsFloat(type) && BitWidth(type) >= 16; }

// All of those below.
void AddScalingRewrites(Rewrites& rewrites);

void AddFactorChoices(Rewrites& rewrites);
void AddFactorPropagation(Rewrites& rewrites);
void AddNarrowing(Rewrites& rewrites);

}  // namespace lowbit
