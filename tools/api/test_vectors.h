// The integers that go into and come out of each layer, for checking an accelerator against.
#pragma once

#include <string>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/pipeline.h"

namespace lowbit {

// Runs `graph` and returns its outputs. Also writes the input, weights, bias, accumulator and
// output of each integer layer outside its bodies into `folder`, as .npy files, with an index.json
// that docs/integer-only.md describes. Fails if there is no such layer, or if a file would replace
// one of `spared`.
absl::StatusOr<NamedTensors> RunAndDump(const Graph& graph, const NamedTensors& inputs,
                                        const Evaluator& evaluator, const std::string& folder,
                                        const std::vector<std::string>& spared = {});

}  // namespace lowbit
