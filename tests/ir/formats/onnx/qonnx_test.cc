// The ops of qonnx, FINN and Quark, besides the integer quantizers.
#include <gmock/gmock.h>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/tests/ir/formats/onnx/model_builder.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit::onnx {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr char kGeneral[] = "qonnx.custom_op.general";
constexpr char kChannelsLast[] = "qonnx.custom_op.channels_last";

std::string TextOf(const std::string& graph) {
  const absl::StatusOr<Model> model = Decode(ModelFile(graph + Output("y")));
  return model.ok() ? PrintGraph(model->graph) : model.status().ToString();
}

// The value of y, which must be the same once the model is written as standard ONNX.
std::vector<double> ValuesOfY(const std::string& graph) {
  const Model model = Decode(ModelFile(graph + Output("y"))).value();
  std::vector<double> values = Evaluator().Run(model.graph, {}).value()[0].ToReals();
  const Model written = Decode(Encode(model).value()).value();
  EXPECT_EQ(Evaluator().Run(written.graph, {}).value()[0].ToReals(), values);
  // ONNX Runtime has neither type.
  EXPECT_THAT(PrintGraph(written.graph), Not(testing::ContainsRegex("f4e|f6e")));
  return values;
}

std::string FloatQuant(float exponent, float mantissa, float bias, float largest,
                       const std::string& attributes = "") {
  return Floats("x", {6}, {-2000, 0.3, 0.5, 2.5, 5, 930}) + Floats("s", {}, {2}) +
         Floats("e", {}, {exponent}) + Floats("m", {}, {mantissa}) + Floats("b", {}, {bias}) +
         Floats("top", {}, {largest}) +
         Node("FloatQuant", "x,s,e,m,b,top", "y", Domain(kGeneral) + attributes);
}

TEST(QonnxRead, FloatQuantTakesTheTypeOfItsFormat) {
  EXPECT_THAT(TextOf(FloatQuant(4, 3, 7, 448)), HasSubstr("type=f8e4m3"));
  EXPECT_THAT(ValuesOfY(FloatQuant(4, 3, 7, 448)), ElementsAre(-896, 0.3125, 0.5, 2.5, 5, 896));
  EXPECT_THAT(TextOf(FloatQuant(2, 1, 1, 100)), HasSubstr("type=f4e2m1"));
  EXPECT_THAT(ValuesOfY(FloatQuant(2, 1, 1, 6)), ElementsAre(-12, 0, 0, 2, 4, 12));
  EXPECT_THAT(ValuesOfY(FloatQuant(2, 3, 1, 7.5)), ElementsAre(-15, 0.25, 0.5, 2.5, 5, 15));
}

TEST(QonnxRead, NarrowFloatsAreWrittenAsOtherTypesUnlessTheyAreOutputs) {
  const auto written = [](const std::string& output) {
    return Encode({lowbit::ParseGraph(
                       absl::StrCat("graph(%x: f32[2]) {\n%q = quantize(%x, f32{2}) "
                                    "{type=f4e2m1}\n%y = dequantize(%q, f32{2})\nreturn ",
                                    output, "\n}"))
                       .value()})
        .value();
  };
  EXPECT_THAT(NodeTypes(written("%y")), Not(HasSubstr("Linear")));
  EXPECT_EQ(NodeTypes(written("%q")), "QuantizeLinear");
}

TEST(QonnxRead, FloatQuantOfAnyOtherFormatIsComputed) {
  EXPECT_THAT(ValuesOfY(FloatQuant(4, 3, 7, 480)), ElementsAre(-960, 0.3125, 0.5, 2.5, 5, 960));
  EXPECT_THAT(ValuesOfY(FloatQuant(3, 1, 3, 1000)), ElementsAre(-48, 0.25, 0.5, 2, 4, 48));
  EXPECT_THAT(ValuesOfY(FloatQuant(2, 1, 1, 6, TextAttribute("rounding_mode", "ceil"))),
              ElementsAre(-12, 1, 1, 3, 6, 12));
  EXPECT_THAT(TextOf(FloatQuant(3, 1, 3, 24, IntAttribute("saturation", 0))), HasSubstr("opaque"));
  EXPECT_THAT(TextOf(FloatQuant(0, 1, 3, 24)), HasSubstr("needs an exponent bit"));
}

TEST(QonnxRead, QuantMayLackItsDomain) {
  EXPECT_THAT(ValuesOfY(Floats("x", {2}, {0.6, 9}) + Floats("s", {}, {1}) + Floats("z", {}, {0}) +
                        Floats("bits", {}, {3}) + Node("Quant", "x,s,z,bits", "y")),
              ElementsAre(1, 3));
}

// One row of three pixels, with two channels.
std::string Pixels() { return Floats("x", {1, 1, 3, 2}, {1, 6, 2, 5, 3, 4}); }

TEST(QonnxRead, ChannelsLastOps) {
  const std::string window = IntsAttribute("kernel_shape", {1, 2});
  EXPECT_THAT(ValuesOfY(Pixels() + Floats("w", {1, 1, 2, 2}, {1, 10, 100, 1000}) +
                        Node("Conv", "x,w", "y", Domain(kChannelsLast) + window)),
              ElementsAre(5261, 4352));
  EXPECT_THAT(ValuesOfY(Pixels() + Node("MaxPool", "x", "y", Domain(kChannelsLast) + window)),
              ElementsAre(2, 6, 3, 5));
  EXPECT_THAT(ValuesOfY(Pixels() + Node("MaxPoolNHWC", "x", "y", Domain(kGeneral) + window)),
              ElementsAre(2, 6, 3, 5));
}

TEST(QonnxRead, StreamlinedOps) {
  const auto im2col = [](const Ints& kernel) {
    return Pixels() + Node("Im2Col", "x", "y",
                           Domain(kGeneral) + IntsAttribute("kernel_size", kernel) +
                               IntsAttribute("stride", {1, 2}) + IntAttribute("pad_value", -1) +
                               IntsAttribute("pad_amount", {0, 1, 0, 0}));
  };
  EXPECT_THAT(ValuesOfY(im2col({1, 2})), ElementsAre(-1, -1, 1, 6, 2, 5, 3, 4));
  EXPECT_THAT(TextOf(im2col({1, 0})), HasSubstr("kernel_size"));
  EXPECT_THAT(ValuesOfY(Floats("a", {1, 3}, {1, 0, 0}) + Floats("b", {3, 1}, {1, 0, 1}) +
                        Node("XnorPopcountMatMul", "a,b", "y", Domain(kGeneral))),
              ElementsAre(2));
  EXPECT_THAT(ValuesOfY(Floats("x", {1, 1, 2, 2}, {15, 15, 15, 2}) +
                        Node("QuantAvgPool2d", "x", "y",
                             Domain(kGeneral) + IntAttribute("kernel", 2) +
                                 IntAttribute("ibits", 4) + IntAttribute("obits", 3))),
              ElementsAre(5));
}

TEST(QonnxRead, AnAnnotatedInputHoldsCodes) {
  const auto annotated = [](const std::string& datatype) {
    return TextOf(Input("x", kFloat, {2}) + Node("Relu", "x", "y") +
                  Text(14, Text(1, "x") + Pair(2, "finn_datatype", datatype)));
  };
  EXPECT_THAT(annotated("UINT4"), HasSubstr("{low=0, high=15}"));
  EXPECT_THAT(annotated("BIPOLAR"), HasSubstr("{type=i8, low=-1, high=1}"));
  EXPECT_THAT(annotated("FIXED<8,2>"), HasSubstr("f32{0.015625}"));
  for (const char* other : {"FLOAT32", "SCALEDINT<8>", "INT0", "INT32", "FIXED<8>", ""}) {
    EXPECT_THAT(annotated(other), Not(HasSubstr("quantize"))) << other;
  }
}

TEST(QuarkRead, ExtendedQuantizers) {
  const auto pair = [](int type, float scale) {
    const std::string quark = Domain("com.amd.quark");
    return Floats("x", {2}, {2.5078125, 1e6}) + Floats("s", {}, {scale}) +
           Integers("z", type, {}, {0}) + Node("ExtendedQuantizeLinear", "x,s,z", "q", quark) +
           Node("ExtendedDequantizeLinear", "q,s,z", "y", quark);
  };
  constexpr int kBFloat16 = 16;
  EXPECT_THAT(ValuesOfY(pair(kUint16, 2)), ElementsAre(2, 131070));
  EXPECT_THAT(ValuesOfY(pair(kInt32, 0.5)), ElementsAre(2.5, 1e6));
  EXPECT_THAT(ValuesOfY(pair(kBFloat16, 2)), ElementsAre(2.5, 999424));
  EXPECT_THAT(ValuesOfY(pair(kFloat16, 1)), ElementsAre(2.5078125, 65504));
  EXPECT_THAT(TextOf(pair(kFloat16, 2)), HasSubstr("opaque"));
}

}  // namespace
}  // namespace lowbit::onnx
