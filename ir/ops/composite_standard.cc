// Standard ONNX ops that no rewrite needs to tell apart, and so need no op of their own.
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/ops/composite_call.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/reshaping.h"

namespace lowbit {
namespace {

// An operand of an Einsum, with one label for each axis. An ellipsis has labels that are no
// letters.
struct Term {
  ValueId value;
  std::string labels;

  int64_t AxisOf(char label) const { return static_cast<int64_t>(labels.find(label)); }
  bool Has(char label) const { return absl::StrContains(labels, label); }
};

// Ellipses are aligned at their ends, as broadcasting has it.
std::string EllipsisLabels(int count) {
  std::string labels;
  for (; count > 0; --count) labels.push_back(static_cast<char>(count));
  return labels;
}

// `term` with its axes in the order of `labels`, and an extent of 1 for those that it lacks.
ValueId Arranged(CompositeCall& c, const Term& term, absl::string_view labels) {
  Ints order;
  Ints added;
  for (int64_t axis = 0; axis < std::ssize(labels); ++axis) {
    term.Has(labels[axis]) ? order.push_back(term.AxisOf(labels[axis])) : added.push_back(axis);
  }
  const ValueId x = absl::c_is_sorted(order) ? term.value : c.Add(Transpose{order}, {term.value});
  return added.empty() ? x : c.Add(Unsqueeze{added}, {x});
}

// Takes the diagonal where a label repeats, and sums over the labels that are not `needed`.
Term Reduced(CompositeCall& c, const Term& term, absl::string_view needed) {
  const int rank = static_cast<int>(term.labels.size());
  Term result = {term.value};
  Ints summed;
  for (int axis = 0; axis < rank; ++axis) {
    const char label = term.labels[axis];
    const int first = static_cast<int>(term.AxisOf(label));
    if (first != axis) {
      const ValueId count = c.Extent(term.value, axis);
      const ValueId diagonal =
          c.Add(Binary{Binary::Kind::kEqual},
                {c.Positions(count, rank - 1 - first), c.Positions(count, rank - 1 - axis)});
      result.value = c.Add(Where{}, {diagonal, result.value, c.Number(term.value, 0)});
    }
    first == axis&& absl::StrContains(needed, label) ? result.labels.push_back(label)
                                                     : summed.push_back(axis);
  }
  if (!summed.empty()) result.value = c.Add(Reduce{.axes = summed}, {result.value});
  return result;
}

// One MatMul, which broadcasts over all axes but a row of `a`, a column of `b` and the sum.
Term Contracted(CompositeCall& c, const Term& a, const Term& b, absl::string_view needed) {
  std::string rows;
  std::string columns;
  std::string shared;
  std::string summed;
  for (const char label : a.labels) {
    (!b.Has(label) ? rows : absl::StrContains(needed, label) ? shared : summed).push_back(label);
  }
  absl::c_copy_if(b.labels, std::back_inserter(columns), [&](char label) { return !a.Has(label); });
  if (summed.empty()) {
    const std::string all = shared + rows + columns;
    return {c.Add(kMultiply, {Arranged(c, a, all), Arranged(c, b, all)}), all};
  }
  // These stand for a row or a column that the operand lacks.
  if (rows.empty()) rows = "<";
  if (columns.empty()) columns = ">";
  const std::string batch =
      shared + rows.substr(0, rows.size() - 1) + columns.substr(0, columns.size() - 1);
  const auto as_matrices = [&](const Term& term, char kept) {
    const std::string outer =
        std::string(absl::c_find_if(batch, [&](char label) { return term.Has(label); }),
                    batch.end()) +
        kept;
    const ValueId x = Arranged(c, term, outer + summed);
    Reshape merge = {Ints(outer.size(), 0)};
    merge.shape.push_back(-1);
    return summed.size() == 1 ? x : c.Add(merge, {x});
  };
  const ValueId product = c.Add(MatMul{.transpose_b = true},
                                {as_matrices(a, rows.back()), as_matrices(b, columns.back())});
  return Reduced(c, {product, batch + rows.back() + columns.back()}, needed);
}

Values Einsum(CompositeCall& c) {
  const std::string equation = c.Text("equation", "");
  const std::string compact = absl::StrReplaceAll(equation, {{" ", ""}, {"...", "*"}});
  const std::vector<std::string> sides = absl::StrSplit(compact, "->");
  const std::vector<std::string> words = absl::StrSplit(sides[0], ',');
  const auto is_word = [](absl::string_view word) {
    return absl::c_count(word, '*') <= 1 &&
           absl::c_all_of(word, [](char x) { return absl::ascii_isalpha(x) || x == '*'; });
  };
  if (!c.Require(!absl::StrContains(equation, '*') && sides.size() <= 2 &&
                     std::ssize(words) == c.input_count() && absl::c_all_of(words, is_word) &&
                     (sides.size() == 1 || is_word(sides[1])),
                 "'", equation, "' is no equation of ", c.input_count(), " operands")) {
    return {};
  }
  std::vector<Term> terms;
  int widest = 0;
  for (const std::string& word : words) {
    const int port = static_cast<int>(terms.size());
    const bool open = absl::StrContains(word, '*');
    const int named = static_cast<int>(word.size()) - (open ? 1 : 0);
    const int unnamed = c.Rank(port, named, open ? kMaxRank : named) - named;
    widest = std::max(widest, unnamed);
    terms.push_back({c.Input(port), absl::StrReplaceAll(word, {{"*", EllipsisLabels(unnamed)}})});
  }
  // Without an arrow, the result has the ellipsis and then the labels that appear once, sorted.
  std::string result = "*";
  for (char label = 'A'; label <= 'z'; ++label) {
    if (absl::c_count(sides[0], label) == 1) result.push_back(label);
  }
  result =
      absl::StrReplaceAll(sides.size() == 2 ? sides[1] : result, {{"*", EllipsisLabels(widest)}});
  for (const char label : result) {
    c.Require(absl::c_count(result, label) == 1 &&
                  absl::c_any_of(terms, [&](const Term& term) { return term.Has(label); }),
              "the result of '", equation, "' repeats a label, or has one of its own");
  }
  constexpr size_t kMostTerms = 64;
  if (!c.Require(terms.size() <= kMostTerms, "it has more than ", kMostTerms, " operands"))
    return {};
  Term whole = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string later = result;
    for (size_t j = i + 1; j < terms.size(); ++j) later += terms[j].labels;
    const Term a = Reduced(c, whole, later + terms[i].labels);
    whole = Contracted(c, a, Reduced(c, terms[i], later + a.labels), later);
  }
  return {Arranged(c, Reduced(c, whole, result), result)};
}

Values IsInfinite(CompositeCall& c) {
  const Arithmetic f(c.builder(), c.builder().element(c.Floats(0)));
  const ValueId x = f.Widen(c.Input(0));
  // Nothing equals NaN.
  const auto is = [&](const char* attribute, double infinity) {
    return f.Apply(Binary::Kind::kEqual, x, c.Int(attribute, 1) != 0 ? infinity : NAN);
  };
  return {f.Apply(Binary::Kind::kOr, is("detect_positive", HUGE_VAL),
                  is("detect_negative", -HUGE_VAL))};
}

// (indices, depth, the values for off and on)
Values OneHot(CompositeCall& c) {
  Builder& b = c.builder();
  const int rank = c.Rank(0, 0, kMaxRank - 1) + 1;
  const absl::StatusOr<int> axis = NormalizeAxis(c.Int("axis", -1), rank);
  b.Fail(axis.status());
  if (!c.Require(IsNumber(b.element(c.Input(2))), "its values are no numbers")) return {};
  const ValueId depth = c.Reshaped(b.ConvertTo(c.Input(1), ElementType::kI64), {});
  ValueId indices = c.Add(Unsqueeze{{*axis}}, {b.ConvertTo(c.Input(0), ElementType::kI64)});
  if (c.version() >= 11) {
    const ValueId negative = c.Add(Binary{Binary::Kind::kLess}, {indices, c.Integer(0)});
    indices = c.Add(Where{}, {negative, c.Plus(indices, depth), indices});
  }
  const ValueId hot =
      c.Add(Binary{Binary::Kind::kEqual}, {indices, c.Positions(depth, rank - 1 - *axis)});
  return {c.Add(Where{}, {hot, c.Sliced(c.Input(2), 0, 1, 2), c.Sliced(c.Input(2), 0, 0, 1)})};
}

// (x, scale, shift). Before operator set 21, those two have an element for each group.
Values GroupNorm(CompositeCall& c) {
  Builder& b = c.builder();
  c.Fixed("stash_type", 1);
  const int rank = c.Rank(0, 2, kMaxRank);
  const ValueId x = c.Floats(0);
  const auto affine = [&](ValueId y, int trailing) {
    const ValueId scaled = c.Add(kMultiply, {y, AlongAxis(b, c.Input(1), trailing)});
    return c.Plus(scaled, AlongAxis(b, c.Input(2), trailing));
  };
  ValueId y = c.Add(Reshape{{0, c.Count("num_groups"), -1}}, {x});
  y = c.Add(Mvn{.axes = {2}, .epsilon = c.Real("epsilon", 1e-5F)}, {y});
  y = c.Add(Reshape{}, {c.version() < 21 ? affine(y, 1) : y, c.Add(ShapeOf{}, {x})});
  return {c.version() < 21 ? y : affine(y, rank - 2)};
}

}  // namespace

CompositeDefinitions StandardComposites() {
  return {{"", "Einsum", Einsum},
          {"", "GroupNormalization", GroupNorm},
          {"", "IsInf", IsInfinite},
          {"", "OneHot", OneHot}};
}

}  // namespace lowbit
