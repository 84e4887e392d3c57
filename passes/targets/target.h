// What the consumer of a lowered graph accepts. docs/targets.md describes the JSON form.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lowbit/ir/element_type.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/ir/ops/rescale.h"
#include "lowbit/ir/status.h"

namespace lowbit {

// Integers of 1 to 16 bits, or of 32 for accumulators. As in QONNX, one signed bit means -1 and 1.
struct CodeType {
  int bits = 8;
  bool is_signed = false;

  // The narrowest that holds all whole numbers in `codes`: unsigned, unless one is negative.
  static CodeType Holding(const Interval& codes);

  bool is_bipolar() const { return bits == 1 && is_signed; }
  Interval range() const;
  ElementType storage() const;  // The narrowest element type that holds them.
  bool operator==(const CodeType&) const = default;
};

std::string ToString(const CodeType& type);  // "u8", "i3"

enum class Granularity : uint8_t { kPerTensor, kPerAxis, kPerBlock };
enum class ZeroPoints : uint8_t { kNone, kInteger, kAny };

// What one input of an op takes.
struct PortProfile {
  std::vector<CodeType> types;  // The best first. Empty if it takes only reals.
  Granularity granularity = Granularity::kPerAxis;
  ZeroPoints zero_points = ZeroPoints::kAny;                   // That the op itself subtracts.
  Granularity zero_point_granularity = Granularity::kPerAxis;  // Of those.
  std::vector<ElementType> minifloats;  // The floats of up to 8 bits that a layer takes here.

  // Whether one of `types` is stored as `type`.
  bool Accepts(ElementType type) const;
};

enum class Spelling : uint8_t { kDequantize, kConvertSubtractMultiply, kScaleShift };

// The ops that an ONNX file uses for quantization.
enum class Dialect : uint8_t { kOnnx, kQonnx, kFinn };

// A profile with an `overflow` allows it.
inline constexpr absl::string_view kNarrowRewrite = "narrow-accumulator";

struct Target {
  std::string name;
  // If false, the same algebra runs, but stored values keep a real type and hold whole numbers.
  bool update_precisions = true;
  Spelling dequantize = Spelling::kConvertSubtractMultiply;
  // The types that quantizers of activations may take, the best first.
  std::vector<CodeType> activation_types;
  // Of contractions: i32, i64 or f32.
  ElementType accumulator = ElementType::kI32;
  // Whether its u8 * i8 kernels add pairs of products in 16 bits, with saturation.
  bool saturates_pairs = false;
  // Whether its depthwise convolutions do so too.
  bool depthwise_saturates = true;
  // Whether files may be written for CPUs with VNNI alone.
  bool assumes_vnni = false;
  // Whether an ONNX file may hold ONNX Runtime's own operators.
  bool runtime_operators = false;
  // Of requantization in integers. The width includes the sign.
  int multiplier_bits = Rescale::kMaxMultiplierBits;
  Rescale::Rounding rounding = Rescale::Rounding::kHalfEven;
  // The ports of each op, by the op's name; the last port stands for all later ones. "*" stands
  // for ops that are not listed.
  std::map<std::string, std::vector<PortProfile>, std::less<>> ops;
  // Rewrites to turn on and off, as if the user had.
  std::vector<std::string> allow;
  std::vector<std::string> skip;
  // The width of the register in which a layer sums, if it is narrower than `accumulator`, and what
  // happens beyond it. Without `overflow`, a layer must be proved to fit.
  std::optional<int> accumulator_bits;
  std::optional<Accumulator::Overflow> overflow;
  Dialect dialect = Dialect::kOnnx;

  Interval AccumulatorRange() const;
  const PortProfile& port(absl::string_view op, int index) const;
};

std::vector<std::string> BuiltinTargetNames();
absl::StatusOr<Target> BuiltinTarget(absl::string_view name);

// Errors name the key.
absl::StatusOr<Target> ParseTarget(absl::string_view json);

}  // namespace lowbit
