#include "lowbit/passes/quantization/refusals.h"

namespace lowbit {

std::optional<Declined> CheckUniform(const Param& param, absl::string_view what, IntSpan axes,
                                     int rank) {
  for (const int64_t axis : axes) {
    if (!param.VariesOn(static_cast<int>(axis), rank)) continue;
    return Declined{
        .code = "varies-on-mixed-axis",
        .reason = absl::StrCat("the ", what, " ", ToString(param), " varies along axis ", axis,
                               ", whose elements the op mixes"),
        .hint = "quantize this input per tensor, or along another axis"};
  }
  return std::nullopt;
}

std::optional<Declined> CheckUniform(const Grid& grid, IntSpan axes, int rank) {
  if (auto why = CheckUniform(grid.scale, "scale", axes, rank)) return why;
  return CheckUniform(grid.zero, "zero point", axes, rank);
}

Declined DeclineDynamicShape(absl::string_view what) {
  return {.code = "dynamic-shape",
          .reason = absl::StrCat(what, " is known only at run time"),
          .hint = "pin the shapes with --input-shape, or quantize per tensor"};
}

Declined DeclineLargeParam(int64_t size) {
  return {.code = "parameter-too-large",
          .reason = absl::StrCat("a derived constant would have ", size, " elements; the limit is ",
                                 kMaxParamSize),
          .hint = "quantize this input per tensor"};
}

Declined DeclineZeroScale(const Param& scale) {
  return {.code = "zero-scale",
          .reason = absl::StrCat("the rewrite divides by the scale ", ToString(scale),
                                 ", which holds a 0"),
          .hint = "give pruned channels a scale other than 0"};
}

}  // namespace lowbit
