#include "lowbit/passes/verify/comparison.h"

#include <cmath>
#include <map>

#include "absl/algorithm/container.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

constexpr int64_t kChunk = 1024;
constexpr double kLooseShare = 1.0 / 16;
constexpr int64_t kManyOneSided = 16;
constexpr int64_t kManyElements = 64;
constexpr int kFewestAlike = 4;

Interval Recoded(const Interval& limits, const Recoding& recoding) {
  return limits * Interval{recoding.scale, recoding.scale} +
         Interval{recoding.offset, recoding.offset};
}

Interval Common(const Interval& a, const Interval& b) {
  return {std::max(a.low, b.low), std::min(a.high, b.high)};
}

// Near the subnormal numbers, as in a dead channel, the error of f32 is no longer relative.
constexpr double kUnderflow = 0x1p-120;

bool Inside(const Interval& limits, double x) { return limits.low < x && x < limits.high; }

// A checkpoint's error bound, computed only for the chunks that ask.
class Tolerance {
 public:
  Tolerance(const Approximation& approx, const Evaluator& evaluator)
      : approx_(approx), evaluator_(evaluator) {}

  absl::Status Load(int64_t first, int64_t count) {
    if (!approx_.absolute) return absl::OkStatus();
    if (!full_) {
      const Array absolute(evaluator_, approx_.absolute);
      LOWBIT_ASSIGN_OR_RETURN(full_, absolute.BroadcastTo(approx_.value.extents()).tensor());
    }
    ReadReals(full_, first, count, chunk_);
    return absl::OkStatus();
  }

  double At(int64_t offset, double value) const {
    const double size = std::isfinite(value) ? std::abs(value) : 0;
    return approx_.relative * size + (chunk_.empty() ? 0 : chunk_[offset]);
  }

 private:
  const Approximation& approx_;
  const Evaluator& evaluator_;
  Tensor full_;
  std::vector<double> chunk_;
};

class Comparer {
 public:
  Comparer(const Checkpoint& a, const Checkpoint& b, const CompareOptions& options,
           const Evaluator& evaluator)
      : a_(a),
        b_(b),
        options_(options),
        limits_(a.of_codes ? Common(Recoded(a.limits(), options.recoding), b.limits())
                           : kAnyNumber),
        a_tolerance_(a.value.approx, evaluator),
        b_tolerance_(b.value.approx, evaluator) {}

  absl::StatusOr<Comparison> Run() {
    const int64_t size = a_.tensor().size();
    for (int64_t first = 0; first < size && result_.failures <= options_.most_failures;
         first += kChunk) {
      LOWBIT_RETURN_IF_ERROR(CompareChunk(first, std::min(kChunk, size - first)));
    }
    // Float error rarely puts the candidate alone at a tie. A fault of half a step does it always.
    if (one_sided_ > std::max(kManyOneSided, size / kManyOneSided) && !options_.grace.half_floats) {
      if (result_.failures == 0) result_.first_failure = first_one_sided_;
      result_.failures += one_sided_;
      result_.rounded -= one_sided_;
    }
    if (options_.correct && !result_.corrected) result_.corrected = b_.tensor();
    result_.spread = std::max(Width(expected_), 0.0);
    const double usual = a_.of_codes ? 1 + options_.grace.steps : 0;
    if (largest_excused_ > usual && result_.failures <= options_.most_failures) {
      const double range = Width(Hull(HullOf(a_.tensor()), 0)) * std::abs(options_.recoding.scale);
      result_.wide = largest_excused_ > kLooseShare * range && range > 0;
      result_.gross = result_.wide && !a_.value.lossy && size >= kManyElements &&
                      excused_ > kLooseShare * range * static_cast<double>(size);
      result_.loose = result_.gross || (result_.wide && !a_.value.lossy && !b_.value.lossy);
      result_.visible =
          largest_excused_ > NoiseShare(a_.tensor(), b_.tensor()) * range && !a_.value.lossy;
    }
    return std::move(result_);
  }

 private:
  double Limited(double value) const {
    return std::min(std::max(value, limits_.low), limits_.high);
  }
  double Expected(double value) const {
    return Limited(value * options_.recoding.scale + options_.recoding.offset);
  }

  absl::Status CompareChunk(int64_t first, int64_t count) {
    ReadReals(a_.tensor(), first, count, a_values_);
    ReadReals(b_.tensor(), first, count, b_values_);
    bool loaded = false;
    for (int64_t i = 0; i < count; ++i) {
      const double expected = Expected(a_values_[i]);
      const double actual = Limited(b_values_[i]);
      expected_ = Hull(expected_, expected);
      result_.unclamped += Inside(limits_, expected) ? 1 : 0;
      if (expected == actual || (std::isnan(expected) && std::isnan(actual))) continue;
      if (!std::exchange(loaded, true)) {
        LOWBIT_RETURN_IF_ERROR(a_tolerance_.Load(first, count));
        LOWBIT_RETURN_IF_ERROR(b_tolerance_.Load(first, count));
      }
      const double own = std::abs(options_.recoding.scale) * a_tolerance_.At(i, a_values_[i]);
      Judge({first + i, expected, actual, own + b_tolerance_.At(i, actual) + kUnderflow}, own);
      if (result_.failures > options_.most_failures) break;
      if (options_.correct) LOWBIT_RETURN_IF_ERROR(Correct(first + i, expected));
    }
    return absl::OkStatus();
  }

  // `own` is the share of the reference in the tolerance.
  void Judge(Comparison::Element element, double own) {
    const double gap = std::abs(element.expected - element.actual);
    const double difference = std::isnan(gap) ? kInfinity : gap;
    const int steps = a_.of_codes ? options_.grace.steps : 0;
    result_.largest_difference = std::max(result_.largest_difference, difference);
    if (difference <= element.tolerance + steps) excused_ += difference;
    if (difference <= element.tolerance && !a_.value.lossy && !b_.value.lossy) {
      ++result_.rounded;
      element.tolerance = own;
      if (a_.of_codes && own == 0 && one_sided_++ == 0) first_one_sided_ = element;
      largest_excused_ = std::max(largest_excused_, difference);
      return;
    }
    element.tolerance += steps;
    if (difference <= element.tolerance) {
      ++result_.allowed;
      largest_excused_ = std::max(largest_excused_, difference);
      return;
    }
    result_.failed_by += difference;
    if (result_.failures++ == 0) result_.first_failure = element;
    if (options_.most_failures > 0 && Interior(element)) ++result_.interior;
    const double middle = limits_.low + limits_.high;
    if (std::abs(element.expected + element.actual - middle) <= 1) ++result_.mirrored;
  }

  bool Interior(const Comparison::Element& element) {
    if (!hulls_) hulls_ = {Recoded(HullOf(a_.tensor()), options_.recoding), HullOf(b_.tensor())};
    return Inside(hulls_->first, element.expected) && Inside(hulls_->second, element.actual);
  }

  absl::Status Correct(int64_t index, double value) {
    Tensor& copy = result_.corrected;
    if (!copy) {
      LOWBIT_ASSIGN_OR_RETURN(copy, Tensor::Allocate(b_.tensor().element(), b_.tensor().extents()));
      b_.tensor().Read(0, copy.size(), copy.mutable_data());
    }
    StoreReal(copy.element(), copy.mutable_data(), index, value);
    return absl::OkStatus();
  }

  const Checkpoint& a_;
  const Checkpoint& b_;
  const CompareOptions& options_;
  Interval limits_;
  Tolerance a_tolerance_;
  Tolerance b_tolerance_;
  std::vector<double> a_values_;
  std::vector<double> b_values_;
  std::optional<std::pair<Interval, Interval>> hulls_;
  Interval expected_ = kNoNumber;
  double excused_ = 0;  // In all.
  double largest_excused_ = 0;
  int64_t one_sided_ = 0;
  Comparison::Element first_one_sided_;
  Comparison result_;
};

// Scale propagation stores values times a power of two.
std::vector<Recoding> RealRecodings(const Tensor& reference, const Tensor& candidate) {
  const auto size = [](const Tensor& tensor) {
    RealReader reader(tensor);
    double total = 0;
    for (const double value : reader.Next()) total += std::abs(value);
    return total;
  };
  const double scale = std::exp2(std::round(std::log2(size(candidate) / size(reference))));
  if (!std::isnormal(scale) || scale == 1) return {{}};
  return {{}, {scale}};
}

// The commonest difference among the first codes that neither checkpoint has clamped.
std::optional<double> UsualOffset(const Checkpoint& reference, const Checkpoint& candidate) {
  RealReader first(reference.tensor());
  RealReader second(candidate.tensor());
  const absl::Span<const double> a = first.Next(kChunk);
  const absl::Span<const double> b = second.Next(kChunk);
  std::map<double, int> counts;
  for (size_t i = 0; i < a.size() && i < b.size(); ++i) {
    if (Inside(reference.limits(), a[i]) && Inside(candidate.limits(), b[i])) ++counts[b[i] - a[i]];
  }
  const auto usual = std::ranges::max_element(counts, {}, [](const auto& c) { return c.second; });
  if (usual == counts.end() || usual->second < kFewestAlike) return std::nullopt;
  return usual->first;
}

}  // namespace

double NoiseShare(const Tensor& a, const Tensor& b) {
  return std::min(256 * std::max(Roundoff(a.element()), Roundoff(b.element())), 0x1p-8);
}

std::vector<Recoding> LikelyRecodings(const Checkpoint& reference, const Checkpoint& candidate) {
  if (!reference.of_codes) return RealRecodings(reference.tensor(), candidate.tensor());
  const Interval a = reference.limits();
  const Interval b = candidate.limits();
  const bool truth = reference.tensor().element() == ElementType::kBool ||
                     candidate.tensor().element() == ElementType::kBool;
  if (truth && Width(a) != Width(b)) return {};
  // A bare rounding has no limits to tell its zero point by.
  if (!std::isfinite(Width(a) + Width(b))) {
    const std::optional<double> usual = UsualOffset(reference, candidate);
    if (usual || a == b) return {{1, usual.value_or(0)}};
    return {};
  }
  std::vector<Recoding> recodings;
  // A table may reach neither end of its type, so its limits do not show that it drops the sign.
  const double to_unsigned = a.low < 0 ? std::exp2(std::ceil(std::log2(-a.low))) : 0;
  for (const Recoding& recoding :
       {Recoding{1, b.high - a.high}, Recoding{1, b.low - a.low}, Recoding{1, 0}, Recoding{1, 128},
        Recoding{1, -128}, Recoding{1, to_unsigned}, Recoding{-1, b.low + a.high},
        Recoding{-1, b.high + a.low}}) {
    if (absl::c_linear_search(recodings, recoding)) continue;
    // Where the limits hardly overlap, anything would agree.
    const double overlap = Width(Common(Recoded(a, recoding), b));
    if (overlap >= 0.75 * std::min(Width(a), Width(b))) recodings.push_back(recoding);
  }
  return recodings;
}

absl::StatusOr<Comparison> Compare(const Checkpoint& reference, const Checkpoint& candidate,
                                   const CompareOptions& options, const Evaluator& evaluator) {
  return Comparer(reference, candidate, options, evaluator).Run();
}

}  // namespace lowbit
