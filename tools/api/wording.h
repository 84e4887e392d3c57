// Phrases and counts that the text, JSON and HTML reports share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/report.h"

namespace lowbit {

using TextRow = std::vector<std::string>;

// A line for each row, with the cells made printable and padded to columns.
std::string AlignColumns(std::vector<TextRow> rows);

// "1 layer", "2 layers"
std::string Count(int64_t count, absl::string_view noun);

// "512 B", "25.6 MB"
std::string FormatBytes(int64_t bytes);

// "E", "R" or "L"
absl::string_view ClassLetter(Exactness exactness);

// "passed", "failed" or "incomplete"
absl::string_view VerdictWord(const Verification& verification);

// "u8 x i8 -> i32"
std::string LayerTypes(const LayerReport& layer);

// "u4 x ternary": the levels that its operands really have. Empty if they were not worked out.
std::string LayerWidths(const LayerReport& layer);

// "1,234,567", or "?" if it is absent.
std::string FormatCount(const std::optional<int64_t>& count);

// "1,024 MACs, 16,384 bit operations, 64 weights in 32 B"
std::string DescribeCost(const Cost& cost);

// The least width of its accumulator, such as "21". Empty if that is not known.
// "int4 in groups of 32", for a weight-only layer.
std::string WeightStorage(const LayerReport& layer);
// "integer", "float", or "weight-only, " and its storage.
std::string LayerOutcome(const LayerReport& layer);
std::string SumBits(const LayerReport& layer);

// Whether pairs of its products are safe in 16 bits. Empty unless it is u8 x i8.
absl::string_view PairSafety(const LayerReport& layer);

// "the weights are not quantized [lower-matmul: float-weights]"
std::string DescribeReason(absl::string_view rewrite, const Declined& why);

// All the times that one rewrite fired.
struct RewriteTally {
  std::string name;
  Exactness exactness = Exactness::kExact;
  int64_t count = 0;
  bool bound_in_steps = false;
  std::optional<double> error_bound;  // The greatest. Absent unless every one of them has a bound.
};

// In the order in which they first fired.
std::vector<RewriteTally> TallyRewrites(const PassLog& log);

// "round-bias changed the function at 3 nodes, by at most 0.002"
std::string DescribeLossy(const RewriteTally& tally);

}  // namespace lowbit
