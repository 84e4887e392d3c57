// Where a quantized model loses the accuracy of its float original. docs/compare.md has the method.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/passes/analysis/verify.h"

namespace lowbit {

// How well the values that a quantizer gets fit its grid.
struct QuantizerUse {
  std::string role;  // "input", "weights" or "output"
  std::string name;
  int64_t levels = 0;
  std::optional<double> clipped;  // The share of values beyond its range. Unknown for stored codes.
  double codes_used = 0;          // The share of its levels that occur.
};

// Ratios of signal to noise are in dB, and infinite where there is no noise.
struct LayerLoss {
  std::string name;  // In the float model, unless only the quantized one has the layer.
  std::optional<std::string> partner;  // Its name in the quantized model, if both have it.
  std::string op;
  int position = 0;  // In the order of the graph.
  std::optional<NodeId> quantized_node;

  // After the layer's bias, activation and quantizer, with the error of all layers before it.
  std::optional<double> sqnr_db;
  std::string tensor;  // The value of the float model at which that is measured.
  // What the layer alone does to the float model's inputs, and the two parts of that.
  std::optional<double> own_sqnr_db;
  std::optional<double> weights_sqnr_db;
  std::optional<double> activations_sqnr_db;

  std::vector<QuantizerUse> quantizers;
  std::string note;  // Why a figure is absent.

  // The worst among its quantizers.
  std::optional<double> clipped() const;
  std::optional<double> codes_used() const;
};

struct ModelComparison {
  std::vector<LayerLoss> layers;  // The lowest own_sqnr_db first, and those without one last.
  std::vector<OutputAgreement> outputs;
  int samples = 0;
  bool made_up = false;  // Whether the samples were seeded rather than given.
  Model quantized;       // With each fused layer taken apart, as `quantized_node` knows it.
};

struct CompareOptions {
  VerifyOptions sampling;                 // Only its samples, their number and its seed count.
  std::vector<std::string> sample_files;  // More samples, as LoadInputs takes them.
  std::string report;                     // A .json or .html file to write the report to.
};

// Fails before any work if the report would replace a file that it reads.
absl::StatusOr<ModelComparison> CompareModels(const Model& original, Model quantized,
                                              const Evaluator& evaluator,
                                              const CompareOptions& options = {});

}  // namespace lowbit
