// Attention and rotary embeddings, of ONNX and of ONNX Runtime. Inside, queries, keys and values
// are [batch, heads, tokens, depth], and scores are [batch, heads, queries, keys].
#include <cmath>

#include "lowbit/ir/ops/composite_call.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit {
namespace {

constexpr int kTokenAxis = 2;
constexpr int64_t kMostHeads = 1 << 16;
constexpr Binary kIsAtMost{Binary::Kind::kLessEqual};
constexpr Binary kIsBelow{Binary::Kind::kLess};
constexpr Binary kIsEqual{Binary::Kind::kEqual};

// From [batch, tokens, heads * depth].
ValueId SplitHeads(CompositeCall& c, ValueId x, int64_t heads) {
  const Shape shape = c.builder().shape(x);
  const bool known = shape.rank() == 3 && shape[2].known();
  const Reshape split = {{0, 0, heads, known ? shape[2].value() / heads : -1}};
  c.Require(!known || shape[2].value() % heads == 0, "the last axis of ", ToString(shape),
            " does not split into ", heads, " heads");
  return c.Add(Transpose{{0, 2, 1, 3}}, {c.Add(split, {x})});
}

ValueId MergeHeads(CompositeCall& c, ValueId x) {
  const Shape shape = c.builder().shape(x);
  const bool known = shape.rank() == 4 && shape[1].known() && shape[3].known();
  const Reshape merge = {{0, 0, known ? Product({shape[1], shape[3]}).value() : -1}};
  return c.Add(merge, {c.Add(Transpose{{0, 2, 1, 3}}, {x})});
}

// Each head of keys or values serves a run of neighbouring heads of queries.
ValueId RepeatHeads(CompositeCall& c, ValueId x, int64_t own, int64_t heads) {
  if (own == heads || !c.Require(heads % own == 0 && heads <= kMostHeads, "its ", heads,
                                 " heads of queries cannot share ", own, " heads of keys")) {
    return x;
  }
  Ints sources;
  for (int64_t head = 0; head < heads; ++head) sources.push_back(head / (heads / own));
  return c.Add(Gather{.axis = 1}, {x, c.builder().List(sources)});
}

ValueId AfterCache(CompositeCall& c, ValueId past, ValueId x) {
  return past == kNoValue ? x : c.Add(Concat{kTokenAxis}, {past, x});
}

// A scale of 0 stands for one over the root of the depth.
ValueId ScaledScores(CompositeCall& c, ValueId queries, ValueId keys) {
  Builder& b = c.builder();
  const ValueId scores = c.Add(MatMul{.transpose_b = true}, {queries, keys});
  if (const double scale = c.Real("scale", 0); scale != 0) return c.Times(scores, scale);
  const ValueId depth = c.Extent(queries, -1);
  if (const Tensor* known = b.constant(depth))
    return c.Times(scores, 1 / std::sqrt(known->Real(0)));
  const ValueId root = c.Add(Unary{Unary::Kind::kSqrt}, {b.ConvertTo(depth, ElementType::kF32)});
  return c.Add(kDivide, {scores, b.ConvertTo(root, b.element(scores))});
}

ValueId SoftCapped(CompositeCall& c, ValueId scores) {
  const double cap = c.Real("softcap", 0);
  if (cap <= 0) return scores;
  const ValueId share = c.Add(kDivide, {scores, c.Number(scores, cap)});
  return c.Times(c.Add(Unary{Unary::Kind::kTanh}, {share}), cap);
}

// What scores of the type of `like` gain: 0 where `allowed` holds, and else `penalty`.
ValueId MaskBias(CompositeCall& c, ValueId allowed, ValueId like, double penalty = -HUGE_VAL) {
  return c.Add(Where{}, {allowed, c.Number(like, 0), c.Number(like, penalty)});
}

// One number for each sample, as i64 that broadcasts to scores.
ValueId PerSample(CompositeCall& c, ValueId list) {
  return c.Reshaped(c.builder().ConvertTo(list, ElementType::kI64), {-1, 1, 1, 1});
}

// Lengthens the last axis of a bias to the scalar `keys`.
ValueId PaddedToKeys(CompositeCall& c, ValueId bias, int rank, ValueId keys, double fill) {
  const ValueId missing = c.Reshaped(c.Add(kSubtract, {keys, c.Extent(bias, -1)}), {1});
  const ValueId pads = c.Add(Concat{}, {c.builder().List(Ints(2 * rank - 1, 0)), missing});
  return c.Add(Pad{}, {bias, pads, c.Number(bias, fill)});
}

// Turns the first 2 * `pairs` elements along the last axis of `x`, whose extent is `depth`.
ValueId Rotated(CompositeCall& c, ValueId x, ValueId cos, ValueId sin, int64_t pairs, int64_t depth,
                bool interleaved) {
  c.Require(2 * pairs <= depth, "it rotates ", 2 * pairs, " elements of heads that have ", depth);
  const int64_t end = 2 * pairs;
  const ValueId a = interleaved ? c.Sliced(x, 3, 0, end, 2) : c.Sliced(x, 3, 0, pairs);
  const ValueId b = interleaved ? c.Sliced(x, 3, 1, end, 2) : c.Sliced(x, 3, pairs, end);
  const auto times = [&](ValueId left, ValueId right) { return c.Add(kMultiply, {left, right}); };
  Values parts = {c.Add(kSubtract, {times(a, cos), times(b, sin)}),
                  c.Add(kAdd, {times(b, cos), times(a, sin)})};
  if (interleaved) {
    for (ValueId& part : parts) part = c.Add(Unsqueeze{{4}}, {part});
    parts = {c.Add(Reshape{{0, 0, 0, end}}, {c.Add(Concat{4}, parts)})};
  }
  if (end < depth) parts.push_back(c.Sliced(x, 3, end, depth));
  return parts.size() == 1 ? parts[0] : c.Add(Concat{3}, parts);
}

// The rows of a table of angles for [batch, tokens] positions, the same for all heads. Without
// positions, the table holds those rows already.
ValueId AnglesAt(CompositeCall& c, int port, ValueId positions) {
  c.Rank(port, positions == kNoValue ? 3 : 2, positions == kNoValue ? 3 : 2);
  const ValueId table = c.Input(port);
  return c.Add(Unsqueeze{{1}},
               {positions == kNoValue ? table : c.Add(Gather{}, {table, positions})});
}

// The sines follow the cosines. Data of rank 3 has `heads` heads.
Values RotaryEmbedding(CompositeCall& c, int cos_port, ValueId positions, int64_t heads) {
  const bool merged = c.Rank(0, 3, 4) == 3;
  const int64_t depth = c.Width(0, -1) / (merged ? heads : 1);
  const int64_t pairs = c.Width(cos_port, -1);
  const int64_t asked = c.Int("rotary_embedding_dim", 0);
  c.Require((asked == 0 ? depth : asked) == 2 * pairs, "its ", pairs, " angles do not rotate ",
            asked == 0 ? depth : asked, " elements");
  const ValueId x = merged ? SplitHeads(c, c.Floats(0), heads) : c.Floats(0);
  const ValueId cos = AnglesAt(c, cos_port, positions);
  const ValueId sin = AnglesAt(c, cos_port + 1, positions);
  const ValueId y = Rotated(c, x, cos, sin, pairs, depth, c.Int("interleaved", 0) != 0);
  return {merged ? MergeHeads(c, y) : y};
}

// (x, cos, sin, [positions])
Values StandardRotary(CompositeCall& c) {
  c.Int("num_heads", 0);
  if (c.has(3)) c.Rank(3, 2, 2);
  return RotaryEmbedding(c, 1, c.Maybe(3), c.Rank(0, 3, 4) == 3 ? c.Count("num_heads") : 1);
}

// Positions that count up from one number, for the tokens of `x`.
ValueId CountingFrom(CompositeCall& c, ValueId first, ValueId x, int64_t axis) {
  return c.Add(kAdd, {c.Reshaped(first, {1, 1}), c.Positions(c.Extent(x, axis))});
}

// (x, positions or the first of them, cos, sin)
Values RuntimeRotary(CompositeCall& c) {
  c.Fixed("is_packed_batching", 0);
  c.Require(c.Real("scale", 1) == 1, "its attribute 'scale' is not supported");
  ValueId positions = c.Input(1);
  if (c.Rank(1, 0, 2) < 2) positions = CountingFrom(c, positions, c.Input(0), -2);
  const int64_t heads =
      c.Int("num_heads", 0) != 0 ? c.Count("num_heads") : c.Width(0, -1) / (2 * c.Width(2, -1));
  return RotaryEmbedding(c, 2, positions, std::max<int64_t>(heads, 1));
}

// The sum of all that ONNX's Attention adds to its scores, or kNoValue.
ValueId StandardBias(CompositeCall& c, ValueId queries, ValueId keys) {
  Builder& b = c.builder();
  const ValueId key_count = c.Extent(keys, kTokenAxis);
  const ValueId query_count = c.Extent(queries, kTokenAxis);
  ValueId bias = c.Maybe(3);
  if (b.element(bias) == ElementType::kBool) bias = MaskBias(c, bias, queries);
  if (bias != kNoValue) bias = b.ConvertTo(bias, b.element(queries));
  // From operator set 24, keys beyond the end of the mask are masked.
  if (bias != kNoValue && c.version() >= 24) {
    const int rank = c.Rank(3, 1, 4);
    if (c.ok() && !b.shape(bias)[rank - 1].SameAs(b.shape(keys)[kTokenAxis])) {
      bias = PaddedToKeys(c, bias, rank, key_count, -HUGE_VAL);
    }
  }
  const ValueId columns = c.Positions(key_count);
  const auto allow = [&](Binary compare, ValueId low, ValueId high) {
    bias = c.Plus(MaskBias(c, c.Add(compare, {low, high}), queries), bias);
  };
  ValueId rows = c.Positions(query_count, 1);
  if (c.has(4)) {
    rows = c.Plus(rows, c.Extent(c.Input(4), kTokenAxis));
  } else if (c.has(6)) {
    const ValueId filled = PerSample(c, c.Input(6));
    rows = c.Plus(rows, c.Add(kSubtract, {filled, query_count}));
    allow(kIsBelow, columns, filled);
  }
  if (c.Int("is_causal", 0) != 0) allow(kIsAtMost, columns, rows);
  if (const int64_t left = c.Int("left_window_size", -1); left >= 0) {
    allow(kIsAtMost, c.Add(kSubtract, {rows, columns}), c.Integer(left));
  }
  if (const int64_t right = c.Int("right_window_size", -1); right >= 0) {
    allow(kIsAtMost, c.Add(kSubtract, {columns, rows}), c.Integer(right));
  }
  return bias;
}

// (q, k, v, [mask], [past k], [past v], [filled keys]) -> (y, all k, all v, scores)
Values StandardAttention(CompositeCall& c) {
  Builder& b = c.builder();
  const int rank = c.Rank(0, 3, 4);
  for (const int port : {1, 2}) c.Rank(port, rank, rank);
  c.Require(c.has(4) == c.has(5), "it has only one of past keys and past values");
  const int64_t heads = c.Count("q_num_heads", rank == 3 ? 0 : c.Width(0, 1));
  const int64_t key_heads = c.Count("kv_num_heads", rank == 3 ? 0 : c.Width(1, 1));
  const auto by_head = [&](int port, int64_t count) {
    return rank == 3 ? SplitHeads(c, c.Floats(port), count) : c.Floats(port);
  };
  const ValueId queries = by_head(0, heads);
  const ValueId keys = AfterCache(c, c.Maybe(4), by_head(1, key_heads));
  const ValueId values = AfterCache(c, c.Maybe(5), by_head(2, key_heads));
  // The stages that its last output can show.
  Values stages = {ScaledScores(c, queries, RepeatHeads(c, keys, key_heads, heads))};
  stages.push_back(SoftCapped(c, stages[0]));
  ValueId bias = StandardBias(c, queries, keys);
  stages.push_back(c.Plus(stages[1], bias));

  // A query that may see no key gives zeros. A causal mask alone leaves none such.
  ValueId blind = kNoValue;
  if (c.has(3) || c.has(6) || c.Int("left_window_size", -1) >= 0) {
    const ValueId best = c.Add(Reduce{Reduce::Kind::kMax, Ints{-1}, true}, {bias});
    blind = c.Add(kIsEqual, {best, c.Number(best, -HUGE_VAL)});
  }
  const auto unless_blind = [&](ValueId x) {
    return blind == kNoValue ? x : c.Add(Where{}, {blind, c.Number(x, 0), x});
  };
  const ValueId logits = blind == kNoValue ? stages[2] : c.Plus(stages[1], unless_blind(bias));
  // ONNX's numbers for f32 and f64. Softmax computes in no less than f32 anyway.
  const int64_t precision = c.Int("softmax_precision", 1);
  c.Require(precision == 1 || precision == 11 || BitWidth(b.element(logits)) == 16,
            "its softmax_precision is narrower than its data");
  const ValueId shares = c.Add(Softmax{}, {logits});
  stages.push_back(unless_blind(shares));
  const ValueId y =
      unless_blind(c.Add(MatMul{}, {shares, RepeatHeads(c, values, key_heads, heads)}));
  return {rank == 3 ? MergeHeads(c, y) : y, keys, values,
          Optional(stages, c.Int("qk_matmul_output_mode", 0))};
}

// Which keys ONNX Runtime's mask at `port` allows. A list holds where each sample's keys end, and
// then perhaps where they start.
ValueId KeysAllowed(CompositeCall& c, int port, ValueId keys) {
  Builder& b = c.builder();
  const int rank = c.Rank(port, 1, 3);
  const ValueId mask = c.Input(port);
  if (rank > 1) {
    const ValueId spread = c.Add(Unsqueeze{rank == 2 ? Ints{1, 2} : Ints{1}}, {mask});
    return c.Add(kIsBelow, {c.Number(mask, 0), spread});
  }
  const ValueId batch = c.Extent(keys, 0);
  const ValueId zeros = c.Add(Broadcast{}, {c.Number(mask, 0), c.Reshaped(batch, {1})});
  const ValueId bounds = c.Add(Concat{}, {mask, zeros});
  const ValueId samples = c.Positions(batch);
  const ValueId ends = PerSample(c, c.Add(Gather{}, {bounds, samples}));
  const ValueId starts = PerSample(c, c.Add(Gather{}, {bounds, c.Plus(samples, batch)}));
  const ValueId columns = c.Positions(c.Extent(keys, kTokenAxis));
  return b.Add(Binary{Binary::Kind::kAnd},
               {c.Add(kIsBelow, {columns, ends}), c.Add(kIsAtMost, {starts, columns})});
}

// What ONNX Runtime's Attention and MultiHeadAttention share. Gives (y, all k, all v).
Values Attend(CompositeCall& c, ValueSpan qkv, ValueSpan past, int mask_port, ValueId bias) {
  const ValueId keys = AfterCache(c, past[0], qkv[1]);
  const ValueId values = AfterCache(c, past[1], qkv[2]);
  const double penalty = c.Real("mask_filter_value", -10000);
  ValueId mask =
      c.has(mask_port) ? MaskBias(c, KeysAllowed(c, mask_port, keys), keys, penalty) : kNoValue;
  if (c.Int("unidirectional", 0) != 0) {
    const ValueId count = c.Extent(qkv[0], kTokenAxis);
    const ValueId earlier = past[0] == kNoValue ? kNoValue : c.Extent(past[0], kTokenAxis);
    const ValueId seen = c.Add(kIsAtMost, {c.Positions(c.Extent(keys, kTokenAxis)),
                                           c.Plus(c.Positions(count, 1), earlier)});
    // A lone query sees all keys, also those of another sequence.
    const ValueId allowed =
        c.Add(Binary{Binary::Kind::kOr}, {seen, c.Add(kIsEqual, {count, c.Integer(1)})});
    mask = c.Plus(MaskBias(c, allowed, keys), mask);
  }
  const ValueId scores = c.Plus(c.Plus(ScaledScores(c, qkv[0], keys), mask), bias);
  return {MergeHeads(c, c.Add(MatMul{}, {c.Add(Softmax{}, {scores}), values})), keys, values};
}

// `projected` holds queries, keys and values side by side, and the cache stacks the last two.
Values AttendPacked(CompositeCall& c, ValueId projected, Ints widths, int mask_port, int past_port,
                    ValueId bias) {
  c.Fixed("do_rotary", 0);
  c.Fixed("past_present_share_buffer", 0);
  c.Rank(0, 3, 3);
  if (widths.empty()) widths.assign(3, c.Width(1, 1) / 3);
  Values qkv = c.builder().AddMulti(VariadicSplit{2, 3}, {projected, c.builder().List(widths)});
  for (ValueId& part : qkv) part = SplitHeads(c, part, c.Count("num_heads"));
  Values past(2, kNoValue);
  for (int i = 0; i < 2 && c.has(past_port); ++i) {
    past[i] = c.Add(Gather{}, {c.Input(past_port), c.Integer(i)});
  }
  const Values results = Attend(c, qkv, past, mask_port, bias);
  if (!c.ok() || widths[1] != widths[2]) return {results[0]};
  const Unsqueeze stack = {{0}};
  return {results[0], c.Add(Concat{}, {c.Add(stack, {results[1]}), c.Add(stack, {results[2]})})};
}

// (x, weights, [bias], [mask], [past], [attention bias]) -> (y, present)
Values RuntimeAttention(CompositeCall& c) {
  c.Int("rotary_embedding_dim", 0);  // Only do_rotary uses it.
  const ValueId projected = c.Plus(c.Add(MatMul{}, {c.Floats(0), c.Input(1)}), c.Maybe(2));
  return AttendPacked(c, projected, c.List("qkv_hidden_sizes"), 3, 4, c.Maybe(5));
}

// (x, weights, bias, x scale, weights scale, [mask], [x zero], [weights zero], [past])
Values QuantizedAttention(CompositeCall& c) {
  const ValueId sums = c.Add(MatMul{.type = ElementType::kI32},
                             {c.Input(0), c.Input(1), c.Reshaped(c.Maybe(6), {}), c.Maybe(7)});
  const ValueId scale = c.Add(kMultiply, {c.Reshaped(c.Input(3), {}), c.Input(4)});
  const ValueId reals = c.Add(Dequantize{c.builder().element(c.Floats(2))}, {sums, scale});
  return AttendPacked(c, c.Plus(reals, c.Input(2)), {}, 5, 8, kNoValue);
}

// (q, k, v, [bias], [mask], [attention bias], [past k], [past v]) -> (y, all k, all v)
Values MultiHeadAttention(CompositeCall& c) {
  c.Rank(0, 3, 3);
  const int key_rank = c.Rank(1, 3, 4);
  c.Rank(2, key_rank, key_rank);
  c.Require(c.has(6) == c.has(7), "it has only one of past keys and past values");
  Values qkv;
  int64_t start = 0;
  for (const int port : {0, 1, 2}) {
    ValueId x = c.Floats(port);
    // Keys and values that come in heads have their bias already.
    if (port == 0 || key_rank == 3) {
      if (c.has(3)) {
        const int64_t first = std::exchange(start, start + c.Width(port, -1));
        x = c.Plus(x, c.Sliced(c.Input(3), 0, first, start));
      }
      x = SplitHeads(c, x, c.Count("num_heads"));
    }
    qkv.push_back(x);
  }
  return Attend(c, qkv, {c.Maybe(6), c.Maybe(7)}, 4, c.Maybe(5));
}

// A cache of `length` tokens: in each sample the first `kept` of `past`, then `x`, then zeros.
ValueId UpdatedCache(CompositeCall& c, ValueId past, ValueId x, ValueId kept, ValueId length) {
  const ValueId slots = c.Positions(length);
  const ValueId old = past == kNoValue ? kNoValue : c.Extent(past, kTokenAxis);
  const ValueId sources = c.Add(Where{}, {c.Add(kIsBelow, {slots, kept}), slots,
                                          c.Plus(c.Add(kSubtract, {slots, kept}), old)});
  return c.Add(Gather{kTokenAxis, /*batch_dims=*/1, /*zero_outside=*/true},
               {AfterCache(c, past, x), sources});
}

// A softmax with one more logit for each head, whose share goes to no key.
ValueId SoftmaxWithSink(CompositeCall& c, ValueId scores, ValueId sink) {
  const ValueId rows = c.Add(Concat{}, {c.Add(ShapeOf{0, 3}, {scores}), c.builder().List({1})});
  const ValueId all = c.Add(Concat{3}, {scores, c.Add(Broadcast{}, {sink, rows})});
  return c.Sliced(c.Add(Softmax{}, {all}), 3, 0, -1);
}

Values GroupedOperands(CompositeCall& c, int64_t heads, int64_t key_heads) {
  c.Rank(0, 3, 3);
  if (c.has(1)) {
    return {SplitHeads(c, c.Floats(0), heads), SplitHeads(c, c.Floats(1), key_heads),
            SplitHeads(c, c.Floats(2), key_heads)};
  }
  return c.builder().AddMulti(VariadicSplit{1, 3},
                              {SplitHeads(c, c.Floats(0), heads + 2 * key_heads),
                               c.builder().List({heads, key_heads, key_heads})});
}

// (q, [k], [v], [past k], [past v], last position of each sample, total length, [cos], [sin],
// [positions], [attention bias], [sink]) -> (y, all k, all v). Without k, q holds all three.
Values GroupQueryAttention(CompositeCall& c) {
  Builder& b = c.builder();
  c.Fixed("causal", 1);
  c.Fixed("qk_output", 0);
  c.Fixed("sliding_window_cache", 0);
  c.Real("qk_norm_epsilon", 0);  // Only weights that are not supported use it.
  for (const char* name : {"k_quant_type", "v_quant_type"}) {
    c.Require(c.Text(name, "NONE") == "NONE", "its cache is quantized");
  }
  c.Require(c.has(3) == c.has(4), "it has only one of past keys and past values");
  const int64_t heads = c.Count("num_heads");
  const int64_t key_heads = c.Count("kv_num_heads");
  Values qkv = GroupedOperands(c, heads, key_heads);

  // A first prompt starts at position 0, and may be padded at its end. Other tokens end at `last`.
  const ValueId count = c.Extent(qkv[0], kTokenAxis);
  const ValueId total = c.Reshaped(b.ConvertTo(c.Input(6), ElementType::kI64), {});
  const ValueId is_first = c.Add(kIsEqual, {total, count});
  const ValueId zero = c.Integer(0);
  const ValueId last =
      c.Add(kMaximum, {c.Reshaped(b.ConvertTo(c.Input(5), ElementType::kI64), {-1, 1}), zero});
  const ValueId before = c.Add(kSubtract, {c.Plus(last, c.Integer(1)), count});
  const ValueId kept = c.Add(Where{}, {is_first, zero, c.Add(kMaximum, {before, zero})});
  const ValueId positions = c.Plus(kept, c.Positions(count));

  const bool interleaved = c.Int("rotary_interleaved", 0) != 0;
  for (const int port : {7, 8, 9}) c.Maybe(port);
  if (c.Int("do_rotary", 0) != 0) {
    ValueId turns = positions;
    if (c.has(9)) {
      const ValueId first = c.Sliced(c.Reshaped(c.Input(9), {-1}), 0, 0, 1);
      turns = c.Add(Where{}, {is_first, CountingFrom(c, first, qkv[0], kTokenAxis), c.Input(9)});
    }
    const ValueId cos = AnglesAt(c, 7, turns);
    const ValueId sin = AnglesAt(c, 8, turns);
    const int64_t depth = c.Width(0, -1) / (c.has(1) ? heads : heads + 2 * key_heads);
    for (const int i : {0, 1}) {
      qkv[i] = Rotated(c, qkv[i], cos, sin, c.Width(7, -1), depth, interleaved);
    }
  }
  const ValueId length =
      c.has(3) ? c.Add(kMaximum, {total, c.Extent(c.Input(3), kTokenAxis)}) : total;
  const ValueId keys = UpdatedCache(c, c.Maybe(3), qkv[1], kept, length);
  const ValueId values = UpdatedCache(c, c.Maybe(4), qkv[2], kept, length);

  ValueId scores = SoftCapped(c, ScaledScores(c, qkv[0], RepeatHeads(c, keys, key_heads, heads)));
  if (c.has(10)) scores = c.Plus(scores, PaddedToKeys(c, c.Input(10), c.Rank(10, 4, 4), length, 0));
  const ValueId rows = c.Add(Unsqueeze{{1, 3}}, {c.Add(kMinimum, {positions, last})});
  const ValueId age = c.Add(kSubtract, {rows, c.Positions(length)});
  ValueId allowed = c.Add(kIsAtMost, {zero, age});
  if (const int64_t window = c.Int("local_window_size", -1); window != -1) {
    const ValueId recent = c.Add(kIsBelow, {age, c.Integer(c.Count("local_window_size"))});
    allowed = c.Add(Binary{Binary::Kind::kAnd}, {allowed, recent});
  }
  scores = c.Plus(scores, MaskBias(c, allowed, scores));
  ValueId sink = c.Int("smooth_softmax", 0) == 1 ? c.Number(scores, 0) : kNoValue;
  if (c.has(11)) sink = c.Reshaped(c.Input(11), {heads, 1, 1});
  const ValueId shares =
      sink == kNoValue ? c.Add(Softmax{}, {scores}) : SoftmaxWithSink(c, scores, sink);
  return {MergeHeads(c, c.Add(MatMul{}, {shares, RepeatHeads(c, values, key_heads, heads)})), keys,
          values};
}

}  // namespace

CompositeDefinitions AttentionComposites() {
  return {{"", "Attention", StandardAttention},
          {"", "RotaryEmbedding", StandardRotary},
          {kMicrosoftDomain, "Attention", RuntimeAttention},
          {kMicrosoftDomain, "GroupQueryAttention", GroupQueryAttention},
          {kMicrosoftDomain, "MultiHeadAttention", MultiHeadAttention},
          {kMicrosoftDomain, "QAttention", QuantizedAttention, {{1, 7}}},
          {kMicrosoftDomain, "RotaryEmbedding", RuntimeRotary}};
}

}  // namespace lowbit
