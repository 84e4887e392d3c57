#include "lowbit/passes/integer/fixed_point.h"

#include <bit>
#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/quantization/grid.h"
#include "lowbit/passes/quantization/quantizer.h"

namespace lowbit {
namespace {

constexpr ElementType kI32 = ElementType::kI32;

// In steps of the result. A coarser bias would flip a large share of the codes.
constexpr double kMostBiasError = 0.125;

Param Abs(const Param& param) {
  return param.Map([](double x) { return std::abs(x); });
}

Param Nearest(const Param& param) {
  return param.Map([](double x) { return std::round(x); });
}

Param Larger(const Param& a, const Param& b) {
  return Param::Zip(a, b, [](double x, double y) { return std::max(x, y); });
}

Param Smaller(const Param& a, const Param& b) {
  return Param::Zip(a, b, [](double x, double y) { return std::min(x, y); });
}

Param PowerOfTwo(const Param& exponent) {
  return exponent.Map([](double n) { return std::exp2(n); });
}

// The e for which 2^(e - 1) <= |x| < 2^e, or 0.
int Exponent(double x) {
  int exponent = 0;
  std::frexp(x, &exponent);
  return exponent;
}

Param LargestFactor(const LinearForm& form) {
  Param largest = 0;
  for (const Term& term : form.terms) largest = Larger(largest, Abs(term.factor));
  return largest;
}

// The longest shift with which the multiplier for `factor` fits.
Param ShiftFor(const Param& factor, int multiplier_bits) {
  return factor.Map([&](double c) {
    const int shift = multiplier_bits - 1 - Exponent(c);
    const bool carries = std::round(std::ldexp(c, shift)) == std::exp2(multiplier_bits - 1);
    return std::min(carries ? shift - 1 : shift, Rescale::kMaxShift);
  });
}

// The one term of a form, with the offset rounded into its integers.
struct Biased {
  Param bias;
  Interval range;  // Of integers + bias.
  double error = 0;
};

std::optional<Biased> RoundBias(const LinearForm& form) {
  if (form.terms.size() != 1) return std::nullopt;
  const Term& term = form.terms.front();
  const std::optional<Param> exact = DivideWhereNeeded(form.offset, term.factor);
  if (!exact) return std::nullopt;
  const Param bias = Nearest(*exact) - term.zero;
  const Interval range = term.range + bias.Hull();
  if (!RangeOf(kI32).Contains(Hull(range, Hull(term.range, bias.Hull())))) return std::nullopt;
  return Biased{bias, range, Magnitude((Nearest(*exact) - *exact) * term.factor)};
}

// The operands of a Rescale.
struct Scaled {
  ValueId integers;
  Param multiplier;
  Param shift;
  double error = 0;
};

Scaled ScaleOneTerm(Builder& builder, const LinearForm& form, const Biased& biased,
                    const CodeSpace& space, const Param& shift) {
  const Term& term = form.terms.front();
  const Param multiplier = Nearest(term.factor * PowerOfTwo(shift));
  const double error = form.error + biased.error;
  // Beyond this many steps from the zero point, both the true and the computed value saturate.
  const double steps = Magnitude(space.limits - space.zero.Hull()) + 1 + error;
  const Param drift =
      Param::Zip(term.factor, multiplier / PowerOfTwo(shift), [&](double wanted, double got) {
        const double unsaturated = steps / std::min(std::abs(wanted), std::abs(got));
        return std::abs(got - wanted) * std::min(Magnitude(biased.range), unsaturated);
      });
  const ValueId integers =
      biased.bias.Is(0) ? term.integers : AddOffset(builder, term.integers, biased.bias, kI32);
  return {integers, multiplier, shift, error + Magnitude(drift)};
}

// A bound on every partial sum of the terms, with their zero points left to the end.
Param PartialSums(const LinearForm& form) {
  Param bound = Abs(form.offset);
  for (const Term& term : form.terms) {
    bound = bound + Abs(term.factor) * (Magnitude(term.range) + Magnitude(term.zero));
  }
  return bound;
}

Scaled ScaleEachTerm(Builder& builder, const LinearForm& form, const Param& shift) {
  const Param unit = PowerOfTwo(shift);
  LinearForm whole = form.Times(unit);
  whole.offset = Nearest(whole.offset);
  Param error = Abs(whole.offset / unit - form.offset);
  Param offset = whole.offset;
  for (Term& term : whole.terms) {
    error = error + Abs(Nearest(term.factor) - term.factor) / unit * term.reach();
    term.factor = Nearest(term.factor);
    offset = offset - term.factor * term.zero;
  }
  const ElementType type = WideTypeFor(Magnitude(PartialSums(whole)));
  ValueId sum = kNoValue;
  for (const Term& term : whole.terms) {
    const ValueId wide = builder.ConvertTo(term.integers, type);
    const ValueId product =
        builder.Add(kMultiply, {wide, AddParam(builder, term.factor, type, wide)});
    sum = sum == kNoValue ? product : builder.Add(kAdd, {sum, product});
  }
  return {AddOffset(builder, sum, offset, type), 1, shift, form.error + Magnitude(error)};
}

// The first of two roundings moves the value by half of its own last bit.
double DoubleRoundingError(const Param& shift, int multiplier_bits) {
  return Magnitude(shift.Map([&](double bits) {
    return bits < multiplier_bits ? 0 : std::exp2(multiplier_bits - 2 - bits);
  }));
}

Rescale RescaleOp(const Param& shift, int rank, const CodeSpace& space, int multiplier_bits) {
  Quantize limits{.type = space.type};
  SetCodes(limits, space.limits);
  return {.type = space.type,
          .shift = shift.ToTensor(ElementType::kI8, std::max(rank, shift.rank())),
          .low = limits.low,
          .high = limits.high,
          .rounding = space.rounding,
          .multiplier_bits = multiplier_bits};
}

Rounded AddRescale(Builder& builder, const Scaled& scaled, const CodeSpace& space,
                   int multiplier_bits) {
  const ValueId x = scaled.integers;
  const Rescale op = RescaleOp(scaled.shift, builder.type(x).rank(), space, multiplier_bits);
  const ValueId multiplier = AddParam(builder, scaled.multiplier, kI32, x);
  const ValueId zero = space.zero.Is(0) ? kNoValue : AddParam(builder, space.zero, kI32, x);
  const bool twice = space.rounding == Rescale::Rounding::kDouble;
  return {builder.Add(op, {x, multiplier, zero}),
          scaled.error + (twice ? DoubleRoundingError(scaled.shift, multiplier_bits) : 0)};
}

Declined DeclineFactor(const LinearForm& form, int multiplier_bits) {
  return {
      .code = "multiplier-too-large",
      .reason = absl::StrCat("one code of its input is up to ", Magnitude(LargestFactor(form)),
                             " steps, and its input up to ", Magnitude(form.Bound()),
                             ", which is too much for a multiplier of ", multiplier_bits, " bits"),
      .hint = "raise multiplier_bits in the target, or calibrate this quantizer again"};
}

}  // namespace

double Term::reach() const { return Magnitude(range - zero.Hull()); }

LinearForm LinearForm::Times(const Param& factor) const {
  LinearForm result{terms, offset * factor, error * Magnitude(factor)};
  for (Term& term : result.terms) term.factor = term.factor * factor;
  return result;
}

LinearForm LinearForm::Plus(const LinearForm& other) const {
  LinearForm result{terms, offset + other.offset, error + other.error};
  result.terms.insert(result.terms.end(), other.terms.begin(), other.terms.end());
  return result;
}

Param LinearForm::Bound() const {
  Param bound = Abs(offset);
  for (const Term& term : terms) bound = bound + Abs(term.factor) * term.reach();
  return bound;
}

ValueId AddOffset(Builder& builder, ValueId integers, const Param& offset, ElementType type) {
  const ValueId wide = builder.ConvertTo(integers, type);
  return offset.Is(0) ? wide : builder.Add(kAdd, {wide, AddParam(builder, offset, type, wide)});
}

ElementType WideTypeFor(double magnitude) {
  return RangeOf(kI32).Contains(magnitude) ? kI32 : ElementType::kI64;
}

OrDeclined<Rounded> AddRounded(Builder& builder, const LinearForm& form, const CodeSpace& space,
                               int multiplier_bits) {
  const Param partial_sums = PartialSums(form);
  if (!partial_sums.IsFinite()) return DeclineFactor(form, multiplier_bits);
  Param shift = ShiftFor(LargestFactor(form), multiplier_bits);
  const std::optional<Biased> biased = RoundBias(form);
  const bool alone = biased && biased->error <= kMostBiasError;
  if (!alone) {
    shift =
        Smaller(shift, partial_sums.Map([](double x) { return Rescale::kMaxShift - Exponent(x); }));
  }
  if (shift.Hull().low < 1) return DeclineFactor(form, multiplier_bits);
  const Scaled scaled = alone ? ScaleOneTerm(builder, form, *biased, space, shift)
                              : ScaleEachTerm(builder, form, shift);
  return AddRescale(builder, scaled, space, multiplier_bits);
}

ValueId ProposedRescale::AddTo(Builder& builder, ValueId n) const {
  if (!bias.Is(0)) n = AddOffset(builder, n, bias, kI32);
  const ValueId factor = AddParam(builder, multiplier, kI32, n);
  return builder.Add(op, {n, factor, zero.Is(0) ? kNoValue : AddParam(builder, zero, kI32, n)});
}

std::optional<ProposedRescale> NearestRescale(const LinearForm& form, const CodeSpace& space,
                                              int multiplier_bits) {
  const std::optional<Biased> biased = RoundBias(form);
  const Param& factor = form.terms.front().factor;
  if (!biased || !factor.IsFinite()) return std::nullopt;
  const Param shift = ShiftFor(factor, multiplier_bits);
  if (shift.Hull().low < 1) return std::nullopt;
  const Param multiplier = Nearest(factor * PowerOfTwo(shift));
  // Two roundings depend on the length of the shift.
  const Param spare = Param::Zip(multiplier, shift, [&](double m, double bits) {
    const double zeros = std::countr_zero(static_cast<uint64_t>(std::abs(m)));
    return space.rounding == Rescale::Rounding::kDouble ? 0 : std::min(zeros, bits - 1);
  });
  return ProposedRescale{biased->bias, multiplier / PowerOfTwo(spare), space.zero,
                         RescaleOp(shift - spare, 0, space, multiplier_bits)};
}

OrDeclined<LinearForm> AddCollapsed(Builder& builder, const LinearForm& form, int bits,
                                    const Target& target) {
  const double room = std::exp2(bits);
  const Term& first = form.terms.front();
  const Interval factors = first.factor.Hull();
  if (const std::optional<Biased> biased = RoundBias(form);
      biased && factors.low > 0 && biased->error <= factors.low * 0x1p-10 &&
      Magnitude(biased->range) <= room) {
    const ValueId integers = AddOffset(builder, first.integers, biased->bias, kI32);
    return LinearForm{{{integers, biased->range, first.factor}}, 0, form.error + biased->error};
  }
  // The finest step that fits and is a power of two from the largest factor, which so stays exact.
  const Param base = Param::Zip(LargestFactor(form), form.Bound(), [](double factor, double bound) {
    return factor > 0 ? factor : bound > 0 ? bound : 1;
  });
  const int finer =
      std::min(bits - Exponent(Magnitude(form.Bound() / base)), target.multiplier_bits - 3);
  const Param step = base * std::exp2(-finer);
  LinearForm steps = form.Times(1 / step);
  steps.error = 0;
  const double reach = std::ceil(Magnitude(steps.Bound()));
  const CodeSpace space{.limits = {-reach, reach}, .rounding = target.rounding};
  LOWBIT_ASSIGN_OR_DECLINE(const Rounded rounded,
                           AddRounded(builder, steps, space, target.multiplier_bits));
  return LinearForm{{{rounded.codes, space.limits, step}},
                    0,
                    form.error + (rounded.error + 0.5) * Magnitude(step)};
}

}  // namespace lowbit
