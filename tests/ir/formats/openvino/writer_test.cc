#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/tests/ir/formats/openvino/files.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/equivalence.h"

namespace lowbit {
namespace {

using testing::HasSubstr;
using testing::Not;

struct Case {
  absl::string_view inputs;
  absl::string_view nodes;  // They define %y.
  absl::string_view xml;    // A part of what is written.
};

std::string GraphOf(const Case& test) {
  return absl::StrCat("graph(", test.inputs, ") {\n", test.nodes, "\nreturn %y }");
}

void ExpectRoundTrips(absl::Span<const Case> cases) {
  const Evaluator evaluator;
  for (const Case& test : cases) {
    SCOPED_TRACE(test.nodes);
    ASSERT_OK_AND_ASSIGN(const Graph graph, ParseGraph(GraphOf(test)));
    ASSERT_OK_AND_ASSIGN(const IrFiles files, WriteIr(Model{graph}));
    EXPECT_THAT(files.xml, HasSubstr(std::string(test.xml)));
    ASSERT_OK_AND_ASSIGN(const Model read, files.Read());
    EXPECT_OK(CheckEquivalent(graph, read.graph, evaluator, {}));
  }
}

TEST(OpenVinoWriterTest, ElementwiseOpsAndReductionsKeepTheirValues) {
  constexpr absl::string_view kX = "%x: f32[2,3,3]";
  ExpectRoundTrips({
      {kX, "%y = round(%x)", "half_to_even"},
      {kX, "%y = reciprocal(%x)", "Divide"},
      {"%x: i32[9]", "%y = divide(%x, i32{-3})", R"(m_pythondiv="false")"},
      {"%x: i32[9]", "%y = modulo(%x, i32{-3})", "FloorMod"},
      {kX, "%y = power(%x, i64{2})", "Power"},
      {kX, "%y = prelu(%x, f32[3]{1, 2, 3})", R"(shape="1,1,3")"},
      {"%x: f32[3]", "%y = prelu(%x, f32[2,1]{1, 2})", "Select"},
      {kX, "%y = clamp(%x, f32{0}, f32{0.5})", R"(min="0" max="0.5")"},
      {kX, "%y = clamp(%x, _, f32{0.5})", "Minimum"},
      {kX, "%y = leaky_relu(%x) {alpha=0.1}", "PReLU"},
      {kX, "%y = hard_sigmoid(%x) {alpha=0.2, beta=0.5}", "HardSigmoid"},
      {kX, "%a = elu(%x) %b = swish(%a) {alpha=2} %c = mish(%b) %y = gelu_tanh(%c)", "TANH"},
      {kX, "%y = reduce_mean(%x)", "ReduceMean"},
      {"%x: bool[2,3]", "%y = reduce_min(%x) {axes=[1]}", "ReduceMin"},
      {"%x: u8[4,30]", "%y = arg_max(%x) {axis=1, last=true}", "TopK"},
      {kX, "%y = log_softmax(%x) {axis=1}", "LogSoftmax"},
      {kX, "%y = mvn(%x) {axes=[1], epsilon=0.5, epsilon_outside_root=true}", "OUTSIDE_SQRT"},
      {kX, "%y = normalize_l2(%x) {axes=[2], epsilon=2, epsilon_is_floor=true}", "NormalizeL2"},
      {kX, "%y = layer_norm(%x, f32[3]{1, 2, 3})", "MVN"},
      {kX, "%y = batch_norm(%x, f32[3]{2}, f32[3]{1}, f32[3]{3}, f32[3]{4})", "BatchNormInference"},
      {kX, "%s = read_state(%x) {variable=v} %y = add(%s, %x) write_state(%y) {variable=v}",
       "Assign"},
      {kX, "%y = identity(%x)", "Convert"},
  });
}

TEST(OpenVinoWriterTest, QuantizersKeepTheirValues) {
  constexpr absl::string_view kX = "%x: f32[2,8]";
  ExpectRoundTrips({
      {kX, "%y = quantize(%x, f32{0.5}, u8{128})", "FakeQuantize"},
      {kX, "%y = quantize(%x, f32{0.5}, u8{127})", "Round"},
      {kX, "%y = quantize(%x, f32[2,1]{0.5, 0.1}, u8{128})", "Clamp"},
      {kX, "%y = quantize(%x, f32{0.5}) {high=15}", "Clamp"},
      {kX, "%y = quantize(%x, f32{0.1}) {rounding=floor}", "Floor"},
      {kX, "%y = quantize(%x, f32{0.001}) {type=f8e5m2}", "f8e5m2"},
      {"%x: u8[8]", "%y = fake_quantize(%x, f32{0}, f32{99}, f32{-128}, f32{127}) {type=i8}",
       R"(destination_type="f32")"},
      {kX, "%y = fake_convert(%x, f32{3}) {via_f16=true}", "FakeConvert"},
      {"%x: u8[2,8]", "%y = dequantize(%x, f32{0.5}, u8{3})", "Subtract"},
      {"%x: i8[4,2]",
       "%y = dequantize(%x, f32[2,2]{1, 2, 3, 4}, i8[2,2]{0, 1, 2, 3}) {block_size=2}",
       R"(shape="2,1,2")"},
  });
}

TEST(OpenVinoWriterTest, QuantizeKeepsItsTiesForEitherParityOfTheZeroPoint) {
  const Tensor ties = Tensor::FromReals(ElementType::kF32, {3}, {0.5, 1.5, 2.5});
  for (const int zero : {2, 3}) {
    ASSERT_OK_AND_ASSIGN(const IrFiles files,
                         WriteIr(absl::StrCat("graph(%x: f32[3]) { %y = quantize(%x, f32{1}, u8{",
                                              zero, "}) return %y }")));
    ASSERT_OK_AND_ASSIGN(const Model read, files.Read());
    ASSERT_OK_AND_ASSIGN(const Tensors codes, Evaluator().Run(read.graph, {ties}));
    EXPECT_EQ(codes[0].ToIntegers(), (Ints{zero, zero + 2, zero + 2}));
  }
}

TEST(OpenVinoWriterTest, EightBitFloatsSaturateAndRoundOnce) {
  ASSERT_OK_AND_ASSIGN(const IrFiles files,
                       WriteIr(GraphOf({"%x: f32[4]", "%y = convert(%x) {type=f8e4m3}"})));
  ASSERT_OK_AND_ASSIGN(const Model read, files.Read());
  // The last two are ties once they are f16.
  const Tensor x = Tensor::FromReals(ElementType::kF32, {4}, {500, -1e9, 1.0626, 1.1874});
  ASSERT_OK_AND_ASSIGN(const Tensors y, Evaluator().Run(read.graph, {x}));
  EXPECT_THAT(y[0].ToReals(), testing::ElementsAre(448, -448, 1.125, 1.125));
}

TEST(OpenVinoWriterTest, MovementKeepsItsValues) {
  constexpr absl::string_view kX = "%x: f32[1,4,2,6]";
  ExpectRoundTrips({
      {kX, "%a = flatten(%x) %b = transpose(%a) %c = squeeze(%b) %y = unsqueeze(%c) {axes=[0]}",
       "Squeeze"},
      {kX, "%y = depth_to_space(%x) {block=2, depth_first=true}", "depth_first"},
      {kX, "%y = space_to_depth(%x) {block=2}", "SpaceToDepth"},
      {kX, "%y = shuffle_channels(%x) {groups=2}", "ShuffleChannels"},
      {kX, "%y = space_to_batch(%x) {block=[1,1,2,2], begin=[0,0,1,0], end=[0,0,1,0]}",
       "SpaceToBatch"},
      {kX, "%y = slice(%x, i64[1]{1}, i64[1]{3}, i64[1]{-1})", "Slice"},
      {kX, "%y = strided_slice(%x, i64[2]{0, 1}, i64[2]{1, 3}) {shrink_axis_mask=[1,0]}",
       "StridedSlice"},
      {kX, "%a, %y = split(%x) {axis=1, count=2}", "num_splits"},
      {"%x: f32[5]", "%a, %b = split(%x) {count=2} %y = concat(%b, %a)", "VariadicSplit"},
      {kX, "%a = broadcast(%x, i64[4]{2, 1, 1, 1}) %y = tile(%a, i64[4]{1, 1, 2, 1})", "Tile"},
      {"%x: f32[3]", "%y = pad(%x, i64[2]{1, -1}, f32[1]{7})", "constant"},
      {"%x: f32[3]", "%y = pad(%x, i64[2]{4, 2}) {mode=wrap}", "Gather"},
      {"%x: f32[5]", "%y = pad(%x, i64[2]{-3, 1}) {mode=reflect}", "constant"},
      {"%x: f32[3,1]", "%y = broadcast(%x, i64[1]{0})", R"(mode="numpy")"},
      {"%x: f32[2,3]", "%y = gather_elements(%x, i64[1,2]{1, 0})", "Pad"},
      {kX, "%y = shape_of(%x) {start=1, end=-1}", "ShapeOf"},
      {"%x: f32[2,2]", "%y = gather_elements(%x, i64[1,2]{1, 0})", "GatherElements"},
      {"%x: f32[2,2]", "%a = gather_nd(%x, i64[1,1]{1}) %y = scatter_nd(%x, i64[1,1]{0}, %a)",
       "ScatterNDUpdate"},
      {kX, "%y = triangle(%x, i64{1}) {upper=false}", "Select"},
  });
}

TEST(OpenVinoWriterTest, LayersKeepTheirValues) {
  constexpr absl::string_view kImage = "%x: f32[1,2,6]";
  constexpr absl::string_view kFiltered = "%x: f32[1,2,5], %w: f32[2,1,2]";
  ExpectRoundTrips({
      {"%a: u8[2,3]", "%y = matmul(%a, i8[3]{1, -2, 3}, u8{7}) {type=i32}", "MatMul"},
      {"%a: i8[2,3]",
       "%y = matmul(%a, u8[2,3]{0, 255, 9, 1, 2, 3}, i8{7}, u8{250}) {type=i32, transpose_b=true}",
       "Clamp"},
      {"%a: u8[1,2,6]",
       "%y = convolution(%a, i8[4,1,2]{-128, 127, 1, 2, 3, 4, 5, 6}, i32[4]{9}, u8{7}) {groups=2, "
       "pads_begin=[1], type=i32}",
       "ReduceSum"},
      {"%a: u8[1,2,6]", "%y = convolution(%a, i8[1,2,1]{1, 2}) {strides=[2], type=i32}", "MaxPool"},
      {"%a: f32[2,3]",
       "%w = dequantize(i8[3,2]{5}, f32[3,1]{1, 2, 3}) %y = gemm(%a, %w, f32[2]{1}) {alpha=2}",
       "Maximum"},
      {"%a: f32[2,3]",
       "%w = dequantize(i8[3,2]{5}, f32{2}, f32{7.5}) %m = matmul(%a, %w) "
       "%y = fake_quantize(%m, f32{-64}, f32{64}, f32{-64}, f32{64})",
       "Maximum"},
      {kFiltered, "%y = convolution(%x, %w, f32[2]{1, 2}) {groups=2, auto_pad=same_lower}",
       "GroupConvolution"},
      {kFiltered, "%y = deconvolution(%x, %w) {groups=2, strides=[2], output_padding=[1]}",
       "GroupConvolutionBackpropData"},
      {kFiltered, "%y = deconvolution(%x, %w) {auto_pad=same_upper}", R"(pads_end="1")"},
      {kFiltered, "%y = deconvolution(%x, %w) {strides=[3], output_extents=[15]}", "Pad"},
      {kImage, "%y = max_pool(%x) {kernel=[2], strides=[3], pads_end=[1], ceil_mode=true}",
       "ceil_torch"},
      {kImage, "%a, %y = max_pool(%x) {kernel=[2], dilations=[2], with_indices=true}", "opset8"},
      {kImage,
       "%y = avg_pool(%x) {kernel=[3], strides=[2], pads_begin=[1], pads_end=[1], ceil_mode=true, "
       "count_padding=true}",
       R"(pads_end="1")"},
      {"%x: f32[1,2,?]",
       "%y = avg_pool(%x) {kernel=[3], strides=[2], pads_begin=[1], ceil_mode=true, "
       "count_padding=true}",
       R"(exclude-pad="true")"},
      {"%x: f32[1,2,2]", "%y = max_pool(%x) {kernel=[3], strides=[2], ceil_mode=true}",
       R"(pads_end="1")"},
      {"%x: f32[1,2,2]",
       "%y = avg_pool(%x) {kernel=[3], strides=[2], ceil_mode=true, count_padding=true}",
       R"(pads_end="1")"},
      {"%x: u8[1,2,6]", "%y = resize(%x) {mode=linear, sizes=[1,2,12]}", "Clamp"},
      {kImage, "%y = resize(%x) {mode=linear, axes=[-1], scales=[1.5]}", "linear_onnx"},
      {kImage, "%y = resize(%x) {nearest=ceil, sizes=[1,2,4]}", R"(mode="sizes")"},
      {"%x: f32[3,1,2], %w: f32[1,8,2], %r: f32[1,8,2], %b: f32[1,16]",
       "%s, %h, %y = lstm(%x, %w, %r, %b) {hidden_size=2}", "LSTMSequence"},
      {"%x: f32[3,1,2], %w: f32[2,6,2], %r: f32[2,6,2], %b: f32[2,12]",
       "%y, %h = gru(%x, %w, %r, %b) {hidden_size=2, direction=bidirectional, "
       "linear_before_reset=true}",
       "GRUSequence"},
  });
}

TEST(OpenVinoWriterTest, BodiesKeepTheirValues) {
  ExpectRoundTrips({
      {"%c: bool, %x: f32[2], %z: f32[2]", R"(%y = if(%c, %x, %z) {
         then=graph(%z: f32[2], %x: f32[2]) { %d = subtract(%z, %x) return %d } captures [2,1],
         else=graph(%x: f32[2]) { return %x } captures [1]})",
       "then_port_map"},
      {"%x: f32[2], %k: f32[2]", R"(%last, %y = loop(i64{3}, _, %x, %k) {
         body=graph(%i: i64, %go: bool, %sum: f32[2], %k: f32[2]) {
           %next = add(%sum, %k)
           %f = convert(%i)
           %part = multiply(%next, %f)
           return %go, %next, %part
         } captures [3]})",
       "current_iteration"},
      {"%x: f32[2]", R"(%y = loop(i64{-1}, _, %x) {
         body=graph(%i: i64, %go: bool, %sum: f32[2]) {
           %next = add(%sum, f32{1})
           %more = less(%i, i64{3})
           return %more, %next
         }})",
       "Loop"},
      {"%s: f32[2], %x: f32[2,3]", R"(%last, %y = scan(%s, %x) {
         input_axes=[1], input_reversed=[1], output_axes=[-1],
         body=graph(%sum: f32[2], %part: f32[2]) { %next = add(%sum, %part) return %next, %next }})",
       "TensorIterator"},
  });
}

TEST(OpenVinoWriterTest, OnnxOpsWithATwinComeBackAsOnnxOps) {
  for (
      const absl::string_view op :
      {R"((%x) {type="Tan", version=13, results=[f32[2,3,4]]})",
       R"((%x) {type="LRN", version=13, attributes=[alpha=0.5, beta=0.25, bias=2.0, size=3], results=[f32[2,3,4]]})"}) {
    ASSERT_OK_AND_ASSIGN(const IrFiles files,
                         WriteIr(GraphOf({"%x: f32[2,3,4]", absl::StrCat("%y = opaque", op)})));
    ASSERT_OK_AND_ASSIGN(const Model read, files.Read());
    EXPECT_THAT(PrintGraph(read.graph), HasSubstr(std::string(op.substr(op.find(") {")))));
  }
}

TEST(OpenVinoWriterTest, NamesTheOpThatItCannotHold) {
  EXPECT_ERROR(
      WriteIr(GraphOf({"%x: f32", R"(%y = opaque(%x) {domain=my, type=Op, results=[f32]})"})),
      "m.xml: node 'y': OpenVINO has no layer that lowbit can write for the ONNX op my.Op");
  EXPECT_ERROR(WriteIr(GraphOf({"%x: f32", "%y = convert(%x) {type=i2}"})), "has no type i2");
  EXPECT_ERROR(WriteIr(GraphOf({"%x: f32[5]", "%y = resize(%x) {scales=[1.1]}"})),
               "keeps the extent");
}

TEST(OpenVinoWriterTest, NamesStayTextAndUnique) {
  constexpr absl::string_view kName = R"("<script>\"&,")";
  ASSERT_OK_AND_ASSIGN(
      const IrFiles files,
      WriteIr(absl::StrReplaceAll(
          R"(graph(%N: f32[2]) { %a = relu(%N) @N %N~2 = abs(%a) @N return %N~2 as b, %N~2 as c })",
          {{"N", kName}})));
  EXPECT_THAT(files.xml, Not(HasSubstr("<script")));
  ASSERT_OK_AND_ASSIGN(const Model read, files.Read());
  const Graph& graph = read.graph;
  EXPECT_EQ(graph.name(graph.output(graph.parameters()[0])), "<script>\"&,");
  EXPECT_EQ(graph.name(graph.results()[0]), "b");
  EXPECT_EQ(graph.name(graph.results()[1]), "c");
}

TEST(OpenVinoWriterTest, EqualConstantsShareTheirBytes) {
  ASSERT_OK_AND_ASSIGN(const IrFiles files,
                       WriteIr("graph() { return f32[2]{1, 2}, f32[2,1]{1, 2}, u8[5000]{7} }"));
  EXPECT_EQ(files.weights.size(), 64 + 5000);
}

}  // namespace
}  // namespace lowbit
