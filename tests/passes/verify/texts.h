// Verification of graphs that a test gives as text.
#pragma once

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/analysis/verify.h"

namespace lowbit {

inline absl::StatusOr<Verification> TryTexts(absl::string_view a, absl::string_view b,
                                             const VerifyOptions& options = {}) {
  return Verify(ParseGraph(a).value(), ParseGraph(b).value(), Evaluator(), options);
}

inline Verification VerifyTexts(absl::string_view a, absl::string_view b,
                                const VerifyOptions& options = {}) {
  return TryTexts(a, b, options).value();
}

inline std::string With(absl::string_view text, absl::string_view from, absl::string_view to) {
  EXPECT_THAT(std::string(text), testing::HasSubstr(std::string(from)));
  return absl::StrReplaceAll(text, {{from, to}});
}

inline VerifyOptions OnInput(const std::vector<double>& values) {
  return {.samples = {{{"x", Tensor::FromReals(ElementType::kF32, {std::ssize(values)}, values)}}}};
}

}  // namespace lowbit
