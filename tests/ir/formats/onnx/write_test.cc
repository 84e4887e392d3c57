#include <gmock/gmock.h>

#include <random>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/tests/ir/formats/onnx/model_builder.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit::onnx {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kOpenExtent = 5;

// Small numbers of both signs. Floats come in quarters, so that quantizers meet ties.
Tensors SampleInputs(const Graph& graph) {
  std::mt19937 random(1);
  Tensors inputs;
  for (const NodeId node : graph.parameters()) {
    const TensorType& type = graph.type(graph.output(node));
    Ints extents;
    for (const Dim& dim : type.shape.dims())
      extents.push_back(dim.known() ? dim.value() : kOpenExtent);
    std::vector<double> values(ElementCount(extents));
    for (double& value : values) {
      value = (static_cast<double>(random() % 41) - 20) / (IsFloat(type.element) ? 4 : 1);
    }
    inputs.push_back(Tensor::FromReals(type.element, extents, values));
  }
  return inputs;
}

absl::StatusOr<Model> OneOp(const std::string& parameters, const std::string& op, int opset) {
  LOWBIT_ASSIGN_OR_RETURN(
      Graph graph,
      lowbit::ParseGraph(absl::StrCat("graph(", parameters, ") {\n%y = ", op, "\nreturn %y\n}")));
  return Model{std::move(graph), "", {{std::string(kOpsetKey), absl::StrCat(opset)}}};
}

struct Spelling {
  std::string name;
  std::string parameters;
  std::string op;
  int opset;
  std::string nodes;      // Not checked if empty.
  int written_opset = 0;  // If it is raised.
};

void PrintTo(const Spelling& spelling, std::ostream* out) { *out << spelling.op; }

class OnnxSpelling : public testing::TestWithParam<Spelling> {};

TEST_P(OnnxSpelling, ComputesTheSame) {
  const Spelling& spelling = GetParam();
  ASSERT_OK_AND_ASSIGN(const Model model, OneOp(spelling.parameters, spelling.op, spelling.opset));
  ASSERT_OK_AND_ASSIGN(const std::string file, Encode(model));
  if (!spelling.nodes.empty()) {
    EXPECT_EQ(NodeTypes(file), spelling.nodes);
  }
  EXPECT_EQ(ParseModel(file).opsets.at(""), std::max(spelling.opset, spelling.written_opset));
  ASSERT_OK_AND_ASSIGN(const Model again, Decode(file));
  const Tensors inputs = SampleInputs(model.graph);
  ASSERT_OK_AND_ASSIGN(const Tensors before, Evaluator().Run(model.graph, inputs));
  ASSERT_OK_AND_ASSIGN(const Tensors after, Evaluator().Run(again.graph, inputs));
  EXPECT_EQ(before[0].type(), after[0].type());
  EXPECT_EQ(before[0].ToReals(), after[0].ToReals());
}

std::vector<Spelling> QuantizerSpellings() {
  const std::string x = "%x: f32[4,2,8]";
  const std::string q = "%q: i8[4,2,8]";
  return {
      {"quantize", x, "quantize(%x, f32{0.5}, u8{3})", 10, "QuantizeLinear"},
      {"per_axis_raises", x, "quantize(%x, f32[2,1]{0.5, 1}) {type=i8}", 11, "QuantizeLinear", 13},
      {"zero_per_axis", x, "quantize(%x, f32{0.5}, i32[2,1]{1, 2})", 13, "QuantizeLinear"},
      {"narrow", x, "quantize(%x, f32{0.5}) {type=i8, low=-7, high=7}", 13, "QuantizeLinear Clip"},
      {"narrow_16_bits", x, "quantize(%x, f32{0.5}) {type=i16, low=-7}", 21, ""},
      {"zero_first", x, "quantize(%x, f32{0.5}, u8{3}) {zero_first=true}", 13, ""},
      {"floor", x, "quantize(%x, f32{0.5}) {type=i8, rounding=floor}", 13, ""},
      {"int4", x, "quantize(%x, f32{0.5}) {type=i4}", 13, "QuantizeLinear", 21},
      {"half_input", "%x: f16[8]", "quantize(%x, f16{0.5})", 19, "Cast QuantizeLinear"},
      {"dequantize", q, "dequantize(%q, f32[2,1]{0.5, 1}, i8[2,1]{1, 2})", 13, "DequantizeLinear"},
      {"no_axis_yet", q, "dequantize(%q, f32[2,1]{0.5, 1}, i8[2,1]{1, 2})", 11, "Cast Sub Mul"},
      {"real_zero", q, "dequantize(%q, f32{0.5}, f32{0.5})", 13, "Cast Sub Mul"},
      {"two_axes", q, "dequantize(%q, f32[4,2,1]{1, 2, 3, 4, 5, 6, 7, 8})", 13, "Cast Mul"},
      {"accumulator", "%q: i32[4]", "dequantize(%q, f32{0.5})", 13, "Cast Mul"},
      {"to_half", q, "dequantize(%q, f32{0.3}) {type=f16}", 13, "DequantizeLinear Cast"},
      {"fake_quantize", x, "fake_quantize(%x, f32{-2}, f32{2}, f32{-2}, f32{2}) {levels=9}", 13,
       ""},
  };
}

std::vector<Spelling> ContractionSpellings() {
  const std::string matrices = "%a: u8[3,4], %b: i8[4,2]";
  const std::string image = "%x: u8[1,4,?,4], %w: i8[4,2,3,2], %b: i32[4]";
  const std::string window =
      " {groups=2, strides=[2,1], dilations=[1,2], pads_begin=[1,0], pads_end=[2,1], type=i32}";
  return {
      {"integer_matmul", matrices, "matmul(%a, %b, u8{3}, i8[1,2]{1, 2}) {type=i32}", 10,
       "MatMulInteger"},
      {"zero_per_row", matrices, "matmul(%a, %b, u8[3,1]{1, 2, 3}) {type=i32}", 13,
       "Cast Sub Cast MatMul"},
      {"transposed", "%a: u8[3,4], %b: i4[2,4]",
       "matmul(%a, %b, _, i8[2,1]{1, 2}) {transpose_b=true, type=i32}", 21,
       "Transpose Cast MatMulInteger"},
      {"batched_zero", "%a: u8[3,4], %b: i8[5,4,2]", "matmul(%a, %b, _, i8[2]{1, 2}) {type=i32}",
       17, ""},
      {"integer_convolution", image, "convolution(%x, %w, %b, u8{3})" + window, 10,
       "ConvInteger Reshape Add"},
      {"zero_per_channel", image,
       "convolution(%x, %w, %b, u8[4,1,1]{1, 2, 3, 4}, i8[4,1,1,1]{1, 2, 3, 4})" + window, 13, ""},
      {"zero_per_output", image, "convolution(%x, %w, %b, u8{3}, i8[4,1,1,1]{1, 2, 3, 4})" + window,
       13, ""},
      {"output_padding", "%x: u8[1,2,?], %w: i8[2,3,2]",
       "deconvolution(%x, %w) {strides=[3], output_padding=[2], type=i32}", 13, ""},
      {"integer_deconvolution", image, "deconvolution(%x, %w, %b, u8{3})" + window, 13, ""},
      {"wide_convolution", "%x: i16[2,2,6], %w: i16[3,2,3]", "convolution(%x, %w) {type=i64}", 13,
       ""},
      {"signed_by_unsigned", "%a: i8[3,4], %b: u8[4,2]",
       "requantized_matmul(%a, f32{1}, i8{0}, %b, f32{1}, u8{1}, f32{4}, i8{0})", 13, ""},
  };
}

std::vector<Spelling> OtherSpellings() {
  const std::string x = "%x: f32[2,3,4]";
  const std::string indexed = "%x: f32[2,3,9,2], %i: i32[2,5]";
  return {
      {"early_relu", "%x: i32[8]", "relu(%x)", 13, "Max"},
      {"relu", "%x: i8[8]", "relu(%x)", 14, "Relu"},
      {"short_maximum", "%x: i16[8]", "maximum(%x, i16{2})", 13, "Cast Max Cast"},
      {"integer_pool", "%x: i32[1,1,4]", "max_pool(%x) {kernel=[2]}", 13, "Cast MaxPool Cast"},
      {"byte_clamp", "%x: u8[8]", "clamp(%x, u8{2}, u8{9})", 11, "Clip", 12},
      {"early_clamp", x, "clamp(%x, _, f32{2})", 9, "Clip"},
      {"early_pad", x, "pad(%x, i64[6]{0, 1, 0, 0, 0, 2}, f32{2})", 9, "Pad"},
      {"symmetric_pad", x, "pad(%x, i32[6]{0, 1, 0, 0, 0, 2}) {mode=symmetric}", 13,
       "Gather Gather"},
      {"early_slice", x, "slice(%x, i32[1]{1}, i32[1]{3}, i32[1]{2}, i32[1]{1})", 9, "Slice"},
      {"strided_slice", x, "slice(%x, i32[1]{0}, i32[1]{4}, i32[1]{2}, i32[1]{2})", 9, "Slice", 10},
      {"inner_softmax", x, "softmax(%x) {axis=1}", 11, "Softmax", 13},
      {"last_mean", x, "reduce_mean(%x) {axes=[2], keep_dims=true}", 13, "ReduceMean"},
      {"empty_reshape", "%x: f32[0,3]", "reshape(%x) {shape=[0,-1]}", 13, "Reshape", 14},
      {"early_layer_norm", x, "layer_norm(%x, f32[4]{2})", 13,
       "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul"},
      {"square", x, "multiply(%x, %x)", 13, "Mul"},
      {"real_modulo", x, "modulo(%x, f32{-1.5})", 13, ""},
      {"gelu_keeps_the_opset", x, "gelu(%x)", 13, ""},
      {"upsample", x, "resize(%x) {coordinates=asymmetric, nearest=floor, axes=[2], scales=[2]}", 9,
       "Upsample"},
      {"resize", x, "resize(%x) {axes=[2], sizes=[7]}", 11, "Resize"},
      {"gather_outside", indexed, "gather(%x, %i) {axis=2, zero_outside=true}", 13, ""},
      {"batched_gather", indexed, "gather(%x, %i) {axis=2, batch_dims=1, zero_outside=true}", 13,
       ""},
  };
}

std::vector<Spelling> PoolSpellings() {
  const std::string x = "%x: f32[1,2,8]";
  const std::string open = "%x: f32[1,2,?]";
  const std::string image = "%x: f32[1,2,8,7]";
  const std::string mixed = "(%x) {kernel=[1,2], strides=[2,2], ceil_mode=true";
  return {
      {"dilated", x, "max_pool(%x) {kernel=[2], dilations=[2], auto_pad=same_upper}", 13,
       "MaxPool"},
      {"long_pads", x, "max_pool(%x) {kernel=[2], dilations=[3], auto_pad=same_lower}", 13,
       "Pad MaxPool"},
      {"long_byte_pads", "%x: i8[1,2,8]",
       "max_pool(%x) {kernel=[2], pads_end=[1], pads_begin=[2], dilations=[3]}", 13, "Pad MaxPool"},
      {"long_uncounted_pads", x, "avg_pool(%x) {kernel=[2], dilations=[4], auto_pad=same_upper}",
       19, ""},
      {"long_counted_pads", x, "avg_pool(%x) {kernel=[2], pads_end=[2], count_padding=true}", 13,
       "Pad AveragePool"},
      {"computed_pads", open,
       "max_pool(%x) {kernel=[3], strides=[3], dilations=[2], auto_pad=same_lower}", 13, ""},
      {"computed_gaps", open, "avg_pool(%x) {kernel=[2], strides=[6], auto_pad=same_upper}", 13,
       ""},
      {"dropped_window", image, "max_pool" + mixed + "}", 11, "MaxPool"},
      {"dropped_and_overhanging", image, "avg_pool" + mixed + ", count_padding=true}", 11,
       "AveragePool", 22},
  };
}

std::string NameOf(const testing::TestParamInfo<Spelling>& info) { return info.param.name; }

INSTANTIATE_TEST_SUITE_P(Quantizers, OnnxSpelling, testing::ValuesIn(QuantizerSpellings()), NameOf);
INSTANTIATE_TEST_SUITE_P(Contractions, OnnxSpelling, testing::ValuesIn(ContractionSpellings()),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(Pools, OnnxSpelling, testing::ValuesIn(PoolSpellings()), NameOf);
INSTANTIATE_TEST_SUITE_P(Others, OnnxSpelling, testing::ValuesIn(OtherSpellings()), NameOf);

absl::StatusOr<std::string> Rewritten(const std::string& file) {
  LOWBIT_ASSIGN_OR_RETURN(const Model model, Decode(file));
  return Encode(model);
}

std::string SquareX() { return Input("x", kFloat, {2, 2}); }

// A node that only operator set 21 can hold.
std::string NewerNode() {
  return Integers("codes", kInt4, {2}, {0x21}) + Floats("step", {}, {1}) +
         Node("DequantizeLinear", "codes,step", "newer", Domain("com.microsoft")) + Output("newer");
}

TEST(OnnxWrite, UndoesTheReshapeOfAComputedScale) {
  ASSERT_OK_AND_ASSIGN(const std::string file,
                       Rewritten(ModelFile(SquareX() + Input("s", kFloat, {2}) +
                                           Node("QuantizeLinear", "x,s", "y") + Output("y"))));
  EXPECT_EQ(NodeTypes(file), "QuantizeLinear");
}

// A graph that did not come from ONNX, as it is written.
std::string Foreign(const std::string& parameters, const std::string& op) {
  absl::StatusOr<Model> model = OneOp(parameters, op, 0);
  EXPECT_OK(model);
  return model.ok() ? Encode({std::move(model->graph)}).value_or("") : "";
}

TEST(OnnxWrite, MeansAndGlobalPoolsKeepTheirSpelling) {
  const std::string ends = Input("x", kFloat, {1, 2, 3, 3}) + Output("y");
  for (const std::string type : {"GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"}) {
    const std::string axes = type[0] == 'R' ? IntsAttribute("axes", {2, 3}) : "";
    EXPECT_EQ(NodeTypes(Rewritten(ModelFile(ends + Node(type, "x", "y", axes))).value_or("")),
              type);
  }
  const std::string mean = "reduce_mean(%x) {axes=[2,3], keep_dims=true}";
  EXPECT_EQ(NodeTypes(Foreign("%x: f32[?,2,3,3]", mean)), "GlobalAveragePool");
  EXPECT_EQ(NodeTypes(Foreign("%x: f32[1,2,?,3]", mean)), "ReduceMean");
}

TEST(OnnxWrite, SpellsOutPadsThatRuntimesWouldGetWrong) {
  EXPECT_THAT(
      Foreign("%x: f32[1,1,5]", "max_pool(%x) {kernel=[2], dilations=[2], auto_pad=same_upper}"),
      testing::Not(HasSubstr("auto_pad")));
  EXPECT_THAT(Foreign("%x: f32[1,1,8]", "max_pool(%x) {kernel=[1], strides=[2], ceil_mode=true}"),
              testing::Not(HasSubstr("ceil_mode")));
}

TEST(OnnxWrite, ABackwardSliceDoesNotEndAtTheLargestInteger) {
  ASSERT_OK_AND_ASSIGN(
      const Model model,
      Decode(Foreign("%x: f32[5]",
                     "slice(%x, i64[1]{3}, i64[1]{2147483647}, i64[1]{0}, i64[1]{-1})")));
  EXPECT_THAT(PrintGraph(model.graph), HasSubstr("2147483646"));
}

TEST(OnnxWrite, MicroscaledWeightsStayPackedBehindTables) {
  const std::string file = Foreign("", "dequantize(f4e2m1[3]{0.5, -6, 3}, f8e8m0[3]{4, 0.5, 1})");
  ASSERT_OK_AND_ASSIGN(const Model model, Decode(file));
  const std::string text = PrintGraph(model.graph);
  EXPECT_THAT(text, HasSubstr("u4[3]{1, 15, 5}"));
  EXPECT_THAT(text, HasSubstr("u8[3]{129, 126, 127}"));
  ASSERT_OK_AND_ASSIGN(const Tensors outputs, Evaluator().Run(model.graph, {}));
  EXPECT_THAT(outputs[0].ToReals(), ElementsAre(2, -3, 3));
}

TEST(OnnxWrite, KeepsWhatItDoesNotKnow) {
  const std::string type_attribute = Attribute("type", 13, Text(14, Text(1, Number(1, kInt8))));
  const std::string sequence = Text(2, Text(4, Text(1, Text(1, Number(1, kFloat)))));
  const std::string body = Node("Neg", "x", "inner") + Output("inner");
  ASSERT_OK_AND_ASSIGN(
      const std::string file,
      Rewritten(ModelFile(
          SquareX() + Text(11, Text(1, "list") + sequence + Text(3, "input doc")) +
              Node("Custom", "list,,x", "a,,b",
                   Domain("test") + Text(3, "node") + Text(6, "node doc") + Pair(9, "k", "v") +
                       type_attribute + IntsAttribute("empty", {}) + GraphAttribute("body", body)) +
              Declare("a", kInt8, {-1}) + Output("b") + Text(2, "graph") + Text(10, "graph doc"),
          13,
          Text(8, Text(1, "test") + Number(2, 4)) + Text(2, "maker") + Pair(14, "labels", "cat"))));
  const GraphProto graph = MainGraph(file);
  const NodeProto node = ParseNode(graph.nodes.at(0));
  EXPECT_EQ(node.name, "node");
  EXPECT_THAT(node.inputs, ElementsAre("list", "", "x"));
  EXPECT_THAT(node.outputs, ElementsAre("a", "", "b"));
  EXPECT_EQ(node.metadata, (Metadata{{"onnx:doc", "node doc"}, {"k", "v"}}));
  ASSERT_EQ(node.attributes.size(), 3);
  EXPECT_THAT(ParseNode(onnx::ParseGraph(node.attributes[2].bytes).nodes.at(0)).inputs,
              ElementsAre("x"));
  EXPECT_EQ(ParseValueInfo(graph.value_infos.at(0)).type,
            (TensorType{ElementType::kI8, {Dim::Named("N")}}));
  EXPECT_EQ(graph.name, "graph");
  EXPECT_EQ(ParseModel(file).opsets.at("test"), 4);
  for (const std::string& bytes :
       {type_attribute, sequence, Text(3, "input doc"), Text(10, "graph doc"), Text(2, "maker"),
        Pair(14, "labels", "cat")}) {
    EXPECT_THAT(file, HasSubstr(bytes));
  }
  EXPECT_EQ(Rewritten(file).value_or(""), file);
}

TEST(OnnxWrite, WritesASharedConstantOnce) {
  const auto branch = [](const std::string& name, const std::string& type) {
    return GraphAttribute(name, Node(type, "x,w", "r") + Output("r"));
  };
  ASSERT_OK_AND_ASSIGN(
      const std::string file,
      Rewritten(ModelFile(
          SquareX() + Input("c", kBoolean, {}) + Floats("w", {2}, {1, 2}) +
          Node("If", "c", "a", branch("then_branch", "Add") + branch("else_branch", "Sub")) +
          Node("Mul", "a,w", "y") + Output("y"))));
  EXPECT_EQ(MainGraph(file).initializers.size(), 1);
  EXPECT_OK(Decode(file));
}

TEST(OnnxWrite, OutputsKeepTheirNames) {
  ASSERT_OK_AND_ASSIGN(Graph graph, lowbit::ParseGraph(R"(graph(%x: f32[2]) {
    %a = relu(%x) @same
    %b = negate(%a) @same
    return %b as "a", %b as "c", %x as "d", %x, f32{1} as "e"
  })"));
  ASSERT_OK_AND_ASSIGN(const std::string file, Encode({std::move(graph)}));
  EXPECT_EQ(NodeTypes(file), "Relu Neg Identity Identity");
  const GraphProto written = MainGraph(file);
  std::vector<absl::string_view> names;
  for (const Bytes output : written.outputs) names.push_back(ParseValueInfo(output).name);
  EXPECT_THAT(names, ElementsAre("a", "c", "d", "x", "e"));
  EXPECT_NE(ParseNode(written.nodes[0]).name, ParseNode(written.nodes[1]).name);
  EXPECT_OK(Decode(file));
}

TEST(OnnxWrite, RaisesOpaqueNodesToo) {
  ASSERT_OK_AND_ASSIGN(
      const Model model,
      Decode(ModelFile(SquareX() + Node("ReduceL1", "x", "y", IntsAttribute("axes", {1})) +
                       Output("y") + NewerNode())));
  ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeOnnx(model, ""));
  EXPECT_THAT(encoded.notes, ElementsAre(HasSubstr("from 13 to 21 for DequantizeLinear")));
  const std::string file = encoded.files[0].ToString();
  const NodeProto node = ParseNode(MainGraph(file).nodes.at(0));
  EXPECT_EQ(node.inputs.size(), 2);
  EXPECT_TRUE(node.attributes.empty());
}

TEST(OnnxWrite, RefusesToRaiseAnOpWhoseMeaningChanged) {
  EXPECT_ERROR(
      Rewritten(ModelFile(
          SquareX() + Node("GroupNormalization", "x,x,x", "y") + Output("y") + NewerNode(), 18)),
      "cannot convert this GroupNormalization");
}

TEST(OnnxWrite, NamesStateThatItCannotHold) {
  ASSERT_OK_AND_ASSIGN(const Model model,
                       OneOp("%x: f32[2]", R"(read_state(%x) {variable="cache"})", 13));
  EXPECT_ERROR(Encode(model), "variable 'cache'");
}

TEST(OnnxWrite, PutsOneBarrierBetweenTwoGridsHoweverOftenItIsWritten) {
  ASSERT_OK_AND_ASSIGN(Graph graph, lowbit::ParseGraph(R"(graph(%q: u8[4]) {
    %x = dequantize(%q, f32{0.5})
    %same = quantize(%x, f32{0.5})
    %other = quantize(%x, f32{0.3})
    return %same, %other })"));
  ASSERT_OK_AND_ASSIGN(const std::string file, Encode(Model{std::move(graph)}));
  EXPECT_EQ(NodeTypes(file), "DequantizeLinear QuantizeLinear Max QuantizeLinear");
  ASSERT_OK_AND_ASSIGN(const Model again, Decode(file));
  ASSERT_OK_AND_ASSIGN(const std::string second, Encode(again));
  EXPECT_EQ(NodeTypes(second), NodeTypes(file));
}

TEST(OnnxWrite, KeepsAQuantizerFromMovingAboveAnOutput) {
  ASSERT_OK_AND_ASSIGN(Graph graph, lowbit::ParseGraph(R"(graph(%x: f32[2,3]) {
    %t = transpose(%x)
    %r = reshape(%t) {shape=[6]}
    %q = quantize(%r, f32{0.5})
    return %t, %q })"));
  ASSERT_OK_AND_ASSIGN(const std::string file, Encode(Model{std::move(graph)}));
  EXPECT_EQ(NodeTypes(file), "Transpose Reshape Max QuantizeLinear");
}

TEST(OnnxWrite, WritesEqualConstantsOnce) {
  const auto size_with = [](int second) {
    const absl::StatusOr<Graph> graph = lowbit::ParseGraph(
        absl::StrCat("graph(%x: f32[2000]) { %a = constant f32[2000]{1} %b = constant f32[2000]{",
                     second, "} %s = add(%x, %a) %y = multiply(%s, %b) return %y }"));
    return Encode(Model{graph.value_or(Graph())}).value_or("").size();
  };
  EXPECT_THAT(size_with(1), testing::AllOf(testing::Gt(8000), testing::Lt(9000)));
  EXPECT_GT(size_with(2), 16000);
}

TEST(OnnxWrite, NotesOpenVinoOps) {
  ASSERT_OK_AND_ASSIGN(
      const Model model,
      OneOp("%x: f32[2]",
            R"(opaque(%x) {domain="org.openvinotoolkit", type="GRN", version=8, results=[f32[2]]})",
            13));
  ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeOnnx(model, ""));
  EXPECT_THAT(encoded.notes, ElementsAre(HasSubstr("GRN")));
  EXPECT_THAT(encoded.files[0].ToString(), HasSubstr("opset8"));
}

}  // namespace
}  // namespace lowbit::onnx
