#include "lowbit/passes/integer/stairs.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/integer/fixed_point.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

using Step = Stairs::Step;

constexpr int64_t kMostThresholds = int64_t{1} << 22;  // In all rows of one quantizer.
constexpr double kMostTried = 0x1p26;                  // About a second.
constexpr int64_t kTriedAtOnce = 1 << 16;

Declined DeclineManyThresholds() {
  return {.code = "too-many-thresholds",
          .reason = absl::StrCat("its channels would need more than ", kMostThresholds,
                                 " thresholds in all"),
          .hint = "quantize to fewer bits"};
}

absl::StatusOr<OrDeclined<Stairs>> TryEveryNumber(Stairs stairs, CodesOfNumbers codes) {
  const int64_t rows = std::ssize(stairs.rows);
  const int64_t at_once = std::max<int64_t>(kTriedAtOnce / rows, 1);
  int64_t steps = 0;
  for (int64_t first = stairs.low; first <= stairs.high; first += at_once) {
    const int64_t count = std::min(at_once, stairs.high - first + 1);
    Ints numbers(count * rows);
    for (int64_t i = 0; i < count; ++i) std::fill_n(&numbers[i * rows], rows, first + i);
    LOWBIT_ASSIGN_OR_RETURN(const Ints found, codes(numbers));
    for (int64_t i = 0, place = 0; i < count; ++i) {
      for (std::vector<Step>& row : stairs.rows) {
        const int64_t code = found[place++];
        if (!row.empty() && row.back().code == code) continue;
        row.push_back({first + i, code});
        ++steps;
      }
    }
    if (steps > kMostThresholds) return DeclineManyThresholds();
  }
  return stairs;
}

// Halves, in all rows at once, each stretch whose ends have different codes.
absl::StatusOr<OrDeclined<Stairs>> Bisect(Stairs stairs, CodesOfNumbers codes, IntSpan turns) {
  using Stretch = std::pair<Step, Step>;
  const size_t rows = stairs.rows.size();
  std::vector<std::vector<Stretch>> open(rows);
  const auto note = [&](size_t row, const Step& from, const Step& to) {
    if (from.code == to.code) return;
    if (to.at - from.at == 1) return stairs.rows[row].push_back(to);
    open[row].emplace_back(from, to);
  };
  Ints numbers(rows, stairs.low);
  for (const int64_t turn : turns) numbers.push_back(std::max(turn - 1, stairs.low));
  numbers.insert(numbers.end(), turns.begin(), turns.end());
  numbers.insert(numbers.end(), rows, stairs.high);
  LOWBIT_ASSIGN_OR_RETURN(Ints found, codes(numbers));
  for (size_t row = 0; row < rows; ++row) stairs.rows[row] = {{stairs.low, found[row]}};
  for (size_t to = rows; to < numbers.size(); ++to) {
    note(to % rows, {numbers[to - rows], found[to - rows]}, {numbers[to], found[to]});
  }
  const auto shorter = [](const auto& a, const auto& b) { return a.size() < b.size(); };
  while (const size_t most = std::ranges::max_element(open, shorter)->size()) {
    if (most * rows > kMostThresholds) return DeclineManyThresholds();
    const auto stretches = std::exchange(open, std::vector<std::vector<Stretch>>(rows));
    numbers.assign(most * rows, stairs.low);
    for (size_t row = 0; row < rows; ++row) {
      for (size_t place = row; const auto& [from, to] : stretches[row]) {
        numbers[std::exchange(place, place + rows)] = std::midpoint(from.at, to.at);
      }
    }
    LOWBIT_ASSIGN_OR_RETURN(found, codes(numbers));
    for (size_t row = 0; row < rows; ++row) {
      for (size_t place = row; const auto& [from, to] : stretches[row]) {
        // The last bit of a function like tanh need not be monotone.
        const auto [least, greatest] = std::minmax(from.code, to.code);
        const Step middle = {numbers[place], std::clamp(found[place], least, greatest)};
        note(row, from, middle);
        note(row, middle, to);
        place += rows;
      }
    }
  }
  for (std::vector<Step>& row : stairs.rows) std::ranges::sort(row, {}, &Step::at);
  return stairs;
}

// A row that only rises: `first` plus each rise at or below the number.
struct Rises {
  int64_t first = 0;
  std::vector<std::pair<int64_t, int64_t>> rises;  // Where, and by how much.

  auto operator<=>(const Rises&) const = default;
};

// The steps of `row` that go in `direction`, 1 or -1, as rises from 0.
Rises StepsOneWay(const std::vector<Step>& row, int direction) {
  Rises result;
  for (size_t i = 1; i < row.size(); ++i) {
    const int64_t rise = direction * (row[i].code - row[i - 1].code);
    if (rise > 0) result.rises.emplace_back(row[i].at, rise);
  }
  return result;
}

// Some rows, and what stands for the thresholds that are reached always and never.
struct Unit {
  Ints extents;
  std::vector<Rises> rows;
  int64_t always = 0;
  int64_t never = 0;
};

struct ThresholdTable {
  MultiThreshold op;
  Tensor thresholds;
};

// Only the codes that some row gives get a threshold.
OrDeclined<ThresholdTable> TabulateRises(const Unit& unit, ElementType data, ElementType result) {
  Interval codes = kNoNumber;
  int64_t step = 0;
  std::map<Rises, size_t> firsts;
  Param::Reals alike;
  for (const Rises& row : unit.rows) {
    int64_t last = row.first;
    step = std::gcd(step, row.first - unit.rows[0].first);
    for (const auto& [at, rise] : row.rises) {
      last += rise;
      step = std::gcd(step, rise);
    }
    codes = Hull(codes, {static_cast<double>(row.first), static_cast<double>(last)});
    alike.push_back(static_cast<double>(firsts.try_emplace(row, alike.size()).first->second));
  }
  if (step == 0) {  // All codes are the same, but the op needs a threshold.
    step = 1;
    codes = codes + (codes.low < RangeOf(result).high ? Interval{0, 1} : Interval{-1, 0});
  }
  const Param distinct(unit.extents, std::move(alike));
  const MultiThreshold op{result, static_cast<int64_t>(codes.low), step};
  const int64_t count = static_cast<int64_t>(Width(codes)) / step;
  if (count > kMostThresholds / distinct.size() || !RangeOf(ElementType::kI32).Contains(codes) ||
      !RangeOf(ElementType::kI32).Contains(Width(codes))) {
    return DeclineManyThresholds();
  }
  Ints numbers;
  for (const double index : distinct.values()) {
    const Rises& row = unit.rows[static_cast<size_t>(index)];
    const size_t end = numbers.size() + count;
    numbers.insert(numbers.end(), (row.first - op.low) / step, unit.always);
    for (const auto& [at, rise] : row.rises) numbers.insert(numbers.end(), rise / step, at);
    numbers.resize(end, unit.never);
  }
  Ints extents = distinct.extents();
  extents.push_back(count);
  if (IsInteger(data)) {
    const ElementType type = WideTypeFor(static_cast<double>(std::max(-unit.always, unit.never)));
    return ThresholdTable{op, Tensor::FromIntegers(type, extents, numbers)};
  }
  std::vector<double> reals(numbers.size());
  std::ranges::transform(numbers, reals.begin(), FloatOfRank);
  return ThresholdTable{op, Tensor::FromReals(data, extents, reals)};
}

// The rises less the falls.
OrDeclined<ValueId> AddBothWays(Patch& patch, NodeId node, ValueId x, const Stairs& stairs) {
  constexpr ElementType kI32 = ElementType::kI32;
  Values parts;
  Interval codes = kNoNumber;
  for (const int direction : {1, -1}) {
    Unit unit{stairs.extents, {}, stairs.low, stairs.high + 1};
    for (const std::vector<Step>& row : stairs.rows) {
      unit.rows.push_back(StepsOneWay(row, direction));
      if (direction > 0) unit.rows.back().first = row.front().code;
      for (const Step& step : row) codes = Hull(codes, static_cast<double>(step.code));
    }
    LOWBIT_ASSIGN_OR_DECLINE(const ThresholdTable table,
                             TabulateRises(unit, patch.element(x), kI32));
    parts.push_back(patch.Add(table.op, {x, patch.Constant(table.thresholds)}));
  }
  // The Clamp changes nothing, but tells later analyses the range.
  const ValueId net = patch.Add(
      Clamp{},
      {patch.Add(kSubtract, parts), patch.Scalar(kI32, codes.low), patch.Scalar(kI32, codes.high)});
  return patch.AddInPlaceOf(node, Convert{patch.element(patch.graph().output(node))}, {net});
}

}  // namespace

absl::StatusOr<OrDeclined<Stairs>> FindStairs(Stairs stairs, bool monotone, CodesOfNumbers codes,
                                              IntSpan turns) {
  const int64_t rows = ElementCount(stairs.extents);
  if (rows > kMaxParamSize) return DeclineManyThresholds();
  stairs.rows.resize(rows);
  const auto count = static_cast<double>(stairs.high - stairs.low + 1);
  if (monotone && count > 256) return Bisect(std::move(stairs), codes, turns);
  if (count * static_cast<double>(rows) <= kMostTried) {
    return TryEveryNumber(std::move(stairs), codes);
  }
  return Declined{
      .code = "not-monotone",
      .reason = absl::StrCat("the ops before it may both rise and fall, and their ",
                             stairs.high - stairs.low + 1, " possible inputs are too many to try"),
      .hint = "put a quantizer before the activation"};
}

double FloatOfRank(int64_t rank) {
  const float magnitude = std::bit_cast<float>(static_cast<uint32_t>(std::abs(rank)));
  return rank < 0 ? -magnitude : magnitude;
}

OrDeclined<ValueId> AddThresholds(Patch& patch, NodeId node, ValueId x, const Stairs& stairs) {
  Unit unit{stairs.extents, {}, stairs.low, stairs.high + 1};
  Param::Reals signs;
  for (const std::vector<Step>& row : stairs.rows) {
    Rises rising = StepsOneWay(row, 1);
    const Rises falling = StepsOneWay(row, -1);
    const bool falls = !falling.rises.empty();
    if (falls && !rising.rises.empty()) return AddBothWays(patch, node, x, stairs);
    // A row that falls with x rises with -x.
    for (auto fall = falling.rises.rbegin(); fall != falling.rises.rend(); ++fall) {
      rising.rises.emplace_back(1 - fall->first, fall->second);
    }
    rising.first = (falls ? row.back() : row.front()).code;
    unit.rows.push_back(std::move(rising));
    signs.push_back(falls ? -1 : 1);
  }
  const bool real = IsFloat(patch.element(x));
  if (const Param sign(stairs.extents, std::move(signs)); !sign.Is(1)) {
    unit.always = std::min(stairs.low, -stairs.high);
    unit.never = std::max(stairs.high, -stairs.low) + 1;
    const ElementType type = real ? patch.element(x) : WideTypeFor(static_cast<double>(unit.never));
    x = patch.ConvertTo(x, type);
    x = patch.Add(kMultiply, {x, AddParam(patch, sign, type, x)});
  }
  if (real) unit.always = -kInfiniteRank;
  const ElementType result = patch.element(patch.graph().output(node));
  LOWBIT_ASSIGN_OR_DECLINE(const ThresholdTable table,
                           TabulateRises(unit, patch.element(x), result));
  return patch.AddInPlaceOf(node, table.op, {x, patch.Constant(table.thresholds)});
}

}  // namespace lowbit
