#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/passes/targets/target.h"
#include "lowbit/tests/ir/formats/openvino/files.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using testing::HasSubstr;

// Its layers are out of order, and its constant is f16{2} at an odd offset.
constexpr absl::string_view kXml = R"(<?xml version="1.0"?>
<net name="net" version="11">
<layers>
<layer id="9" name="end" type="Result" version="opset1"><input><port id="0"/></input></layer>
<layer id="3" name="scale" type="Multiply" version="opset1">
  <input><port id="0"><dim>-1</dim><dim>3</dim></port><port id="1"/></input>
  <output><port id="2" precision="FP32" names="y,y\,2"><dim>-1</dim><dim>3</dim></port></output>
</layer>
<layer id="0" name="x" type="Parameter" version="opset1">
  <data shape="1..8,3" element_type="f32"/>
  <output><port id="0" precision="FP32" names="x:0">
    <rt_info><attribute name="layout" version="0" layout="[N,C]"/></rt_info>
  </port></output>
</layer>
<layer id="1" name="two" type="Const" version="opset1">
  <data element_type="f16" shape="" offset="1" size="2"/>
  <output><port id="1" precision="FP16"/></output>
</layer>
<layer id="2" name="widen" type="Convert" version="opset1">
  <data destination_type="f32"/>
  <rt_info><attribute name="decompression" version="0"/></rt_info>
  <input><port id="0"/></input><output><port id="1" precision="FP32"/></output>
</layer>
</layers>
<edges>
<edge from-layer="3" from-port="2" to-layer="9" to-port="0"/>
<edge from-layer="2" from-port="1" to-layer="3" to-port="1"/>
<edge from-layer="0" from-port="0" to-layer="3" to-port="0"/>
<edge from-layer="1" from-port="1" to-layer="2" to-port="0"/>
</edges>
<rt_info><info name="labels" value="a b"/><nncf><preset value="mixed"/></nncf></rt_info>
</net>
)";

IrFiles Edited(std::initializer_list<std::pair<absl::string_view, absl::string_view>> edits = {}) {
  return {absl::StrReplaceAll(kXml, edits), {'?', 0, 0x40}};
}

std::string TextOf(const IrFiles& files) {
  const absl::StatusOr<Model> model = files.Read();
  return model.ok() ? PrintGraph(model->graph) : model.status().ToString();
}

TEST(OpenVinoReaderTest, ReadsLayersInAnyOrderAndConstantsAtAnyOffset) {
  const std::string text = TextOf(Edited());
  EXPECT_THAT(text, HasSubstr("graph(%x: f32[?,3]"));
  EXPECT_THAT(text, HasSubstr("%0 = constant f16{2} @two"));
  EXPECT_THAT(text, HasSubstr("%y = multiply(%x, %1) : f32[?,3] @scale"));
  EXPECT_EQ(TextOf(Edited({{"<?xml", "\xEF\xBB\xBF<?xml"},
                           {"\n", "\r\n"},
                           {"Multiply", "MULTIPLY"},
                           {"1..8,3\" element_type=\"f32", "1..8,3\" element_type=\" FP32"}})),
            text);
}

TEST(OpenVinoReaderTest, KeepsNamesBoundsAndRuntimeInfo) {
  ASSERT_OK_AND_ASSIGN(const Model model, Edited().Read());
  EXPECT_THAT(model.metadata, testing::Contains(testing::Pair("labels", "a b")));
  ASSERT_OK_AND_ASSIGN(const IrFiles written, WriteIr(model));
  for (const char* kept : {R"(name="end")", R"(names="y,y\,2")", R"(names="x:0,x")",
                           R"(shape="1..8,3")", R"(layout="[N,C]")", R"(name="decompression")",
                           R"(<preset value="mixed")", R"(name="labels" value="a b")"}) {
    EXPECT_THAT(written.xml, HasSubstr(kept));
  }
}

TEST(OpenVinoReaderTest, Version10CallsAnOutputByItsLayer) {
  EXPECT_THAT(TextOf(Edited({{"version=\"11\"", "version=\"10\""}})),
              HasSubstr("return %y as \"scale\""));
}

TEST(OpenVinoReaderTest, IgnoresTheStalePortsOfAResizedModel) {
  const std::string text = TextOf(Edited({{"<dim>-1</dim>", "<dim>1</dim>"}, {"1..8,3", "?,3"}}));
  EXPECT_THAT(text, HasSubstr("multiply(%x, %1) : f32[?,3]"));
}

TEST(OpenVinoReaderTest, WritesAnUnknownLayerBackUnchanged) {
  const IrFiles files =
      Edited({{R"(type="Multiply" version="opset1">)",
               R"(type="Mine" version="extension"><data k="1, 2"/><more a="b"/>)"},
              {R"(element_type="f16")", R"(element_type="u1")"}});
  ASSERT_OK_AND_ASSIGN(const Model model, files.Read());
  ASSERT_OK_AND_ASSIGN(const IrFiles written, WriteIr(model));
  for (const char* kept : {R"(type="Mine" version="extension")", R"(<data k="1, 2")",
                           R"(<more a="b")", R"(element_type="u1" shape="" offset="0" size="2")"}) {
    EXPECT_THAT(written.xml, HasSubstr(kept));
  }
  EXPECT_EQ(written.weights, files.weights.substr(1));
}

TEST(OpenVinoReaderTest, RefusesBrokenFiles) {
  struct Edit {
    absl::string_view from, to, message;
  };
  const std::string nested =
      absl::StrCat(absl::StrReplaceAll(std::string(999, 'a'), {{"a", "<a>"}}),
                   absl::StrReplaceAll(std::string(999, 'a'), {{"a", "</a>"}}));
  for (const Edit& edit : std::initializer_list<Edit>{
           {"</net>", "", "the XML is cut short"},
           {"</layers>", "</edges>", "m.xml:24: the XML is malformed"},
           {"net", "svg", "its root is <svg>"},
           {"version=\"11\"", "version=\"7\"", "reads versions 10 and 11"},
           {"<preset value=\"mixed\"/>", nested, "nest deeper than the limit"},
           {"offset=\"1\"", "offset=\"9223372036854775807\"",
            "layer 'two' (Const): it needs 2 bytes"},
           {"offset=\"1\"", "offset=\"-1\"", "m.bin has only 3"},
           {"shape=\"\"", "shape=\"4\"", "f16[4] needs 8 bytes, but its size is 2"},
           {"shape=\"\"", "shape=\"4294967296,4294967296\"", "elements"},
           {"1..8,3", "1,three", "'three' is not a dimension"},
           {"destination_type=", "kind=", "attribute destination_type is missing"},
           {"<layer id=\"9\"", "<layer id=\"0\"", "another layer has its id"},
           {"from-layer=\"1\"", "from-layer=\"77\"", "no layer has that id"},
           {"from-port=\"2\"", "from-port=\"5\"", "has no such port"},
           {"to-port=\"1\"", "to-port=\"0\"", "two edges lead to input 0"},
           {"<edge from-layer=\"2\"", "<other a=\"2\"", "no edge leads to input 1"},
           {R"(from-layer="1" from-port="1")", R"(from-layer="3" from-port="2")",
            "part of a cycle"},
           {"destination_type=\"f32\"", "destination_type=\"i32\"", "layer 'scale' (Multiply): "},
       }) {
    EXPECT_ERROR(Edited({{edit.from, edit.to}}).Read(), edit.message);
  }
}

struct LayerCase {
  absl::string_view inputs;
  absl::string_view operands;
  absl::string_view layer;       // The type and version of an opaque op.
  absl::string_view attributes;  // As they stand in <data>.
  absl::string_view expected;    // A part of the graph that is read.
};

absl::StatusOr<IrFiles> OneLayer(const LayerCase& test) {
  return WriteIr(absl::StrCat("graph(", test.inputs, ") { %y = opaque(", test.operands,
                              ") {domain=org.openvinotoolkit, type=", test.layer, ", attributes=[",
                              test.attributes, "], results=[?[*]]} return %y }"));
}

// The expected constants are what OpenVINO computes.
TEST(OpenVinoReaderTest, GivesLayersTheirValues) {
  for (const LayerCase& test : std::initializer_list<LayerCase>{
           {"", "f32[3]{1.1251, 62000, -1e9}", "Convert, version=1", "destination_type=\"f8e5m2\"",
            "f8e5m2[3]{1, 0x7c, 0xfc}"},
           {"", "f32[2]{1.0626, 500}, f32{1}", "FakeConvert, version=13",
            "destination_type=\"f8e4m3\"", "f32[2]{1, 448}"},
           {"", "i32[3]{2, 3, 7}", "Sqrt, version=1", "", "i32[3]{1, 2, 3}"},
           {"", "f32[4]{1, 2, 3, 4}, i64[1]{-3}, i64[1]{2}", "Pad, version=12",
            "pad_mode=\"reflect\"", "f32[3]{4, 3, 2}"},
           {"", "f32{7}, i64[1]{0}", "Squeeze, version=1", "", "f32{7}"},
           {"", "f32[1,2]{7}, i64[2]{0, -2}", "Squeeze, version=1", "", "f32[2]{7}"},
           {"", "f32[2]{1, 2}, i64[2]{0, 0}", "ReduceSum, version=1", "", "f32{3}"},
           {"", "f32[0,3]{}, i64[2]{0, -1}", "Reshape, version=1", "special_zero=1", "f32[0,3]{}"},
           {"", "u8[2]{0, 3}, i64[1]{4}", "Interpolate, version=11", "mode=\"linear\"",
            "u8[4]{0, 1, 2, 3}"},
           {"", "f32[2]{0, 3}, f32[1]{1.1}", "Interpolate, version=11",
            R"(mode="linear", shape_calculation_mode="scales")", "f32[2]{0, 3}"},
       }) {
    SCOPED_TRACE(test.layer);
    ASSERT_OK_AND_ASSIGN(const IrFiles files, OneLayer(test));
    ASSERT_OK_AND_ASSIGN(const Model model, files.Read());
    ASSERT_OK_AND_ASSIGN(const Graph expected,
                         ParseGraph(absl::StrCat("graph() { return ", test.expected, " }")));
    ASSERT_OK_AND_ASSIGN(const Tensors found, Evaluator().Run(model.graph, {}));
    EXPECT_EQ(found, Evaluator().Run(expected, {}).value())
        << testing::PrintToString(found[0].ToReals());
  }
}

TEST(OpenVinoReaderTest, GivesLayersTheirMeaning) {
  constexpr absl::string_view kLine = "%x: f32[1,2,5]";
  constexpr absl::string_view kFiltered = "%x: f32[1,2,5], %w: f32[2,1,2]";
  for (const LayerCase& test : std::initializer_list<LayerCase>{
           {"%x: f16[1,2,2]", "%x, f32[2]{0.5, 1}", "PReLU, version=1", "", "f16[2,1]{0.5, 1}"},
           {"%x: f16[2]", "%x, f32{0.1}", "PReLU, version=1", "", "{type=f16} : f16[2]"},
           {"%x: i32[2]", "%x, i32{3}", "Divide, version=1", "", "modulo("},
           {"%x: i32[2]", "%x", "Clamp, version=1", "min=-2.5, max=2.5", "i32{-2}, i32{2}"},
           {kLine, "%x, %x", "Add, version=1", "auto_broadcast=\"pdpd\"", "opaque("},
           {kLine, "%x, %x", "Add, version=99", "", "opaque("},
           {kLine, "%x", "MVN, version=2", "eps=1, across_channels=1", "{axes=[1,2]"},
           {kLine, "%x, i32[2]{0, 1}", "Squeeze, version=1", "", "{axes=[0]} : f32[2,5]"},
           {kLine, "%x, i32[1]{2}", "Tile, version=1", "", "f32[1,2,10]"},
           {kLine, "%x, i32[1]{9}, i32{2}", "Gather, version=8", "", "zero_outside=true"},
           {kLine, "%x, i32[1]{2}", "Reverse, version=1", "mode=\"index\"", "slice("},
           {kLine, "%x, f32[2,3,1,1]{1}", "GroupConvolution, version=1", "", "f32[6,1,1]{1}"},
           {kFiltered, "%x, %w", "ConvolutionBackpropData, version=1", "auto_pad=\"same_upper\"",
            "deconvolution(%x, %w) : f32[1,1,6]"},
           {kFiltered, "%x, %w, i64[1]{5}", "ConvolutionBackpropData, version=1",
            "auto_pad=\"same_upper\"", "{pads_begin=[1], pads_end=[0]"},
           {kFiltered, "%x, %w", "ConvolutionBackpropData, version=1",
            "pads_end=1, output_padding=3", "i64[6]{0, 0, 0, 0, 0, 2}"},
           {kLine, "%x", "Convert, version=1", "destination_type=\"f8e8m0\"", "opaque("},
           {kLine, "%x, i32[1]{-1}", "Tile, version=1", "", "opaque("},
           {"%x: f32[0]", "%x, i32[2]{0, -1}", "Reshape, version=1", "", "opaque("},
           {"%x: f32", "f32{0}, %x, f32{0.5}", "Range, version=4", "output_type=\"i32\"",
            "opaque("},
           {kLine, "%x", "MaxPool, version=1", "kernel=1, strides=3, rounding_type=\"ceil\"",
            "opaque("},
           {kLine, "%x", "AvgPool, version=1",
            "kernel=4, strides=3, pads_begin=0, pads_end=1, rounding_type=\"ceil\"",
            "pads_end=[2], count_padding=true}"},
           {kLine, "%x, i64[1]{10}", "Interpolate, version=1", "axes=2, align_corners=0",
            "coordinates=asymmetric, nearest=floor"},
           {kLine, "%x, i64[1]{2}", "Interpolate, version=1", "axes=2", "opaque("},
           {kLine, "%x, %x, %x", "ScaledDotProductAttention, version=13", "causal=1", "triangle("},
           {"%x: f32[1,2]", "%x, %x, %x, f32[8,2]{1}, f32[8,2]{1}, f32[8]{1}",
            "LSTMCell, version=4", "hidden_size=2", "lstm("},
           {kLine, "", "ReadValue, version=6",
            R"(variable_id="v", variable_type="f32", variable_shape="2,?")", "i64[2]{2, 0}"},
       }) {
    ASSERT_OK_AND_ASSIGN(const IrFiles files, OneLayer(test));
    EXPECT_THAT(TextOf(files), HasSubstr(std::string(test.expected))) << test.layer;
  }
}

TEST(OpenVinoReaderTest, ReadsAxesThatARangeComputes) {
  ASSERT_OK_AND_ASSIGN(const IrFiles files, WriteIr(R"(graph(%x: f32[1,2,3]) {
    %axes = range(i64{-2}, i64{0}, i64{1})
    %y = opaque(%x, %axes) {domain=org.openvinotoolkit, type=MVN, version=6, attributes=[eps=1],
                            results=[?[*]]}
    return %y })"));
  EXPECT_THAT(TextOf(files), HasSubstr("mvn(%x) {axes=[-2,-1]"));
}

}  // namespace
}  // namespace lowbit
