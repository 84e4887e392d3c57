#include "lowbit/tests/support/random_spelling.h"

#include <cmath>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

class Speller {
 public:
  Speller(Draft& draft, Flaw flaw) : d_(draft), random_(draft.random), flaw_(flaw) {
    const double levels = std::exp2(random_.OneOf({2, 3, 4, 4, 8, 8}));
    const bool is_signed = random_.Chance(0.5);
    high_ = (is_signed ? levels / 2 : levels) - 1;
    low_ = is_signed ? -high_ - random_.OneOf({0, 1}) : 0;
  }

  SpeltQuantizer Spell(ValueId x) {
    if (flaw_ != Flaw::kNone || random_.Chance(0.7)) return WithFixedGrid(x);
    const int64_t length = d_.Extent(x, d_.Rank(x) - 1);
    if (length % 2 != 0 || random_.Chance(0.6)) return WithComputedGrid(x, random_.Chance(0.7));
    Ints groups(std::max(d_.Rank(x) - 1, 0), 0);
    groups.insert(groups.end(), {length / 2, 2});
    SpeltQuantizer result = WithComputedGrid(d_.Add(Reshape{groups}, {x}), true);
    groups.pop_back();
    groups.back() = length;
    result.real = d_.Add(Reshape{groups}, {result.real});
    return result;
  }

 private:
  using U = Unary::Kind;
  using B = Binary::Kind;

  ValueId Number(double value) { return d_.builder.Scalar(d_.real, value); }
  ValueId Apply(U kind, ValueId x) { return d_.Add(Unary{kind}, {x}); }
  ValueId Apply(B kind, ValueId a, ValueId b) {
    const bool commutes =
        kind == B::kAdd || kind == B::kMultiply || kind == B::kMinimum || kind == B::kMaximum;
    if (commutes && random_.Chance(0.3)) std::swap(a, b);
    return d_.Add(Binary{kind}, {a, b});
  }
  ValueId Plus(ValueId x, double shift) {
    if (shift == 0) return x;
    return random_.Chance(0.5) ? Apply(B::kAdd, x, Number(shift))
                               : Apply(B::kSubtract, x, Number(-shift));
  }
  ValueId Through(ElementType type, ValueId x) {
    return d_.builder.ConvertTo(d_.builder.ConvertTo(x, type), d_.real);
  }

  // `kept`, or `value` wherever `x` lies beyond `bound`.
  ValueId Cutoff(ValueId x, double bound, bool above, ValueId kept, double value) {
    const bool if_true = random_.Chance(0.7);
    const bool mirrored = random_.Chance(0.3);
    const bool greater = (above == if_true) != mirrored;
    const Binary test{greater ? random_.OneOf({B::kGreater, B::kGreaterEqual})
                              : random_.OneOf({B::kLess, B::kLessEqual})};
    const ValueId limit = Number(bound);
    const ValueId holds = mirrored ? d_.Add(test, {limit, x}) : d_.Add(test, {x, limit});
    const ValueId other = Number(value);
    return d_.Add(Where{}, {holds, if_true ? other : kept, if_true ? kept : other});
  }

  ValueId Bounded(ValueId x, double bound, bool above) {
    if (!above && bound == 0 && random_.Chance(0.5)) return Apply(U::kRelu, x);
    if (random_.Chance(0.4)) return Cutoff(x, bound, above, x, bound);
    if (random_.Chance(0.6)) return Apply(above ? B::kMinimum : B::kMaximum, x, Number(bound));
    const ValueId limit = Number(bound);
    return d_.Add(Clamp{}, {x, above ? kNoValue : limit, above ? limit : kNoValue});
  }

  ValueId Clamped(ValueId x, double low, double high) {
    const bool above = random_.Chance(0.5);
    if (flaw_ == Flaw::kOneSidedClamp) return Bounded(x, above ? high : low, above);
    if (flaw_ == Flaw::kCutoffAtAnotherValue) {
      x = Bounded(x, low, false);
      return Cutoff(x, high, true, x, high - 0.5);
    }
    if (flaw_ == Flaw::kClampBetweenCodes) high -= 0.25;
    if (random_.Chance(0.4)) return d_.Add(Clamp{}, {x, Number(low), Number(high)});
    if (random_.Chance(0.2)) return Cutoff(x, high, true, Cutoff(x, low, false, x, low), high);
    return Bounded(Bounded(x, above ? high : low, above), above ? low : high, !above);
  }

  ValueId StraightThrough(ValueId x, ValueId q) {
    if (flaw_ == Flaw::kGradientOfAnother) {
      return Apply(B::kAdd, x, Apply(B::kSubtract, q, Apply(B::kMultiply, x, Number(0.99))));
    }
    if (random_.Chance(0.7)) return q;
    if (random_.Chance(0.6)) return Apply(B::kAdd, x, Apply(B::kSubtract, q, x));
    if (random_.Chance(0.5)) return Apply(B::kSubtract, x, Apply(B::kSubtract, x, q));
    return Apply(B::kAdd, q, Apply(B::kSubtract, x, x));
  }

  ValueId Rounded(ValueId x) {
    if (flaw_ == Flaw::kNoRounding) return x;
    if (random_.Chance(0.1)) x = Through(ElementType::kF16, x);
    if (random_.Chance(0.5)) return StraightThrough(x, Apply(U::kRound, x));
    // The estimator is exact only where the result is the nearest whole number.
    if (flaw_ == Flaw::kNone && random_.Chance(0.3)) {
      return Apply(random_.OneOf({U::kFloor, U::kCeil}), x);
    }
    if (random_.Chance(0.7)) {
      const ValueId q = Apply(U::kFloor, Plus(x, 0.5));
      return flaw_ == Flaw::kNone ? q : StraightThrough(x, q);
    }
    const ValueId size = Apply(U::kFloor, Plus(Apply(U::kAbs, x), 0.5));
    return StraightThrough(x, Apply(B::kMultiply, Apply(U::kSign, x), size));
  }

  ValueId Stored(ValueId codes) {
    using enum ElementType;
    if (flaw_ != Flaw::kNone || random_.Chance(0.7)) return codes;
    return Through(random_.OneOf({low_ < 0 ? kI8 : kU8, kI32, kI64, kF16}), codes);
  }

  // x / scale, or x * scale if `back`.
  ValueId Scaled(ValueId x, double scale, bool back) {
    const bool plain = random_.Chance(0.6);
    return Apply(plain == back ? B::kMultiply : B::kDivide, x, Number(plain ? scale : 1 / scale));
  }

  SpeltQuantizer WithSigns(ValueId x, double scale) {
    ValueId codes = kNoValue;
    if (random_.Chance(0.4)) {
      codes = Apply(U::kSign, x);
    } else if (random_.Chance(0.5)) {
      codes = Cutoff(x, 0, true, Number(-1), 1);
    } else {
      const auto beyond = [&](B test, double limit) {
        return d_.builder.ConvertTo(Apply(test, x, Number(limit)), d_.real);
      };
      const ValueId above = beyond(B::kGreater, scale);
      codes = Apply(B::kSubtract, above, beyond(B::kLess, -scale));
    }
    return {codes, Scaled(codes, scale, true), {-scale, 0, scale}};
  }

  SpeltQuantizer WithFixedGrid(ValueId x) {
    double scale = random_.Real(2, 6) / (high_ - low_);
    if (random_.Chance(0.3)) scale = std::exp2(std::round(std::log2(scale)));
    if (flaw_ == Flaw::kNone && random_.Chance(0.1)) return WithSigns(x, scale);
    const double zero = random_.Chance(0.5) ? 0 : std::round(random_.Real(low_, high_));
    enum Place : uint8_t { kOnInput, kBeforeRounding, kBeforeZero, kOnCodes, kOnOutput };
    const auto place = flaw_ == Flaw::kNone ? static_cast<Place>(random_.Integer(0, 4)) : kOnCodes;
    const bool zero_first = random_.Chance(0.3);
    const double pending = zero_first ? 0 : zero;
    const auto on_reals = [&](ValueId value) {
      return Clamped(value, (low_ - zero) * scale, (high_ - zero) * scale);
    };
    const auto on_steps = [&](ValueId value) {
      return Clamped(value, low_ - pending, high_ - pending);
    };

    SpeltQuantizer result = {};
    ValueId y = Plus(Scaled(place == kOnInput ? on_reals(x) : x, scale, false), zero - pending);
    y = Rounded(place == kBeforeRounding ? on_steps(y) : y);
    y = Plus(place == kBeforeZero ? on_steps(y) : y, pending);
    if (place == kOnCodes) y = Clamped(y, low_, high_);
    // With Floor or Ceil, rounded limits on the input may give one code more than the type has.
    if (place != kOnOutput && place != kOnInput) y = Stored(y);
    result.codes = place == kOnOutput ? Clamped(y, low_, high_) : y;
    result.real = random_.Chance(0.8) ? Scaled(Plus(y, -zero), scale, true)
                                      : Plus(Scaled(y, scale, true), -zero * scale);
    if (place == kOnOutput) result.real = on_reals(result.real);
    for (double code = low_ - 1; code <= high_ + 1; code += 0.5) {
      result.ties.push_back((code - zero) * scale);
    }
    return result;
  }

  ValueId Extreme(Reduce::Kind kind, ValueId x, bool per_row) {
    if (!per_row) return d_.Add(Reduce{.kind = kind}, {x});
    const bool keeps = random_.Chance(0.7);
    const ValueId extreme = d_.Add(Reduce{.kind = kind, .axes = Ints{-1}, .keep_dims = keeps}, {x});
    return keeps ? extreme : d_.Add(Unsqueeze{{-1}}, {extreme});
  }

  SpeltQuantizer WithComputedGrid(ValueId x, bool per_row) {
    constexpr double kEpsilon = 0.05;  // Keeps every quotient within f16.
    const auto at_least = [&](ValueId value) {
      return Apply(B::kMaximum, value, Number(kEpsilon));
    };
    const auto steps = [&](ValueId value, ValueId scale) {
      return random_.Chance(0.7) ? Apply(B::kDivide, value, scale)
                                 : Apply(B::kMultiply, value, Apply(U::kReciprocal, scale));
    };
    const auto perhaps_clamped = [&](ValueId y) {
      if (random_.Chance(0.4)) return StraightThrough(y, Apply(U::kRound, y));
      return Stored(Clamped(Rounded(y), low_, high_));
    };
    if (low_ < 0 && random_.Chance(0.7)) {
      const ValueId size = at_least(Extreme(Reduce::Kind::kMax, Apply(U::kAbs, x), per_row));
      if (random_.Chance(0.3)) {
        const ValueId gain = Apply(B::kDivide, Number(high_), size);
        const ValueId codes = perhaps_clamped(Apply(B::kMultiply, x, gain));
        return {codes, Apply(B::kDivide, codes, gain)};
      }
      const ValueId scale = Scaled(size, high_, false);
      const ValueId codes = perhaps_clamped(steps(x, scale));
      return {codes, Apply(B::kMultiply, codes, scale)};
    }
    const ValueId least = Extreme(Reduce::Kind::kMin, x, per_row);
    const ValueId spread = Apply(B::kSubtract, Extreme(Reduce::Kind::kMax, x, per_row), least);
    const ValueId scale = Scaled(at_least(spread), high_ - low_, false);
    if (low_ == 0 && random_.Chance(0.4)) {
      const ValueId codes = perhaps_clamped(steps(Apply(B::kSubtract, x, least), scale));
      return {codes, Apply(B::kAdd, Apply(B::kMultiply, codes, scale), least)};
    }
    const ValueId offset = Apply(B::kSubtract, Number(low_), Apply(U::kRound, steps(least, scale)));
    const ValueId zero = Stored(Clamped(offset, low_, high_));
    const ValueId codes =
        Stored(Clamped(Apply(B::kAdd, Rounded(steps(x, scale)), zero), low_, high_));
    return {codes, Apply(B::kMultiply, Apply(B::kSubtract, codes, zero), scale)};
  }

  Draft& d_;
  Random& random_;
  Flaw flaw_;
  double low_;
  double high_;
};

}  // namespace

SpeltQuantizer SpellQuantizer(Draft& draft, ValueId x, Flaw flaw) {
  return Speller(draft, flaw).Spell(x);
}

}  // namespace lowbit
