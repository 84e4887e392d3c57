// Resampling.
#pragma once

#include <vector>

#include "lowbit/ir/op.h"

namespace lowbit {

// (x, [scales], [sizes]), as ONNX's Resize without cropping or antialiasing. Exactly one of the
// two operands and two attributes is given, with an entry per axis in `axes`.
struct Resize {
  static constexpr absl::string_view kName = "resize";

  enum class Mode : uint8_t { kNearest, kLinear, kCubic };
  enum class Coordinates : uint8_t {
    kHalfPixel,
    kHalfPixelSymmetric,
    kPytorchHalfPixel,
    kAlignCorners,
    kAsymmetric,
    kTfHalfPixel,
  };
  enum class Nearest : uint8_t { kRoundPreferFloor, kRoundPreferCeil, kFloor, kCeil };

  Mode mode = Mode::kNearest;
  Coordinates coordinates = Coordinates::kHalfPixel;
  Nearest nearest = Nearest::kRoundPreferFloor;
  double cubic_coefficient = -0.75;
  bool exclude_outside = false;
  Ints axes;  // All if empty.
  std::vector<double> scales;
  Ints sizes;

  // The axes that may change, ascending. Absent if the rank is unknown.
  std::optional<Ints> ResizedAxes(const Operands& in) const;
  // For each result position along `axis`, the coordinate in x that it samples, if known.
  std::optional<std::vector<double>> SourceCoordinates(const Operands& in, int axis) const;

  // Only the nearest mode is a Movement.
  FieldList Fields();
  absl::StatusOr<TensorType> Infer(const Operands& in) const;
  std::optional<Interval> Bound(const RangeQuery& in) const;
  Traits traits() const { return mode == Mode::kNearest ? Copying() : Traits{.homogeneous = true}; }
  std::optional<Movement> Move(const Operands& in, int result) const;
};

}  // namespace lowbit
