// What the user decides about a run of rewrites.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lowbit/passes/targets/target.h"

namespace lowbit {

struct PassOptions {
  Target target;
  std::vector<std::string> allow;       // Lossy or optional rewrites to turn on.
  std::vector<std::string> skip;        // Rewrites to turn off.
  std::vector<std::string> keep_float;  // Globs of layer names to leave in float.
  // Lets folding turn quantized weights into floats and grow the model.
  bool expand = false;
  // The numbers of levels of the quantizers that strip-quantizer drops.
  std::vector<int64_t> strip_levels = {65535, 65536};
  // For scale propagation: powers of two by which to store named inputs and intermediates, in
  // place of those that it would choose, and the ranges within which named inputs stay.
  std::vector<std::pair<std::string, double>> scale_factors;
  std::vector<std::pair<std::string, Interval>> input_ranges;
};

}  // namespace lowbit
