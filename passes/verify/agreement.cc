// End-to-end measures, and the sums and the text of a verification.
#include "lowbit/passes/verify/agreement.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/verify/comparison.h"

namespace lowbit {
namespace {

constexpr size_t kMostLines = 8;

// The number of classes, if `scores` is [batch, classes], with any axes of extent 1 after them, or
// [batch, positions, classes].
int64_t ClassCount(const Tensor& scores) {
  Ints extents = scores.extents();
  while (extents.size() > 2 && extents.back() == 1) extents.pop_back();
  return extents.empty() || extents.size() > 3 ? 0 : extents.back();
}

void AddTo(TensorCheck& sum, const TensorCheck& check) {
  sum.elements += check.elements;
  sum.ties += check.ties;
  sum.allowed += check.allowed;
  sum.failures += check.failures;
  if (check.kind != TensorCheck::Kind::kCodes) return;
  sum.largest_difference = std::max(sum.largest_difference, check.largest_difference);
}

std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Headline(const Verification& verification) {
  static constexpr absl::string_view kVerdicts[] = {"passed", "FAILED", "incomplete"};
  const TensorCheck total = verification.total();
  return absl::StrCat(
      "Verification ", kVerdicts[static_cast<int>(verification.verdict())], ": ",
      Counted(std::ssize(verification.tensors), "tensor"), " on ",
      Counted(verification.samples, "sample"), ", ", Counted(total.elements, "element"), ", ",
      Counted(total.ties, "tie"), ", ",
      total.allowed > 0 ? absl::StrCat(total.allowed, " within allowed bounds, ") : "",
      Counted(total.failures, "failure"), "\n");
}

std::string ToString(const Divergence& divergence) {
  std::string text = absl::StrCat("First divergence: ", divergence.tensor);
  if (!divergence.candidate_tensor.empty() && divergence.candidate_tensor != divergence.tensor) {
    absl::StrAppend(&text, " (", divergence.candidate_tensor, " in the second graph)");
  }
  if (divergence.layer != divergence.tensor)
    absl::StrAppend(&text, ", of layer ", divergence.layer);
  if (divergence.mismatch.empty()) {
    absl::StrAppendFormat(
        &text, "\n  sample %d, element [%s]: expected %.9g, found %.9g, tolerance %.3g\n",
        divergence.sample, absl::StrJoin(divergence.element, ","), divergence.expected,
        divergence.actual, divergence.tolerance);
  } else {
    absl::StrAppend(&text, "\n  ", divergence.mismatch, "\n");
  }
  if (divergence.rewrites.empty()) return text;
  return absl::StrCat(text, "  rewritten by ", absl::StrJoin(divergence.rewrites, ", "), "\n");
}

void AppendList(std::string& text, absl::string_view title, const std::vector<std::string>& lines) {
  if (!lines.empty()) absl::StrAppend(&text, title, ":\n");
  for (size_t i = 0; i < lines.size() && i < kMostLines; ++i) {
    absl::StrAppend(&text, "  ", lines[i], "\n");
  }
  if (lines.size() > kMostLines) {
    absl::StrAppend(&text, "  and ", lines.size() - kMostLines, " more\n");
  }
}

}  // namespace

bool Agreement::Add(const Tensor& reference, const Tensor& candidate) {
  if (!HoldsNumbers(reference) || !HoldsNumbers(candidate)) return false;
  if (reference.extents() != candidate.extents()) return false;
  seen_ = true;
  double size = 0;
  double largest = 0;
  const std::vector<double> a = reference.ToReals();
  const std::vector<double> b = candidate.ToReals();
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i])) {
      signal_ += a[i] * a[i];
      size = std::max(size, std::abs(a[i]));
    }
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    const double difference = std::isnan(a[i] - b[i]) ? kInfinity : std::abs(a[i] - b[i]);
    noise_ += difference * difference;
    largest = std::max(largest, difference);
  }
  largest_difference_ = std::max(largest_difference_, largest);
  const int64_t classes = ClassCount(reference);
  for (int64_t first = 0; classes > 1 && first < std::ssize(a); first += classes) {
    const auto best = [&](const std::vector<double>& scores) {
      const auto row = scores.begin() + first;
      return std::max_element(row, row + classes) - row;
    };
    ++rows_;
    same_class_ += best(a) == best(b) ? 1 : 0;
  }
  return largest <= NoiseShare(reference, candidate) * size;
}

void Evidence::Add(const Traced& traced) {
  const Tensor& tensor = traced.approx.value;
  // A constant or a shape is the same for any data, so one look at it tells all.
  if (!traced.known || traced.approx.fixed || !HoldsNumbers(tensor)) level_ = Level::kVaried;
  if (level_ == Level::kVaried || tensor.size() == 0) return;
  const Interval hull = HullOf(tensor);
  level_ = std::max(level_, hull == kNoNumber ? Level::kNan : Level::kConstant);
  if (hull == kNoNumber) return;
  if (!first_) {
    first_ = tensor;
    alone_varies_ = tensor.size() == 1 || hull.low < hull.high;
    return;
  }
  alone_varies_ = false;
  const bool same_size = first_.extents() == tensor.extents();
  if (same_size ? first_.ToReals() != tensor.ToReals() : HullOf(first_) != hull) {
    level_ = Level::kVaried;
  }
}

OutputAgreement Agreement::Sum(const std::string& name) const {
  OutputAgreement result = {name, noise_ == 0 ? kInfinity : 10 * std::log10(signal_ / noise_),
                            largest_difference_};
  if (rows_ > 0) result.top1 = static_cast<double>(same_class_) / static_cast<double>(rows_);
  return result;
}

std::string ToString(const OutputAgreement& output) {
  if (output.largest_difference == 0) return absl::StrCat(output.name, ": identical");
  std::string text = absl::StrFormat("%s: SQNR %.1f dB, largest difference %.3g", output.name,
                                     output.sqnr_db, output.largest_difference);
  if (output.top1) absl::StrAppendFormat(&text, ", top-1 agreement %.4g%%", 100 * *output.top1);
  return text;
}

Verification::Verdict Verification::verdict() const {
  if (divergence) return Verdict::kFailed;
  return unchecked.empty() ? Verdict::kPassed : Verdict::kIncomplete;
}

std::vector<TensorCheck> Verification::layers() const {
  std::vector<TensorCheck> sums;
  absl::flat_hash_map<absl::string_view, size_t> positions;
  for (const TensorCheck& check : tensors) {
    const auto [position, added] = positions.try_emplace(check.layer, sums.size());
    if (added) sums.push_back({.name = check.layer, .layer = check.layer});
    AddTo(sums[position->second], check);
  }
  return sums;
}

TensorCheck Verification::total() const {
  TensorCheck sum;
  for (const TensorCheck& check : tensors) AddTo(sum, check);
  return sum;
}

std::string ToString(const Verification& verification) {
  std::string text = Headline(verification);
  if (verification.divergence) text += ToString(*verification.divergence);
  std::vector<std::string> lines;
  for (const OutputAgreement& output : verification.outputs) lines.push_back(ToString(output));
  AppendList(text, "End to end", lines);
  lines.clear();
  for (const PassLog::Applied& lossy : verification.lossy) {
    if (!lossy.error_bound) continue;
    lines.push_back(
        absl::StrFormat("%s at %s: %.3g", lossy.rewrite, lossy.node, *lossy.error_bound));
  }
  AppendList(text, "Granted the bounds of lossy rewrites", lines);
  if (!verification.unpaired.empty() && !verification.divergence) {
    absl::StrAppend(&text, "Checked only through what follows: ",
                    Counted(std::ssize(verification.unpaired), "quantizer"),
                    " with no counterpart, such as ", verification.unpaired.front(), "\n");
  }
  AppendList(text, "Paired by position, since the names differ", verification.renamed);
  AppendList(text, "Not checked", verification.unchecked);
  return text;
}

}  // namespace lowbit
