#include "lowbit/passes/analysis/accumulator.h"

#include <bit>
#include <cmath>
#include <map>
#include <vector>

#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/narrow_sums.h"
#include "lowbit/kernels/loops.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

constexpr Interval kSixteenBits = {-32768, 32767};

// What the contractions have in common.
struct Form {
  std::optional<Convolution> convolution;
  bool transpose_a = false;
  bool transpose_b = false;

  // The axis of a MatMul's operand that is summed.
  int SummedAxis(bool of_a, int rank) const {
    const bool last = rank == 1 || (of_a ? !transpose_a : transpose_b);
    return rank - (last ? 1 : 2);
  }
};

Form FormOf(const Op& op) {
  if (AccumulatorOf(op) != nullptr) return FormOf(WideForm(op));
  if (const auto* convolution = op.As<Convolution>()) return {.convolution = *convolution};
  if (const auto* fused = op.As<RequantizedConvolution>()) {
    return {.convolution = Convolution{.window = fused->window, .groups = fused->groups}};
  }
  if (const auto* matmul = op.As<MatMul>()) return {{}, matmul->transpose_a, matmul->transpose_b};
  if (const auto* gemm = op.As<Gemm>()) return {{}, gemm->transpose_a, gemm->transpose_b};
  return {};
}

// A constant operand seen as [blocks, length, lanes]. Each lane of a block adds to one sum.
struct Layout {
  int64_t blocks = 1;
  int64_t length = 1;
  int64_t lanes = 1;
  int64_t taps = 1;  // Neighbouring lanes that belong to one output channel of a deconvolution.
};

Layout LayoutOf(const Form& form, bool of_a, IntSpan extents) {
  if (!form.convolution) {
    const int axis = form.SummedAxis(of_a, static_cast<int>(extents.size()));
    return {ElementCount(extents.first(axis)), extents[axis],
            ElementCount(extents.subspan(axis + 1))};
  }
  if (!form.convolution->transposed) return {extents[0], ElementCount(extents.subspan(1)), 1};
  const int64_t groups = form.convolution->groups;
  return {groups, extents[0] / groups, ElementCount(extents.subspan(1)),
          ElementCount(extents.subspan(2))};
}

// Under a stride, only the taps of one phase of a deconvolution meet in an output position.
// Numbers the phases from 0, and returns that of each tap.
std::vector<int64_t> PhasesOf(const Window& window, IntSpan kernel) {
  std::vector<int64_t> phases(ElementCount(kernel));
  std::map<Ints, int64_t> numbers;
  for (size_t tap = 0; tap < phases.size(); ++tap) {
    Ints remainders;
    auto rest = static_cast<int64_t>(tap);
    for (int axis = static_cast<int>(kernel.size()) - 1; axis >= 0; rest /= kernel[axis--]) {
      remainders.push_back(rest % kernel[axis] * window.dilation(axis) % window.stride(axis));
    }
    phases[tap] = numbers.emplace(remainders, numbers.size()).first->second;
  }
  return phases;
}

// Calls visit(lane, weights) on the runs of the next `count` weights that lie within rows of
// `width`. Stops when that returns false.
void VisitRuns(RealReader& reader, int64_t count, int64_t width, auto visit) {
  for (int64_t lane = 0; count > 0;) {
    const absl::Span<const double> weights = reader.Next(std::min(count, width - lane));
    if (!visit(lane, weights)) return;
    count -= std::ssize(weights);
    lane += std::ssize(weights);
    if (lane == width) lane = 0;
  }
}

Interval ZeroHull(const Factor& factor) {
  return factor.zero && factor.zero.size() > 0 ? HullOf(factor.zero) : Interval{};
}

// Where element `index` of an array of `extents` finds its value in one that broadcasts to it.
int64_t BroadcastIndex(int64_t index, IntSpan extents, IntSpan smaller) {
  int64_t result = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= std::min(extents.size(), smaller.size()); ++back) {
    const int64_t extent = extents[extents.size() - back];
    if (smaller[smaller.size() - back] > 1) {
      result += index % extent * stride;
      stride *= extent;
    }
    index /= extent;
  }
  return result;
}

// The sums of a constant operand against one that takes any values in its range.
class WeightedSums {
 public:
  WeightedSums(const Op& op, const Factor& constant, bool of_a, const Factor& other)
      : form_(FormOf(op)),
        extents_(constant.weights.extents()),
        layout_(LayoutOf(form_, of_a, extents_)),
        reader_(constant.weights),
        codes_(other.codes),
        other_zero_(ZeroHull(other)) {
    if (form_.convolution && form_.convolution->transposed) {
      phases_ = PhasesOf(form_.convolution->window, IntSpan(extents_).subspan(2));
    }
    if (form_.convolution && other.zero && other.zero.size() > 1) {
      channel_zeros_ = other.zero.ToReals();
    }
    if (!constant.zero) return;
    zeros_ = constant.zero.ToReals();
    zero_extents_ = constant.zero.extents();
    // The requantized ops give a plain list for the rows of an operand.
    const bool rows = op.As<RequantizedConvolution>() || (of_a && op.As<RequantizedMatMul>());
    if (rows && zero_extents_.size() == 1) zero_extents_.resize(of_a ? 2 : extents_.size(), 1);
  }

  SumRanges Range(absl::Span<const double> bias) {
    SumRanges result;
    const int64_t channels = layout_.lanes / layout_.taps;
    for (int64_t block = 0; block < layout_.blocks; ++block) {
      const std::vector<Interval> parts = ReadBlock(block);
      const Interval zero = OtherZero(block);
      for (int64_t sum = 0; sum < layout_.lanes; ++sum) {
        // The extremes of a sum are convex in the zero point, so its ends decide.
        const Interval range = Hull(SumOf(parts[sum], zero.low), SumOf(parts[sum], zero.high));
        const double start = bias.empty() ? 0 : bias[block * channels + sum / layout_.taps];
        result = {Hull(result.unbiased, range),
                  Hull(result.biased, range + Interval{start, start})};
      }
    }
    return result;
  }

 private:
  // For each sum of the next block, the totals of its negative and of its positive weights.
  std::vector<Interval> ReadBlock(int64_t block) {
    // Short rows are taken several at a time, to fill vectors.
    constexpr int64_t kWideRow = 128;
    const uint64_t fitting = std::min(kWideRow / layout_.lanes, layout_.length / 8);
    const int64_t width = layout_.lanes * static_cast<int64_t>(std::bit_floor(fitting | 1));
    columns_.assign(3 * width, 0);
    double* zeros = columns_.data();
    double* negative = zeros + width;
    double* positive = negative + width;
    for (int64_t lane = 0; lane < layout_.lanes && !zeros_.empty(); ++lane) {
      const int64_t first = block * layout_.length * layout_.lanes + lane;
      zeros[lane] = zeros_[BroadcastIndex(first, extents_, zero_extents_)];
    }
    for (int64_t half = layout_.lanes; half < width; half *= 2)
      std::copy_n(zeros, half, zeros + half);
    VisitRuns(reader_, layout_.length * layout_.lanes, width,
              [=, add = SupportedLoops()->add_by_sign](int64_t lane, absl::Span<const double> run) {
                add(run.data(), zeros + lane, std::ssize(run), negative + lane, positive + lane);
                return true;
              });
    for (int64_t half = width / 2; half >= layout_.lanes; half /= 2) {
      for (double* sums : {negative, positive})
        std::transform(sums, sums + half, sums + half, sums, std::plus<>());
    }
    std::vector<Interval> sums(layout_.lanes);
    for (int64_t lane = 0; lane < layout_.lanes; ++lane) {
      const int64_t tap = layout_.taps == 1 ? 0 : lane % layout_.taps;
      Interval& sum = sums[tap == 0 ? lane : lane - tap + phases_[tap]];
      sum = sum + Interval{negative[lane], positive[lane]};
    }
    return sums;
  }

  // The zero points of the other operand that the sums of `block` meet.
  Interval OtherZero(int64_t block) const {
    if (!form_.convolution || channel_zeros_.empty()) return other_zero_;
    const int64_t groups = form_.convolution->groups;
    const int64_t group = block / (layout_.blocks / groups);
    const double zero = channel_zeros_[group * (std::ssize(channel_zeros_) / groups)];
    return {zero, zero};
  }

  // Padding, and the terms that a partial sum lacks, count as 0.
  Interval SumOf(const Interval& parts, double zero) const {
    const Interval values = Hull(codes_ - Interval{zero, zero}, 0);
    return Interval{parts.low, parts.low} * values + Interval{parts.high, parts.high} * values;
  }

  Form form_;
  Ints extents_;
  Layout layout_;
  RealReader reader_;
  std::vector<int64_t> phases_;
  std::vector<double> zeros_;
  Ints zero_extents_;
  Interval codes_;
  Interval other_zero_;
  std::vector<double> channel_zeros_;
  std::vector<double> columns_;  // Working memory of ReadBlock.
};

Shape ShapeOfFactor(const Factor& factor) {
  return factor.weights ? Shape(factor.weights.extents()) : factor.shape;
}

std::optional<Interval> RangeFromCodes(const Op& op, const Factor& a, const Factor& b) {
  const std::optional<int64_t> length = SumLength(op, ShapeOfFactor(a), ShapeOfFactor(b));
  if (!length) return std::nullopt;
  const Interval term = Hull((a.codes - ZeroHull(a)) * (b.codes - ZeroHull(b)), 0);
  return term * Interval{0, static_cast<double>(*length)};
}

// The operand whose elements are worth reading, if any.
const Factor* WeightsOf(const Op& op, const Factor& a, const Factor& b) {
  if (b.weights) return b.weights.size() > 0 ? &b : nullptr;
  return a.weights && a.weights.size() > 0 && !FormOf(op).convolution ? &a : nullptr;
}

bool AnyPairFits(const Interval& a, const Interval& b) {
  const Interval product = a * b;
  return kSixteenBits.Contains(product + product);
}

// Looks at the first `limit` weights or so.
bool FindSaturatingPair(const Tensor& weights, const Layout& layout, const Interval& codes,
                        int64_t limit) {
  RealReader reader(weights);
  bool found = false;
  for (int64_t block = 0; block < layout.blocks && limit > 0 && !found; ++block) {
    // A deconvolution may run as a convolution, in which all its taps meet.
    std::vector<Interval> extremes(layout.lanes / layout.taps, kNoNumber);
    const auto visit = [&](int64_t lane, absl::Span<const double> run) {
      for (const double weight : run) {
        const double first = weight * codes.low;
        const double last = weight * codes.high;
        const Interval product = {std::min(first, last), std::max(first, last)};
        Interval& earlier = extremes[layout.taps == 1 ? lane : lane / layout.taps];
        found |= !kSixteenBits.Contains(earlier + product);
        earlier = Hull(earlier, product);
        ++lane;
      }
      limit -= std::ssize(run);
      return !found && limit > 0;
    };
    VisitRuns(reader, layout.length * layout.lanes, layout.lanes, visit);
  }
  return found;
}

}  // namespace

std::optional<int64_t> SumLength(const Op& contraction, const Shape& a, const Shape& b) {
  const Form form = FormOf(contraction);
  if (!form.convolution) {
    for (const bool of_a : {true, false}) {
      const Shape& shape = of_a ? a : b;
      if (shape.rank() == 0) continue;
      const Dim& length = shape[form.SummedAxis(of_a, shape.rank())];
      if (length.known()) return length.value();
    }
    return std::nullopt;
  }
  const std::optional<Ints> extents = b.extents();
  if (!extents) return std::nullopt;
  const Layout layout = LayoutOf(form, false, *extents);
  if (!form.convolution->transposed) return layout.length;
  // No phase has more taps than that of the first.
  const std::vector<int64_t> phases =
      PhasesOf(form.convolution->window, IntSpan(*extents).subspan(2));
  return layout.length * std::count(phases.begin(), phases.end(), 0);
}

std::optional<Interval> AccumulatorRange(const Op& contraction, const Factor& a, const Factor& b,
                                         std::optional<Interval> enough) {
  if (enough) {
    const std::optional<Interval> rough = RangeFromCodes(contraction, a, b);
    if (!rough || enough->Contains(*rough)) return rough;
  }
  const std::optional<SumRanges> sums = RangesOfSums(contraction, a, b, Tensor());
  return sums ? std::optional(sums->unbiased) : std::nullopt;
}

std::optional<SumRanges> RangesOfSums(const Op& contraction, const Factor& a, const Factor& b,
                                      const Tensor& bias) {
  if (const Factor* constant = WeightsOf(contraction, a, b)) {
    WeightedSums sums(contraction, *constant, constant == &a, constant == &a ? b : a);
    return sums.Range(bias ? bias.ToReals() : std::vector<double>());
  }
  const std::optional<Interval> sums = RangeFromCodes(contraction, a, b);
  if (!sums) return std::nullopt;
  return SumRanges{*sums, bias && bias.size() > 0 ? *sums + HullOf(bias) : *sums};
}

bool PairsCanSaturate(const Op& contraction, const Factor& a, const Factor& b) {
  const Form form = FormOf(contraction);
  // Padding reads the zero point.
  const Interval a_codes = form.convolution && a.zero ? Hull(a.codes, ZeroHull(a)) : a.codes;
  if (AnyPairFits(a_codes, b.codes)) return false;
  const Factor* constant = WeightsOf(contraction, a, b);
  if (constant == nullptr) {
    return form.convolution || SumLength(contraction, a.shape, b.shape).value_or(2) > 1;
  }
  const Tensor& weights = constant->weights;
  const Interval codes = constant == &a ? b.codes : a_codes;
  const Layout layout = LayoutOf(form, constant == &a, weights.extents());
  // Full-range weights show a pair at once, and narrow ones are cleared by their extremes, which
  // is many times quicker than the full search.
  const int64_t glance = std::max<int64_t>(4096, 16 * layout.lanes);
  if (FindSaturatingPair(weights, layout, codes, glance)) return true;
  if (weights.size() <= glance || AnyPairFits(codes, HullOf(weights))) return false;
  return FindSaturatingPair(weights, layout, codes, weights.size());
}

}  // namespace lowbit
