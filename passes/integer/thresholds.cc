// Q(f(n)) is a step function of the integer n, whatever the elementwise ops f are. Its steps are
// found by evaluating those very ops. Where several integers meet, as in a residual Add, n is their
// weighted sum on a common grid.
#include "lowbit/ir/ops/thresholds.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/ranges.h"
#include "lowbit/passes/integer/chain.h"
#include "lowbit/passes/integer/linearize.h"
#include "lowbit/passes/integer/rewrites.h"
#include "lowbit/passes/integer/stairs.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

// A common grid may be off by this share of a term, which is a quarter of f32's own rounding.
constexpr double kGridError = 0x1p-26;
constexpr int kMostCoarseWeight = 64;

bool IsFinn(const RuleContext& context) { return context.target.dialect == Dialect::kFinn; }

// FINN's models hold integers in f32, and rules compute with doubles.
double LargestNumber(const RuleContext& context) { return IsFinn(context) ? 0x1p24 : 0x1p52; }

Declined DeclineNoGrid() {
  return {.code = "no-common-grid",
          .reason = "the values that meet before it lie on no integer grid of a usable width",
          .hint = "quantize each of them first"};
}

// The sum of some integers, each times its weights.
struct WeightedSum {
  std::vector<Term> terms;  // Their factors are the weights.

  Interval Range() const {
    Interval range;
    for (const Term& term : terms) range = range + term.range * term.factor.Hull();
    return range;
  }

  double Largest() const {
    double largest = 0;
    for (const Term& term : terms) largest += (Magnitude(term.range) + 1) * Magnitude(term.factor);
    return largest;
  }

  Stairs EmptyStairs(const Chain& chain) const {
    return {chain.extents(), static_cast<int64_t>(Range().low), static_cast<int64_t>(Range().high)};
  }

  ValueId AddTo(Patch& patch) const {
    if (terms.size() == 1 && terms[0].factor.Is(1)) return terms[0].integers;
    const ElementType type = WideTypeFor(Largest());
    ValueId sum = kNoValue;
    for (const Term& term : terms) {
      ValueId part = patch.ConvertTo(term.integers, type);
      if (!term.factor.Is(1))
        part = patch.Add(kMultiply, {part, AddParam(patch, term.factor, type, part)});
      sum = sum == kNoValue ? part : patch.Add(kAdd, {sum, part});
    }
    return sum;
  }
};

// `source` gives the values of the chain's source that some numbers stand for.
absl::StatusOr<OrDeclined<Stairs>> StairsOfChain(const Chain& chain, const Stairs& empty,
                                                 absl::FunctionRef<Tensor(IntSpan)> source) {
  Ints turns;
  if (const ValueId hinge = chain.Hinge(); hinge != kNoValue) {
    const auto sides = [&](IntSpan n) { return chain.Evaluate({source(n)}, hinge); };
    LOWBIT_ASSIGN_OR_RETURN(OrDeclined<Stairs> found, FindStairs(empty, true, sides));
    LOWBIT_ASSIGN_OR_DECLINE(const Stairs signs, std::move(found));
    for (const std::vector<Stairs::Step>& row : signs.rows) turns.push_back(row.back().at);
  }
  const auto codes = [&](IntSpan n) { return chain.Evaluate({source(n)}); };
  return FindStairs(empty, chain.IsMonotone() || !turns.empty(), codes, turns);
}

// A Rescale is monotone, so it is right everywhere if it is at both ends of each step.
absl::StatusOr<bool> GivesStairs(const Evaluator& evaluator, const ProposedRescale& rescale,
                                 const Stairs& stairs) {
  const Shape shape(stairs.extents);
  if (!rescale.bias.FitsIn(shape) || !rescale.multiplier.FitsIn(shape) ||
      !rescale.zero.FitsIn(shape) || !Param(rescale.op.shift).FitsIn(shape)) {
    return false;
  }
  const size_t rows = stairs.rows.size();
  size_t most = 0;
  for (const auto& row : stairs.rows) most = std::max(most, row.size());
  const Param::Reals biases = rescale.bias.Expand(stairs.extents);
  Ints numbers(2 * most * rows);
  Ints codes(numbers.size());
  for (size_t place = 0; place < numbers.size(); ++place) {
    const std::vector<Stairs::Step>& row = stairs.rows[place % rows];
    const size_t step = std::min(place / rows / 2, row.size() - 1);
    const int64_t last = step + 1 < row.size() ? row[step + 1].at - 1 : stairs.high;
    numbers[place] =
        (place / rows % 2 == 0 ? row[step].at : last) + std::llround(biases[place % rows]);
    codes[place] = row[step].code;
  }
  Ints extents = stairs.extents;
  const auto rank = static_cast<int>(extents.size());
  extents.insert(extents.begin(), static_cast<int64_t>(2 * most));
  LOWBIT_ASSIGN_OR_RETURN(
      const Tensors results,
      evaluator.Apply(rescale.op, {ViewList(numbers).Reshaped(extents),
                                   rescale.multiplier.ToTensor(ElementType::kI32, rank),
                                   rescale.zero.ToTensor(ElementType::kI32, rank)}));
  return results[0].ToIntegers() == codes;
}

// A multiplier and a shift if they give the same codes, else thresholds.
absl::StatusOr<Outcome> ReplaceByStairs(const RuleContext& context, Patch patch, NodeId node,
                                        const WeightedSum& sum, const Stairs& stairs) {
  const ValueId n = sum.AddTo(patch);
  const ValueId result = context.graph.output(node);
  if (const std::optional<ProposedRescale> rescale =
          IsFinn(context) ? std::nullopt : ProposeRescale(context, node, sum.terms, sum.Range())) {
    LOWBIT_ASSIGN_OR_RETURN(const bool same, GivesStairs(context.evaluator, *rescale, stairs));
    if (same) {
      const ValueId codes = rescale->AddTo(patch, n);
      patch.NameProducer(codes, context.graph.Label(node));
      patch.Replace(result, codes);
      return patch;
    }
  }
  LOWBIT_ASSIGN_OR_DECLINE(const ValueId codes, AddThresholds(patch, node, n, stairs));
  patch.Replace(result, codes);
  return patch;
}

absl::StatusOr<Outcome> OfOneSource(const RuleContext& context, NodeId node, const Chain& chain) {
  const ValueId x = chain.sources()[0];
  const WeightedSum sum{{{x, context.ranges.Integers(x)}}};
  if (sum.Largest() > 0x1p52) return DeclineNoGrid();
  LOWBIT_ASSIGN_OR_RETURN(OrDeclined<Stairs> found,
                          StairsOfChain(chain, sum.EmptyStairs(chain), ViewList));
  LOWBIT_ASSIGN_OR_DECLINE(const Stairs stairs, std::move(found));
  return ReplaceByStairs(context, Patch(context.graph), node, sum, stairs);
}

// The codes for every pair of two integers, in every row.
class Pairs {
 public:
  static std::optional<Pairs> Of(const RuleContext& context, const Chain& chain) {
    const ValueSpan sources = chain.sources();
    const auto is_integer = [&](ValueId v) { return IsInteger(context.graph.element(v)); };
    if (sources.size() != 2 || !absl::c_all_of(sources, is_integer)) return std::nullopt;
    const auto shape =
        BroadcastShapes(context.graph.shape(sources[0]), context.graph.shape(sources[1]));
    Pairs pairs(chain);
    auto entries = static_cast<double>(chain.rows());
    for (const ValueId source : sources) {
      pairs.sum_.terms.push_back({source, context.ranges.Integers(source)});
      entries *= Width(pairs.sum_.terms.back().range) + 1;
    }
    if (entries > kMostTableEntries || !shape.ok() || !chain.FitsIn(*shape)) return std::nullopt;
    return pairs;
  }

  absl::Status Evaluate() {
    const auto& [a, b] = std::tie(sum_.terms[0].range, sum_.terms[1].range);
    for (auto i = static_cast<int64_t>(a.low); i <= static_cast<int64_t>(a.high); ++i) {
      for (auto j = static_cast<int64_t>(b.low); j <= static_cast<int64_t>(b.high); ++j) {
        a_.insert(a_.end(), chain_->rows(), i);
        b_.insert(b_.end(), chain_->rows(), j);
      }
    }
    LOWBIT_ASSIGN_OR_RETURN(codes_, chain_->Evaluate({ViewList(a_), ViewList(b_)}));
    return absl::OkStatus();
  }

  // The smallest weights near the ratio of the factors in `form` whose sum decides every code.
  std::optional<std::pair<WeightedSum, Stairs>> Weigh(const LinearForm& form) const {
    std::array<Param, 2> factors;
    for (const Term& term : form.terms) {
      const ValueSpan sources = chain_->sources();
      const auto source = absl::c_find(sources, term.integers) - sources.begin();
      if (source == 2) return std::nullopt;
      factors[source] = factors[source] + term.factor;
    }
    const Ints& extents = chain_->extents();
    const std::array all = {factors[0].Expand(extents), factors[1].Expand(extents)};
    std::array<Param::Reals, 2> weights;
    std::vector<std::vector<Stairs::Step>> rows;
    for (int64_t row = 0; row < chain_->rows(); ++row) {
      const auto found = WeighRow(row, all[0][row], all[1][row], rows.emplace_back());
      if (!found) return std::nullopt;
      for (const int i : {0, 1}) weights[i].push_back(static_cast<double>((*found)[i]));
    }
    WeightedSum sum = sum_;
    for (const int i : {0, 1}) sum.terms[i].factor = Param(extents, std::move(weights[i]));
    Stairs stairs = sum.EmptyStairs(*chain_);
    stairs.rows = std::move(rows);
    for (auto& row : stairs.rows) row.front().at = stairs.low;
    return std::pair(std::move(sum), std::move(stairs));
  }

  Outcome ReplaceByTable(const Graph& graph, NodeId node) const {
    WeightedSum index = sum_;
    index.terms[0].factor = Width(index.terms[1].range) + 1;
    Patch patch(graph);
    patch.Replace(graph.output(node), AddLookUp(patch, node, index.AddTo(patch), index.Range().low,
                                                Table(chain_->extents(), codes_)));
    return patch;
  }

 private:
  using Weights = std::array<int64_t, 2>;

  explicit Pairs(const Chain& chain) : chain_(&chain) {}

  // Tries the convergents of the continued fraction of a / b.
  std::optional<Weights> WeighRow(int64_t row, double a, double b,
                                  std::vector<Stairs::Step>& steps) const {
    constexpr double kMostWeight = 1 << 16;
    std::array<double, 2> before = {0, 1};
    std::array<double, 2> last = {1, 0};
    for (double x = std::abs(a), y = std::abs(b); std::max(last[0], last[1]) <= kMostWeight;) {
      const Weights weights = {std::llround(std::copysign(last[0], a)),
                               std::llround(std::copysign(last[1], b))};
      steps = StepsOf(row, weights);
      if (!steps.empty()) return weights;
      if (!(y > 0)) break;
      const double whole = std::round((x - std::fmod(x, y)) / y);
      before = std::exchange(last, {whole * last[0] + before[0], whole * last[1] + before[1]});
      x = std::exchange(y, std::fmod(x, y));
    }
    return std::nullopt;
  }

  // Empty unless the sums that give one code lie apart from those that give any other.
  std::vector<Stairs::Step> StepsOf(int64_t row, const Weights& weights) const {
    absl::flat_hash_map<int64_t, std::pair<int64_t, int64_t>> spans;
    auto span = spans.end();
    for (int64_t i = row; i < std::ssize(codes_); i += chain_->rows()) {
      const int64_t n = weights[0] * a_[i] + weights[1] * b_[i];
      if (span == spans.end() || span->first != codes_[i]) {
        span = spans.try_emplace(codes_[i], n, n).first;
      }
      span->second = {std::min(span->second.first, n), std::max(span->second.second, n)};
    }
    std::vector<Stairs::Step> steps;
    for (const auto& [code, ends] : spans) steps.push_back({ends.first, code});
    std::ranges::sort(steps, {}, &Stairs::Step::at);
    for (size_t i = 1; i < steps.size(); ++i) {
      if (spans[steps[i - 1].code].second >= steps[i].at) return {};
    }
    return steps;
  }

  const Chain* chain_;
  WeightedSum sum_;
  Ints a_;
  Ints b_;
  Ints codes_;
};

// The coarsest step of which all factors are multiples, to within kGridError.
Param CommonStep(const LinearForm& form) {
  if (form.terms.size() == 1) {
    return form.terms[0].factor.Map([](double factor) { return factor == 0 ? 1 : factor; });
  }
  Param least = kInfinity;
  for (const Term& term : form.terms) {
    least = Param::Zip(least, term.factor, [](double so_far, double factor) {
      return factor == 0 ? so_far : std::min(so_far, std::abs(factor));
    });
  }
  least = least.Map([](double factor) { return std::isinf(factor) ? 1 : factor; });
  for (int parts = 1; parts <= kMostCoarseWeight; ++parts) {
    const auto on_grid = [&](const Term& term) {
      return (term.factor * parts / least).All([](double weight) {
        return std::abs(std::remainder(weight, 1.0)) <= std::abs(weight) * kGridError;
      });
    };
    if (absl::c_all_of(form.terms, on_grid)) return least / parts;
  }
  // A term that is negligible beside the others cannot have all those bits.
  return Param::Zip(least * kGridError, form.Bound() * 0x1p-48,
                    [](double a, double b) { return std::max(a, b); });
}

// `tail` begins at the value that `form` stands for.
absl::StatusOr<Outcome> OnCommonGrid(const RuleContext& context, Patch patch, NodeId node,
                                     const LinearForm& form, Chain tail) {
  if (!form.Bound().IsFinite() || form.error > Magnitude(form.Bound()) * kGridError / 4) {
    return DeclineNoGrid();
  }
  const Param step = CommonStep(form);
  WeightedSum sum;
  Param zero = 0;
  for (const Term& term : form.terms) {
    const Param weight = form.terms.size() == 1 && !term.factor.Any([](double f) { return f == 0; })
                             ? Param(1)
                             : SnapToCodes(term.factor / step, 0.5);
    sum.terms.push_back({term.integers, term.range, weight});
    zero = zero + weight * term.zero;
  }
  const ValueId root = tail.sources()[0];
  if (sum.Largest() > LargestNumber(context) || !tail.Cover(step.extents()) ||
      !tail.Cover(zero.extents()) || !tail.Cover(form.offset.extents()) ||
      !absl::c_all_of(sum.terms, [&](const Term& t) { return tail.Cover(t.factor.extents()); }) ||
      !tail.FitsIn(context.graph.shape(root))) {
    return DeclineNoGrid();
  }
  const Param::Reals steps = step.Expand(tail.extents());
  const Param::Reals zeros = zero.Expand(tail.extents());
  const Param::Reals offsets = form.offset.Expand(tail.extents());
  const auto source = [&](IntSpan numbers) {
    std::vector<double> reals(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      const size_t row = i % steps.size();
      reals[i] = (static_cast<double>(numbers[i]) - zeros[row]) * steps[row] + offsets[row];
    }
    return Tensor::FromReals(ElementType::kF64, {std::ssize(reals)}, reals);
  };
  LOWBIT_ASSIGN_OR_RETURN(OrDeclined<Stairs> found,
                          StairsOfChain(tail, sum.EmptyStairs(tail), source));
  LOWBIT_ASSIGN_OR_DECLINE(const Stairs stairs, std::move(found));
  return ReplaceByStairs(context, std::move(patch), node, sum, stairs);
}

absl::StatusOr<Outcome> OfSeveralSources(const RuleContext& context, NodeId node,
                                         const Chain& chain, const Chain& tail) {
  Patch patch(context.graph);
  OrDeclined<LinearForm> linear = Linearize(context, patch, tail.sources()[0]);
  if (std::optional<Pairs> pairs = Pairs::Of(context, chain)) {
    LOWBIT_RETURN_IF_ERROR(pairs->Evaluate());
    const auto* form = std::get_if<LinearForm>(&linear);
    const auto weighed = form != nullptr ? pairs->Weigh(*form) : std::nullopt;
    if (weighed && weighed->first.Largest() <= LargestNumber(context)) {
      return ReplaceByStairs(context, Patch(context.graph), node, weighed->first, weighed->second);
    }
    if (!IsFinn(context)) return pairs->ReplaceByTable(context.graph, node);
  }
  LOWBIT_ASSIGN_OR_DECLINE(const LinearForm form, std::move(linear));
  return OnCommonGrid(context, std::move(patch), node, form, tail);
}

// The chain above `node`, and its part below the root.
std::optional<std::pair<Chain, Chain>> ChainAndTail(const RuleContext& context, NodeId node) {
  const ValueId result = context.graph.output(node);
  const std::optional<Chain> chain = Chain::Above(context, result);
  if (!chain || chain->Root() == result) return std::nullopt;
  const std::optional<Chain> tail = Chain::Above(context, result, chain->Root());
  if (!tail || !tail->FitsIn(context.graph.shape(chain->Root()))) return std::nullopt;
  return std::pair(*chain, *tail);
}

}  // namespace

absl::StatusOr<Outcome> ThresholdInIntegers(const RuleContext& context, NodeId node) {
  if (!ComesFromCodes(context, context.graph.input(node, 0))) return NoMatch{};
  const auto chains = ChainAndTail(context, node);
  if (!chains) {
    return Declined{.code = "grid-not-constant",
                    .reason = "its codes are no fixed function of one value for each element",
                    .hint = "give it a constant scale and zero point, and a known shape"};
  }
  const auto& [chain, tail] = *chains;
  absl::StatusOr<Outcome> outcome = IsInteger(context.graph.element(tail.sources()[0]))
                                        ? OfOneSource(context, node, tail)
                                        : OfSeveralSources(context, node, chain, tail);
  return absl::IsUnimplemented(outcome.status()) ? NoMatch{} : std::move(outcome);
}

absl::StatusOr<Outcome> ThresholdFloats(const RuleContext& context, NodeId node) {
  const Graph& graph = context.graph;
  if (graph.Match<MultiThreshold>(node) != nullptr) return NoMatch{};
  const auto chains = ChainAndTail(context, node);
  if (!chains) return NoMatch{};
  // Failing that, the quantizer alone.
  const std::optional<Chain> chain =
      chains->second.IsMonotone() && graph.element(chains->second.sources()[0]) == ElementType::kF32
          ? chains->second
          : Chain::Above(context, graph.output(node), graph.input(node, 0));
  if (!chain || chain->sources().size() != 1 || !chain->IsMonotone() ||
      graph.element(chain->sources()[0]) != ElementType::kF32) {
    return NoMatch{};
  }
  const auto codes = [&](IntSpan ranks) {
    std::vector<double> reals(ranks.size());
    std::ranges::transform(ranks, reals.begin(), FloatOfRank);
    return chain->Evaluate({Tensor::FromReals(ElementType::kF32, {std::ssize(reals)}, reals)});
  };
  LOWBIT_ASSIGN_OR_RETURN(
      OrDeclined<Stairs> found,
      FindStairs({chain->extents(), 1 - kInfiniteRank, kInfiniteRank - 1}, true, codes));
  LOWBIT_ASSIGN_OR_DECLINE(const Stairs stairs, std::move(found));
  Patch patch(graph);
  LOWBIT_ASSIGN_OR_DECLINE(const ValueId result,
                           AddThresholds(patch, node, chain->sources()[0], stairs));
  patch.Replace(graph.output(node), result);
  return patch;
}

}  // namespace lowbit
