#include <gtest/gtest.h>

#include "absl/strings/str_join.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tests/ir/ops/one_op.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

void ExpectRows(std::initializer_list<Row> rows, std::string (*describe)(const Graph&, NodeId)) {
  for (const Row& row : rows) {
    const absl::StatusOr<Graph> graph = GraphOf(row.inputs, row.body);
    EXPECT_EQ(graph.ok() ? describe(*graph, LastOp(*graph)) : graph.status().ToString(),
              row.expected)
        << row.body;
  }
}

std::string Types(const Graph& graph, NodeId node) {
  return absl::StrJoin(graph.outputs(node), " ", [&](std::string* out, ValueId value) {
    *out += ToString(graph.type(value));
  });
}

std::string Steps(const Graph& graph, NodeId node) {
  const std::optional<Movement> movement = graph.op(node).Move(graph.operands(node));
  if (!movement) return "unknown";
  return absl::StrJoin(movement->steps, " ", [](std::string* out, const MovementStep& step) {
    if (const auto* regroup = std::get_if<Regroup>(&step)) {
      absl::StrAppend(out, regroup->first, "+", regroup->count, ToString(Shape(regroup->dims)));
    } else if (const auto* pick = std::get_if<Pick>(&step)) {
      absl::StrAppend(out, "pick", pick->axis, pick->runs ? "" : "?", pick->fills ? "+fill" : "");
    } else {
      absl::StrAppend(out, "(", absl::StrJoin(std::get<Permute>(step).order, ","), ")");
    }
  });
}

TEST(InferenceTest, Elementwise) {
  ExpectRows(
      {
          {"f32[N,1] f32[3]", "add(%a, %b)", "f32[N,3]"},
          {"?[*] u8[3]", "multiply(%a, %b)", "u8[*]"},
          {"i8[2] i8[]", "less(%a, %b)", "bool[2]"},
          {"f32[2] i32[]", "power(%a, %b)", "f32[2]"},
          {"bool[N,1] f16[] f16[2]", "where(%a, %b, %c)", "f16[N,2]"},
          {"f32[2] f32[1]", "clamp(%a, _, %b)", "f32[2]"},
          {"u8[2,3] f16[3]", "scale_shift(%a, %b)", "f16[2,3]"},
          {"f32[N,5] f32[1,3]", "quantize(%a, %b) {type=i4, block_axis=1, block_size=2}",
           "i4[N,5]"},
          {"u8[2] f32[]", "fake_quantize(%a, %b, %b, %b, %b) {type=i8}", "i8[2]"},
          {"f32[N]", "%y, %s, %z = dynamic_quantize(%a)", "u8[N] f32[] u8[]"},
          {"f32[0]", "read_state(%a) {variable=\"v\", type=f32[?]}", "f32[?]"},
      },
      Types);
}

TEST(InferenceTest, Windows) {
  ExpectRows(
      {
          {"f32[N,1,2,3] f32[5,3,4]", "matmul(%a, %b)", "f32[N,5,2,4]"},
          {"u8[3] i8[4,3]", "matmul(%a, %b) {transpose_b=true, type=i32}", "i32[4]"},
          {"f32[3,2] f32[*] f32[1]", "gemm(%a, %b, %c) {transpose_a=true}", "f32[2,?]"},
          {"f32[N,4,9] f32[6,2,3]", "convolution(%a, %b) {groups=2, dilations=[2], strides=[2]}",
           "f32[N,6,3]"},
          {"f32[1,1,H,W] f32[2,1,3,3]", "convolution(%a, %b) {auto_pad=same_upper, strides=[1,2]}",
           "f32[1,2,H,?]"},
          {"f32[*] f32[2,1,3]", "convolution(%a, %b)", "f32[?,2,?]"},
          {"f32[1,4,3] f32[4,3,3]",
           "deconvolution(%a, %b) {groups=2, strides=[2], pads_begin=[1], output_padding=[1]}",
           "f32[1,6,7]"},
          {"f32[1,1,3] f32[1,1,3]", "deconvolution(%a, %b) {strides=[3], output_extents=[10]}",
           "f32[1,1,10]"},
          {"f32[1,1,3,3] f32[1,1,1,3]",
           "deconvolution(%a, %b) {strides=[2,2], auto_pad=same_upper}", "f32[1,1,5,6]"},
          {"u8[N,2,5]", "%y, %i = max_pool(%a) {kernel=[2], strides=[2], with_indices=true}",
           "u8[N,2,2] i64[N,2,2]"},
          {"f32[1,1,5,2]",
           "avg_pool(%a) {kernel=[2,2], strides=[2,2], pads_end=[0,1], ceil_mode=true}",
           "f32[1,1,3,1]"},
          {"f32[T,B,3] f32[2,8,3] f32[2,8,2]",
           "%y, %h, %k = lstm(%a, %b, %c) {hidden_size=2, direction=bidirectional}",
           "f32[T,2,B,2] f32[2,B,2] f32[2,B,2]"},
      },
      Types);
}

TEST(InferenceTest, Shapes) {
  ExpectRows(
      {
          {"f32[N,3,4]", "reshape(%a) {shape=[-1,12]}", "f32[N,12]"},
          {"f32[?,3,4]", "reshape(%a) {shape=[0,-1]}", "f32[?,12]"},
          {"f32[N,3,4]", "reshape(%a) {shape=[-1,6]}", "f32[?,6]"},
          {"f32[0,3]", "reshape(%a) {shape=[3,0], zero_copies=false}", "f32[3,0]"},
          {"f32[6] i64[2]", "reshape(%a, %b)", "f32[?,?]"},
          {"f32[N,2,3]", "flatten(%a)", "f32[N,6]"},
          {"f32[N,1]", "squeeze(%a)", "f32[*]"},
          {"f32[N]", "unsqueeze(%a, i64[2]{-1,0})", "f32[1,N,1]"},
          {"f32[*]", "transpose(%a) {order=[1,0]}", "f32[?,?]"},
          {"f32[N,8,2,?]", "depth_to_space(%a) {block=2}", "f32[N,2,4,?]"},
          {"f32[N,5]", "slice(%a, i64[2]{0,1}, i64[2]{2147483647,-1})", "f32[N,3]"},
          {"f32[N,5]", "%y, %z = split(%a) {axis=1, count=2}", "f32[N,3] f32[N,2]"},
          {"f32[5]", "%y, %z = variadic_split(%a, i64[2]{-1,0}) {count=2}", "f32[5] f32[0]"},
          {"f32[?,1] f32[N,2]", "concat(%a, %b) {axis=-1}", "f32[N,3]"},
          {"f32[9,4] i64[B,T]", "gather(%a, %b)", "f32[B,T,4]"},
          {"f32[2,9,4] i64[2,3]", "gather(%a, %b) {axis=1, batch_dims=1}", "f32[2,3,4]"},
          {"f32[2,3,4] i64[5,2]", "gather_nd(%a, %b)", "f32[5,4]"},
          {"f32[N,2,3]", "reduce_mean(%a) {axes=[-1], keep_dims=true}", "f32[N,2,1]"},
          {"f32[*]", "reduce_sum(%a)", "f32[]"},
          {"f32[N,3]", "arg_max(%a) {axis=1}", "i64[N]"},
          {"f32[N,10]", "resize(%a, f32[2]{1,0.7})", "f32[N,7]"},
      },
      Types);
}

TEST(InferenceTest, NamesSurviveShapeArithmetic) {
  ExpectRows(
      {
          {"f32[B,T,12]", R"(%s = shape_of(%a)
              %b = gather(%s, i64[]{0})
              %b1 = unsqueeze(%b) {axes=[0]}
              %t = slice(%s, i64[1]{1}, i64[1]{2})
              %new = concat(%b1, %t, i64[2]{-1,4})
              %y = reshape(%a, %new))",
           "f32[B,T,3,4]"},
          {"f32[B,T] f32[1,1]", R"(%s = shape_of(%a) {end=1}
              %all = concat(%s, i64[1]{-1})
              %open = equal(%all, i64[]{-1})
              %new = where(%open, i64[]{1}, %all)
              %y = broadcast(%b, %new))",
           "f32[B,1]"},
          {"f32[T,6]", R"(%s = shape_of(%a)
              %narrow = convert(%s) {type=i32}
              %half = divide(%narrow, i32[2]{1,2})
              %t = gather(%half, i32[]{0})
              %r = range(i32[]{0}, %t, i32[]{1})
              %column = reshape(%r) {shape=[-1,1]}
              %y = broadcast(%column, %half))",
           "i32[T,3]"},
      },
      Types);
}

TEST(InferenceTest, Bodies) {
  ExpectRows(
      {
          {"bool[] f32[2,3] f32[2,4]", R"(if(%a, %b, %c) {then=graph(%p: f32[2,3]) {
              return %p
            } captures [1], else=graph(%p: f32[2,4]) {
              return %p
            } captures [2]})",
           "f32[2,?]"},
          {"i64[] f32[2]",
           R"(%y, %z = loop(%a, _, %b) {body=graph(%i: i64[], %k: bool[], %v: f32[2]) {
              return %k, %v, %v
            }})",
           "f32[2] f32[?,2]"},
          {"f32[2] f32[T,2]",
           R"(%y, %z = scan(%a, %b) {output_axes=[1], body=graph(%s: f32[2], %v: f32[2]) {
              return %s, %v
            }})",
           "f32[2] f32[2,T]"},
      },
      Types);
}

TEST(MovementTest, LeavesUntouchedAxesAloneWhateverTheirExtent) {
  ExpectRows(
      {
          {"f32[?,3,?,?]", "reshape(%a) {shape=[0,0,-1]}", "2+2[?]"},
          {"f32[?,?,6]", "reshape(%a) {shape=[-1,2,3]}", "0+2[?] 1+1[2,3]"},
          {"f32[N,2,3,4,5]", "reshape(%a) {shape=[-1,6,4,1,5]}", "1+2[6] 3+0[1]"},
          {"f32[?,?]", "slice(%a, i64[1]{1}, i64[1]{3}, i64[1]{1})", "pick1?"},
          {"f32[?,?]", "pad(%a, i64[4]{0,-1,1,0})", "pick0?+fill pick1?"},
          {"f32[?,1]", "broadcast(%a, i64[2]{1,3})", "pick1"},
          {"f32[?,3] i64[]", "gather(%a, %b) {axis=1, zero_outside=true}", "pick1?+fill 1+1[]"},
          {"f32[?,3,?]", "resize(%a) {scales=[1,1,2]}", "pick2?"},
          {"f32[1,3,2]", "resize(%a) {mode=linear, scales=[1,1,2]}", "unknown"},
      },
      Steps);
}

TEST(InferenceTest, ErrorsSayWhatIsWrong) {
  const Row rows[] = {
      {"f32[2] f16[2]", "add(%a, %b)", "operand 1 is f16[2]; expected f32"},
      {"bool[2]", "relu(%a)", "expected numbers"},
      {"f32[2] f32[2]", "clamp(%a, %b)", "expected a scalar"},
      {"f32[1] f32[2]", "dequantize(%a, %b)", "broadcasts to [1]"},
      {"f32[1] f32[]", "quantize(%a, %b) {high=256}", "no range of u8 codes"},
      {"f32[1]", "fake_quantize(%a, %a, %a, %a, %a) {levels=1}", "has 1 levels"},
      {"f32[2,3] f32[2,3]", "matmul(%a, %b)", "summed extents 3 and 2 differ"},
      {"u8[2,2] u8[2]", "matmul(%a, %a, %b)", "broadcasts to [2,1]"},
      {"f32[1,3,4] f32[2,2,1]", "convolution(%a, %b)", "the channels differ"},
      {"f32[1,1,2] f32[1,1,3]", "convolution(%a, %b)", "a window of 3 does not fit extent 2"},
      {"f32[1,1,2]", "convolution(%a, %a) {strides=[0]}", "strides holds 0"},
      {"f32[1,1,2]", "max_pool(%a) {kernel=[1], pads_end=[1,1]}", "pads_end has 2 entries"},
      {"f32[6]", "reshape(%a) {shape=[4,-1]}", "cannot reshape [6] to [4,?]"},
      {"f32[6]", "reshape(%a) {shape=[-1,-1]}", "more than once"},
      {"f32[2]", "squeeze(%a) {axes=[0]}", "cannot squeeze axis 0"},
      {"f32[2,2]", "transpose(%a) {order=[1,1]}", "listed twice"},
      {"f32[2]", "slice(%a, i64[1]{0}, i64[1]{1}, _, i64[1]{0})", "is 0"},
      {"f32[2]", "gather(%a, i64[]{2})", "index 2 is outside"},
      {"f32[2]", "pad(%a, i64[2]{-2,-1})", "cannot pad"},
      {"f32[65536]", "tile(%a, i64[1]{281474976710656})", "limit"},
      {"f32[2,2] f32[3,3]", "concat(%a, %b)", "operand 1 is f32[3,3]"},
      {"f32[2]", "resize(%a)", "either scales or sizes"},
      {"f32[2]", "softmax(%a) {axis=1}", "axis 1 is out of range"},
      {"bool[]", "if(%a)", "a body is missing"},
  };
  for (const Row& row : rows) EXPECT_ERROR(GraphOf(row.inputs, row.body), row.expected) << row.body;
}

}  // namespace
}  // namespace lowbit
