#include <gtest/gtest.h>

#include "absl/strings/numbers.h"
#include "lowbit/ir/patch.h"
#include "lowbit/tests/ir/ops/one_op.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/equivalence.h"

namespace lowbit {
namespace {

std::vector<double> Numbers(absl::string_view text) {
  std::vector<double> numbers;
  for (const absl::string_view word : absl::StrSplit(text, ' ')) {
    EXPECT_TRUE(absl::SimpleAtod(word, &numbers.emplace_back()));
  }
  return numbers;
}

// Compares each op with its decomposition, if it has one. With `a` as its first input, the op
// gives the numbers that its row expects.
void Check(Exactness numerics, absl::string_view a, std::initializer_list<Row> rows) {
  const Evaluator evaluator(KernelRegistry::Standard(), 1);
  for (const Row& row : rows) {
    SCOPED_TRACE(row.body);
    ASSERT_OK_AND_ASSIGN(const Graph graph, GraphOf(row.inputs, row.body));
    Graph decomposed = graph;
    if (graph.op(LastOp(graph)).decomposes()) {
      Patch patch(decomposed);
      ASSERT_OK(patch.Decompose(LastOp(graph)));
      ASSERT_OK(decomposed.Apply(std::move(patch)));
    }
    EquivalenceOptions options = {.numerics = numerics};
    if (!a.empty()) options.inputs["a"] = Numbers(a);
    if (!row.expected.empty()) options.expected["y"] = Numbers(row.expected);
    EXPECT_OK(CheckEquivalent(graph, decomposed, evaluator, options));
  }
}

TEST(ValuesTest, MovementsPickTheRightElements) {
  Check(
      Exactness::kExact, "1 2 3",
      {
          {"u8[3]", "pad(%a, i64[2]{1,-1}, u8[]{9})", "9 1 2"},
          {"u8[3]", "pad(%a, i64[2]{-4,3})", "0 0"},
          {"u8[3]", "pad(%a, i64[2]{2,1}) {mode=edge}", "1 1 1 2 3 3"},
          {"u8[3]", "pad(%a, i64[2]{4,3}) {mode=reflect}", "1 2 3 2 1 2 3 2 1 2"},
          {"u8[3]", "pad(%a, i64[2]{4,2}) {mode=symmetric}", "3 3 2 1 1 2 3 3 2"},
          {"u8[3]", "pad(%a, i64[2]{4,1}) {mode=wrap}", "3 1 2 3 1 2 3 1"},
          {"u8[3]", "tile(%a, i64[1]{2})", "1 2 3 1 2 3"},
          {"u8[3,1]", "broadcast(%a, i64[3]{1,1,2})", "1 1 2 2 3 3"},
          {"u8[3]", "gather(%a, i64[5]{-1,7,0,0,1}) {zero_outside=true}", "3 0 1 1 2"},
          {"u8[3]", "slice(%a, i64[1]{9}, i64[1]{-9223372036854775808}, _, i64[1]{-2})", "3 1"},
          {"u8[3]", "%z, %y = variadic_split(%a, i64[2]{1,-1}) {count=2}", "2 3"},
          {"u8[3]", "resize(%a) {sizes=[5]}", "1 1 2 3 3"},
          {"u8[3]", "resize(%a) {sizes=[5], coordinates=align_corners, nearest=ceil}", "1 2 2 3 3"},
          {"u8[3]", "resize(%a) {scales=[0.7], coordinates=asymmetric, nearest=floor}", "1 2"},
          {"u8[1,?]", "space_to_batch(%a) {block=[1,2], begin=[0,1]}", "0 2 1 3"},
      });
  Check(Exactness::kExact, "0 1 2 3 4 5 6 7",
        {
            {"u8[1,4,?]", "depth_to_space(%a) {block=2}", "0 4 1 5 2 6 3 7"},
            {"u8[1,4,2]", "depth_to_space(%a) {block=2, depth_first=true}", "0 2 1 3 4 6 5 7"},
            {"u8[1,2,4]", "space_to_depth(%a) {block=2}", "0 2 4 6 1 3 5 7"},
            {"u8[?,?]", "shuffle_channels(%a) {axis=0, groups=2}", "0 4 1 5 2 6 3 7"},
            {"u8[4,2]", "batch_to_space(%a) {block=[1,2], end=[0,1]}", "0 4 1 2 6 3"},
            {"u8[2,2,2]",
             "strided_slice(%a, i64[3]{0,0,-1}, i64[3]{0,0,0}) {new_axis_mask=[1], "
             "ellipsis_mask=[0,1], shrink_axis_mask=[0,0,1]}",
             "1 3 5 7"},
            {"u8[?,4]",
             "strided_slice(%a, i64[2]{0,1}, i64[2]{0,3}, i64[2]{-1,1}) {begin_mask=[1], "
             "end_mask=[1]}",
             "5 6 1 2"},
        });
}

TEST(ValuesTest, QuantizersRoundAsTheyAreTold) {
  Check(Exactness::kExact, "-2.5 -0.49999997 0.5 1.5 1.75 nan inf",
        {
            {"f32[7]", "quantize(%a, f32[]{1}, u8[]{1})", "0 1 1 3 3 0 255"},
            {"f32[7]", "quantize(%a, f32[]{1}, u8[]{1}) {zero_first=true}", "0 0 2 2 3 0 255"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i4, rounding=half_away}", "-3 0 1 2 2 -8 7"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i4, rounding=half_toward_zero}",
             "-2 0 0 1 2 -8 7"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i4, rounding=floor}", "-3 -1 0 1 1 -8 7"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i4, rounding=ceil}", "-2 0 1 2 2 -8 7"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i4, rounding=toward_zero}", "-2 0 0 1 1 -8 7"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=f32, low=-3, high=3, rounding=away}",
             "-3 -1 1 2 2 -3 3"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=i32}", "-2 0 0 2 2 -2147483648 2147483647"},
            {"f32[7]", "quantize(%a, f32[]{1}) {type=f8e5m2}", "-2.5 -0.5 0.5 1.5 1.75 nan 57344"},
            {"f32[7]", "fake_quantize(%a, f32[]{0}, f32[]{4}, f32[]{0}, f32[]{8}) {levels=5}",
             "0 0 0 4 4 nan 8"},
        });
  Check(Exactness::kExact, "-1 0 1.55",
        {{"f32[3]", "%y, %s, %z = dynamic_quantize(%a)", "0 100 255"}});
}

TEST(ValuesTest, DecompositionsGiveTheBitsOfKernels) {
  Check(Exactness::kExact, "",
        {
            {"f16[9,3] f16[3] i8[3]", "quantize(%a, %b, %c) {type=i8, low=-127}"},
            {"f64[9,3] f32[9,1]", "quantize(%a, %b) {type=u16}"},
            {"f32[?,5] f32[1,3] u4[1,3]",
             "quantize(%a, %b, %c) {type=u4, block_axis=1, block_size=2}"},
            {"i4[5,?] f16[2,1]", "dequantize(%a, %b) {type=f16, block_size=4}"},
            {"u8[9,3] f32[3] u8[3]", "dequantize(%a, %b, %c)"},
            {"i32[9] f32[] f32[]", "dequantize(%a, %b, %c) {type=f64}"},
            {"f8e4m3[9] f32[]", "dequantize(%a, %b)"},
            {"f32[9,3] f32[3] f32[] f32[9,1] f32[3]", "fake_quantize(%a, %b, %c, %d, %e)"},
            {"f16[9,3] f32[3] f16[3]", "fake_quantize(%a, %b, %b, %b, %c) {levels=2}"},
            {"u8[9,3] f32[3]",
             "fake_quantize(%a, %b, f32[]{200}, f32[]{127}, f32[]{-128}) {type=i8}"},
            {"f16[9,3] f16[3] f16[]", "fake_convert(%a, %b, %c) {storage=f8e5m2}"},
            {"i8[9]", "shift_codes(%a) {offset=127, negate=true}"},
            {"u8[9,3] f16[3] f16[]", "scale_shift(%a, %b, %c)"},
            {"f32[] f32[1] f32[]", "clamp(%a, %b, %c)"},
            {"u8[2,3] i8[4,3] u8[2,1] i8[4,1]",
             "matmul(%a, %b, %c, %d) {transpose_b=true, type=i32}"},
            {"i32[3,2] i32[2,4,3]", "matmul(%a, %b) {transpose_a=true, transpose_b=true}"},
            {"u8[1,2,4] i8[3,2,2] i32[3] u8[2,1] i8[3,1,1]",
             "convolution(%a, %b, %c, %d, %e) {pads_begin=[1], type=i32}"},
            {"u8[1,2,4] i8[2,3,2] u8[] i8[3,1]",
             "deconvolution(%a, %b, _, %c, %d) {strides=[2], type=i32}"},
            {"f32[?,?,?,?]", "flatten(%a) {axis=2}"},
            {"f32[?,4,?,?]", "depth_to_space(%a) {block=2}"},
            {"f32[?,?,?]", "shape_of(%a) {start=1, end=-1}"},
            {"f32[3,3] i64[2]", "strided_slice(%a, %b, i64[2]{0,3}) {shrink_axis_mask=[1]}"},
        });
}

TEST(ValuesTest, FormulasMatchTheirDefinitions) {
  Check(Exactness::kReal, "-1 0.5 2",
        {
            {"f32[3]", "leaky_relu(%a) {alpha=0.1}", "-0.1 0.5 2"},
            {"f32[3]", "elu(%a) {alpha=2}", "-1.26424 0.5 2"},
            {"f32[3]", "hard_sigmoid(%a) {alpha=0.4, beta=0.5}", "0.1 0.7 1"},
            {"f16[3]", "hard_swish(%a)", "-0.33333 0.29167 1.66667"},
            {"f32[3]", "swish(%a)", "-0.26894 0.31123 1.76159"},
            {"f32[3]", "gelu(%a)", "-0.15866 0.34573 1.9545"},
            {"f32[3]", "gelu_tanh(%a)", "-0.15881 0.34571 1.9546"},
            {"f32[3]", "softplus(%a)", "0.31326 0.97408 2.12693"},
            {"f32[3]", "mish(%a)", "-0.3034 0.37525 1.94396"},
            {"f32[3]", "softmax(%a)", "0.03911 0.17529 0.7856"},
            {"f32[3]", "log_softmax(%a)", "-3.24131 -1.74131 -0.24131"},
            {"f32[3]", "mvn(%a) {axes=[0], epsilon=2.5}", "-0.75 0 0.75"},
            {"f32[3]", "mvn(%a) {axes=[0], epsilon=1, epsilon_outside_root=true}",
             "-0.67423 0 0.67423"},
            {"f32[3]", "normalize_l2(%a) {axes=[0], epsilon=1}", "-0.4 0.2 0.8"},
            {"f32[3]", "normalize_l2(%a) {axes=[0], epsilon=16, epsilon_is_floor=true}",
             "-0.25 0.125 0.5"},
            {"f32[?,3]", "layer_norm(%a, f32[3]{1,2,4}, f32[]{1}) {epsilon=2.5}", "0.25 1 4"},
            {"f32[?,3]", "rms_norm(%a, f32[3]{1,2,4}) {epsilon=2.25}", "-0.5 0.5 4"},
            {"f32[1,1,3]", "instance_norm(%a, f32[1]{4}, f32[1]{1}) {epsilon=2.5}", "-2 1 4"},
            {"f32[1,1,3]", "batch_norm(%a, f32[1]{4}, f32[1]{1}, f32[1]{2}, f32[1]{3}) {epsilon=1}",
             "-5 -2 1"},
            {"f32[1,3]", "gemm(%a, %a, f32[]{1}) {transpose_b=true, alpha=2, beta=3}", "13.5"},
        });
  Check(Exactness::kExact, "3 5 1 9",
        {
            {"u8[2,2]",
             "requantized_matmul(%a, f32[2]{1,2}, u8[2]{1,0}, i8[2,1]{2,-1}, f32[]{1}, i8[]{0}, "
             "f32[]{2}, u8[]{10})",
             "10 3"},
            {"u8[1,1,4]",
             "requantized_convolution(%a, f32[]{1}, u8[]{1}, i8[2,1,4]{1,1,1,1,2,2,2,3}, "
             "f32[2]{1,2}, "
             "i8[2]{0,2}, f32[]{2}, i8[]{0}, i32[2]{2,-9})",
             "8 -1"},
        });
}

}  // namespace
}  // namespace lowbit
