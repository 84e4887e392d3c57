#include "lowbit/ir/ops/resize.h"

#include <algorithm>
#include <cmath>

#include "lowbit/ir/ops/inference.h"

namespace lowbit {
namespace {

// Kernels keep a table entry per position.
constexpr int64_t kMaxResizedExtent = 1 << 24;

struct Resampling {
  int axis = 0;
  Dim output;
  std::optional<double> scale;  // If one is given and known.
};

absl::StatusOr<Dim> ScaledExtent(const Dim& input, double scale) {
  if (!(scale > 0) || scale > kMaxResizedExtent) return Invalid("cannot resize by ", scale);
  if (scale == 1) return input;
  if (!input.known()) return Dim();
  // ONNX multiplies in f32, where 10 * 0.7 is 7.
  const float extent = static_cast<float>(input.value()) * static_cast<float>(scale);
  return Dim(static_cast<int64_t>(std::min<double>(extent, kMaxElements)));
}

absl::Status CheckOperands(const Resize& op, const Operands& in) {
  LOWBIT_RETURN_IF_ERROR(in.Expect(1, 2));
  LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 1, kFloats));
  LOWBIT_RETURN_IF_ERROR(ExpectList(in, 2));
  if (op.mode != Resize::Mode::kNearest) LOWBIT_RETURN_IF_ERROR(ExpectElements(in, 0, kNumbers));
  const bool given[] = {in.has(1), in.has(2), !op.scales.empty(), !op.sizes.empty()};
  if (std::count(std::begin(given), std::end(given), true) == 1) return absl::OkStatus();
  return Invalid("needs either scales or sizes");
}

// The axes of a ranked input that may change, ascending.
absl::StatusOr<std::vector<Resampling>> Resamplings(const Resize& op, const Operands& in) {
  const Shape& x = in.shape(0);
  LOWBIT_ASSIGN_OR_RETURN(
      const Ints axes, NormalizeAxes(op.axes.empty() ? AxisRange(0, x.rank()) : op.axes, x.rank()));
  int64_t count = std::ssize(op.scales) + std::ssize(op.sizes);
  if (count == 0) count = in.shape(in.has(1) ? 1 : 2).elements().value_or(std::ssize(axes));
  if (count != std::ssize(axes)) {
    return Invalid("has ", count, " scales or sizes for ", axes.size(), " axes");
  }
  const std::vector<double> scales = in.constant(1) ? in.constant(1)->ToReals() : op.scales;
  const Dims sizes =
      op.sizes.empty() ? in.Contents(2).value_or(Dims(count)) : Shape(op.sizes).dims();
  std::vector<Resampling> result;
  for (int i = 0; i < count; ++i) {
    Resampling one = {static_cast<int>(axes[i]), sizes[i]};
    const Dim& input = x[one.axis];
    if (!scales.empty()) {
      one.scale = scales[i];
      LOWBIT_ASSIGN_OR_RETURN(one.output, ScaledExtent(input, scales[i]));
    }
    if (one.scale ? one.scale == 1 : one.output.SameAs(input)) continue;
    const int64_t most = input.value() == 0 ? 0 : kMaxResizedExtent;
    if (one.output.known() && (one.output.value() < 0 || one.output.value() > most)) {
      return Invalid("cannot resize axis ", one.axis, " of ", ToString(x), " to ",
                     one.output.value());
    }
    result.push_back(std::move(one));
  }
  std::sort(result.begin(), result.end(), [](auto& a, auto& b) { return a.axis < b.axis; });
  return result;
}

// `position` in the result as a coordinate in an axis of extent `input`.
double SourceCoordinate(Resize::Coordinates mode, const Resampling& resampling, double input,
                        double position) {
  const auto output = static_cast<double>(resampling.output.value());
  // A scale asks for an extent that need not be whole.
  const double asked = resampling.scale ? *resampling.scale * input : output;
  // Runtimes divide by a scale in f32, where 1.5 / 0.6 is 2.5. That can pick another element.
  const auto shrunk = [&](double value) {
    const double quotient = value * input / asked;
    return resampling.scale ? RoundTo(ElementType::kF32, quotient) : quotient;
  };
  const double center = shrunk(position + 0.5);
  switch (mode) {
    case Resize::Coordinates::kHalfPixelSymmetric:
      return input / 2 * (1 - output / asked) + (position + 0.5) * input / asked - 0.5;
    case Resize::Coordinates::kPytorchHalfPixel:
      return output > 1 ? center - 0.5 : 0;
    case Resize::Coordinates::kAlignCorners:
      return output > 1 ? position * (input - 1) / (output - 1) : 0;
    case Resize::Coordinates::kAsymmetric:
      return shrunk(position);
    case Resize::Coordinates::kTfHalfPixel:
      return center;
    case Resize::Coordinates::kHalfPixel:
      break;
  }
  return center - 0.5;
}

double NearestPosition(Resize::Nearest mode, double coordinate) {
  if (mode == Resize::Nearest::kRoundPreferFloor) return std::ceil(coordinate - 0.5);
  if (mode == Resize::Nearest::kRoundPreferCeil) return std::floor(coordinate + 0.5);
  return mode == Resize::Nearest::kFloor ? std::floor(coordinate) : std::ceil(coordinate);
}

std::vector<Resampling> AcceptedResamplings(const Resize& op, const Operands& in) {
  return Resamplings(op, in).value_or(std::vector<Resampling>());
}

}  // namespace

std::optional<Ints> Resize::ResizedAxes(const Operands& in) const {
  if (!in.shape(0).ranked()) return std::nullopt;
  Ints resized;
  for (const Resampling& one : AcceptedResamplings(*this, in)) resized.push_back(one.axis);
  return resized;
}

std::optional<std::vector<double>> Resize::SourceCoordinates(const Operands& in, int axis) const {
  if (!in.shape(0).ranked() || !in.shape(0)[axis].known()) return std::nullopt;
  const int64_t input = in.shape(0)[axis].value();
  Resampling resampling = {axis, input};
  Coordinates mapping = Coordinates::kAsymmetric;
  for (const Resampling& one : AcceptedResamplings(*this, in)) {
    if (one.axis != axis) continue;
    resampling = one;
    mapping = coordinates;
  }
  if (!resampling.output.known()) return std::nullopt;
  std::vector<double> sources(resampling.output.value());
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i] =
        SourceCoordinate(mapping, resampling, static_cast<double>(input), static_cast<double>(i));
  }
  return sources;
}

FieldList Resize::Fields() {
  static constexpr absl::string_view kModes[] = {"nearest", "linear", "cubic"};
  static constexpr absl::string_view kCoordinates[] = {"half_pixel",         "half_pixel_symmetric",
                                                       "pytorch_half_pixel", "align_corners",
                                                       "asymmetric",         "tf_half_pixel"};
  static constexpr absl::string_view kNearests[] = {"round_prefer_floor", "round_prefer_ceil",
                                                    "floor", "ceil"};
  return {{"mode", EnumField(&mode, kModes)},
          {"coordinates", EnumField(&coordinates, kCoordinates)},
          {"nearest", EnumField(&nearest, kNearests)},
          {"cubic_coefficient", &cubic_coefficient},
          {"exclude_outside", &exclude_outside},
          {"axes", &axes},
          {"scales", &scales},
          {"sizes", &sizes}};
}

absl::StatusOr<TensorType> Resize::Infer(const Operands& in) const {
  LOWBIT_RETURN_IF_ERROR(CheckOperands(*this, in));
  TensorType type = in.type(0);
  if (!type.shape.ranked()) return type;
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<Resampling> resamplings, Resamplings(*this, in));
  for (const Resampling& one : resamplings) type.shape[one.axis] = one.output;
  return type;
}

std::optional<Movement> Resize::Move(const Operands& in, int /*result*/) const {
  if (mode != Mode::kNearest || !in.shape(0).ranked()) return std::nullopt;
  Movement movement;
  for (const Resampling& one : AcceptedResamplings(*this, in)) {
    Pick pick{.axis = one.axis, .extent = one.output};
    if (const std::optional<std::vector<double>> sources = SourceCoordinates(in, one.axis)) {
      const int64_t last = in.shape(0)[one.axis].value() - 1;
      pick.runs.emplace();
      for (const double source : *sources) {
        const auto position = static_cast<int64_t>(NearestPosition(nearest, source));
        AppendPosition(*pick.runs, std::clamp<int64_t>(position, 0, last));
      }
    }
    movement.steps.emplace_back(std::move(pick));
  }
  return movement;
}

// The magnitudes of the cubic weights add up to less than 1 + |a| along each axis.
std::optional<Interval> Resize::Bound(const RangeQuery& in) const {
  if (mode == Mode::kNearest) return in[0];
  const std::optional<Ints> resized = ResizedAxes(in.operands);
  const bool linear = mode == Mode::kLinear;
  if (!resized || (!linear && std::abs(cubic_coefficient) > 1)) return kAnyNumber;
  const auto count = static_cast<double>(resized->size());
  const double gain = linear ? 1 : std::pow(1 + std::abs(cubic_coefficient), count);
  const double overshoot = linear ? 0 : (gain - 1) * (in[0].high - in[0].low) / 2;
  return in.Inexact(in[0] + Interval{-overshoot, overshoot}, 8 * count);
}

}  // namespace lowbit
