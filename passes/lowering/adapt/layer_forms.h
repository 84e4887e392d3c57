// Rules that write an integer layer in another form.
#pragma once

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// The rule that writes an integer deconvolution as a convolution.
absl::StatusOr<Outcome> DeconvolutionToConvolution(const RuleContext& context, NodeId node);

}  // namespace lowbit
