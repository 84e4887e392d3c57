// The integers that go into and come out of each layer, for checking an accelerator against.
#pragma once

#include <string>

#include "lowbit/passes/pipeline.h"
#include "lowbit/tools/api/data_sets.h"

namespace lowbit {

enum class DumpFormat : uint8_t {
  kNpy,
  kHex,  // A word a line, in two's complement, as Verilog's $readmemh takes it.
  kC,    // A header with one array.
};

struct DumpOptions {
  std::string folder;
  DumpFormat format = DumpFormat::kNpy;
  std::vector<std::string> spared;  // Files that must not be overwritten, the model first.
};

// RunDataSet, which also writes the operands and results of the integer layers, and of the integer
// units between them, with an index.json that docs/test-vectors.md describes. Leaves out bodies.
// Fails if there is no integer layer.
absl::StatusOr<DataSetRun> DumpVectors(const Graph& graph, const NamedTensors& inputs,
                                       const Evaluator& evaluator, const DumpOptions& dump,
                                       DataSetOptions options = {});

// The same as .npy files, for just the outputs.
absl::StatusOr<NamedTensors> RunAndDump(const Graph& graph, const NamedTensors& inputs,
                                        const Evaluator& evaluator, const std::string& folder,
                                        const std::vector<std::string>& spared = {});

}  // namespace lowbit
