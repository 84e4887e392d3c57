#include "lowbit/tools/api/wording.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "lowbit/ir/formats/printable.h"

namespace lowbit {

std::string AlignColumns(std::vector<TextRow> rows) {
  // A longer cell pushes its own row aside rather than widening all of them.
  constexpr size_t kMaxColumnWidth = 64;
  std::vector<size_t> widths(rows.front().size());
  for (TextRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], std::min(row[i].size(), kMaxColumnWidth));
    }
  }
  std::string text;
  for (const TextRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&text, "%-*s  ", static_cast<int>(widths[i]), row[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string Count(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1000) return absl::StrCat(bytes, " B");
  double amount = static_cast<double>(bytes) / 1000;
  for (const char* unit : {"kB", "MB"}) {
    if (amount < 1000) return absl::StrFormat("%.1f %s", amount, unit);
    amount /= 1000;
  }
  return absl::StrFormat("%.2f GB", amount);
}

absl::string_view ClassLetter(Exactness exactness) {
  if (exactness == Exactness::kExact) return "E";
  return exactness == Exactness::kReal ? "R" : "L";
}

absl::string_view VerdictWord(const Verification& verification) {
  const Verification::Verdict verdict = verification.verdict();
  if (verdict == Verification::Verdict::kPassed) return "passed";
  return verdict == Verification::Verdict::kFailed ? "failed" : "incomplete";
}

std::string LayerTypes(const LayerReport& layer) {
  return absl::StrCat(ToString(layer.input), " x ", ToString(layer.weights), " -> ",
                      ToString(layer.accumulator));
}

std::string LayerWidths(const LayerReport& layer) {
  return layer.cost ? absl::StrCat(layer.cost->input.type, " x ", layer.cost->weights.type) : "";
}

std::string FormatCount(const std::optional<int64_t>& count) {
  if (!count) return "?";
  std::string digits = absl::StrCat(*count);
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3)
    digits.insert(digits.begin() + place, ',');
  return digits;
}

std::string DescribeCost(const Cost& cost) {
  return absl::StrCat(FormatCount(cost.macs), " MACs, ", FormatCount(cost.bit_operations),
                      " bit operations, ", FormatCount(cost.weights), " weights in ",
                      FormatBytes((cost.weight_bits + 7) / 8));
}

std::string WeightStorage(const LayerReport& layer) {
  const auto [group, per_tensor] = *layer.weight_only;
  return absl::StrCat(IsInteger(layer.weights) ? absl::StrCat("int", BitWidth(layer.weights))
                                               : ToString(layer.weights),
                      per_tensor   ? " per tensor"
                      : group == 0 ? " per channel"
                                   : absl::StrCat(" in groups of ", group));
}

std::string LayerOutcome(const LayerReport& layer) {
  if (layer.weight_only) return "weight-only, " + WeightStorage(layer);
  return layer.integer ? "integer" : "float";
}

std::string SumBits(const LayerReport& layer) {
  if (!layer.sums) return "";
  return absl::StrCat(layer.sums->bits, layer.sums->fits ? "" : " (can overflow)");
}

absl::string_view PairSafety(const LayerReport& layer) {
  if (!layer.sums || !layer.sums->pairs_can_saturate) return "";
  return *layer.sums->pairs_can_saturate ? "can saturate" : "safe";
}

std::string DescribeReason(absl::string_view rewrite, const Declined& why) {
  return rewrite.empty() ? why.reason
                         : absl::StrCat(why.reason, " [", rewrite, ": ", why.code, "]");
}

std::vector<RewriteTally> TallyRewrites(const PassLog& log) {
  std::vector<RewriteTally> tallies;
  absl::flat_hash_map<absl::string_view, size_t> slots;
  for (const PassLog::Applied& applied : log.applied) {
    const auto [slot, is_new] = slots.try_emplace(applied.rewrite, tallies.size());
    if (is_new)
      tallies.push_back({.name = applied.rewrite,
                         .bound_in_steps = applied.unit == BoundUnit::kSteps,
                         .error_bound = 0});
    RewriteTally& tally = tallies[slot->second];
    ++tally.count;
    tally.exactness = std::max(tally.exactness, applied.exactness);
    if (applied.exactness != Exactness::kLossy) continue;
    if (tally.error_bound && applied.error_bound) {
      tally.error_bound = std::max(*tally.error_bound, *applied.error_bound);
    } else {
      tally.error_bound.reset();
    }
  }
  return tallies;
}

std::string DescribeLossy(const RewriteTally& tally) {
  return absl::StrCat(tally.name, " changed the function at ", Count(tally.count, "node"), ", ",
                      tally.error_bound ? absl::StrFormat("by at most %.3g%s", *tally.error_bound,
                                                          tally.bound_in_steps ? " steps" : "")
                                        : "with no known bound");
}

}  // namespace lowbit
