#include <gmock/gmock.h>

#include "lowbit/ir/formats/text/text.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/quantization/quantizer.h"
#include "lowbit/tests/ir/formats/onnx/model_builder.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit::onnx {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::string Printed(const std::string& file, const LoadOptions& options = {}) {
  const absl::StatusOr<Model> model = Decode(file, options);
  return model.ok() ? PrintGraph(model->graph) : model.status().ToString();
}

// The first output of a model without inputs, which must be the same after it is written back.
std::vector<double> Evaluate(const std::string& file) {
  const auto run = [](const std::string& bytes) -> absl::StatusOr<std::vector<double>> {
    LOWBIT_ASSIGN_OR_RETURN(const Model model, Decode(bytes));
    LOWBIT_ASSIGN_OR_RETURN(const Tensors outputs, Evaluator().Run(model.graph, {}));
    return outputs[0].ToReals();
  };
  const absl::StatusOr<std::vector<double>> values = run(file);
  EXPECT_OK(values);
  if (!values.ok()) return {};
  EXPECT_EQ(run(Encode(*Decode(file)).value_or("")), values);
  return *values;
}

std::string X() { return Input("x", kFloat, {-1, 2}); }

TEST(OnnxRead, ShapesTheGridForItsData) {
  const std::string text = Printed(
      ModelFile(Input("x", kFloat, {1, 2, 3}) + Floats("s", {2}, {1, 2}) + Floats("one", {1}, {4}) +
                Integers("z", kInt8, {2}, {-1, 1}) + Node("QuantizeLinear", "x,s,z", "q") +
                Node("DequantizeLinear", "q,one", "y") + Output("y")));
  EXPECT_THAT(text, HasSubstr("%s = constant f32[1,2,1]"));
  EXPECT_THAT(text, HasSubstr("%z = constant i8[1,2,1]"));
  EXPECT_THAT(text, HasSubstr("%one = constant f32{4}"));
}

TEST(OnnxRead, UnpacksTypedFields) {
  EXPECT_THAT(Evaluate(ModelFile(Integers("w", kInt4, {3}, {0xF1, 0x08}) + Floats("s", {}, {2}) +
                                     Node("DequantizeLinear", "w,s", "y") + Output("y"),
                                 21)),
              ElementsAre(2, -2, -16));
}

TEST(OnnxRead, ExpandsSparseInitializers) {
  const std::string values = Number(1, 2) + Number(2, kInt32) + Text(8, "w") + Numbers(5, {7, 9});
  const auto sparse = [&](const Ints& indices) {
    const std::string positions = Number(1, 2) + Number(2, kInt64) + Numbers(7, indices);
    return ModelFile(Text(15, Text(1, values) + Text(2, positions) + Numbers(3, {2, 2})) +
                     Output("w"));
  };
  EXPECT_THAT(Evaluate(sparse({1, 2})), ElementsAre(0, 7, 9, 0));
  EXPECT_ERROR(Decode(sparse({1, 4})), "index 4 is out of range");
}

TEST(OnnxRead, InitializerLeavesTheInputsUnlessKept) {
  const std::string file = ModelFile(X() + Input("w", kFloat, {2}) + Floats("w", {2}, {1, 2}) +
                                     Node("Add", "x,w", "y") + Output("y"));
  EXPECT_THAT(Printed(file), HasSubstr("graph(%x: f32[N,2])"));
  EXPECT_THAT(Printed(file, {.keep_inputs = {"w"}}), HasSubstr("%w: f32[2] = f32[2]"));
  ASSERT_OK_AND_ASSIGN(const Model kept, Decode(file, {.keep_inputs = {"w"}}));
  ASSERT_OK_AND_ASSIGN(const std::string written, Encode(kept));
  EXPECT_EQ(MainGraph(written).inputs.size(), 2);
  EXPECT_EQ(MainGraph(written).initializers.size(), 1);
}

TEST(OnnxRead, PinsInputShapes) {
  const std::string file = ModelFile(X() + Node("Relu", "x", "y") + Output("y"));
  EXPECT_THAT(Printed(file, {.input_shapes = {{"x", {5, 2}}}}), HasSubstr("relu(%x) : f32[5,2]"));
  EXPECT_FALSE(Decode(file, {.input_shapes = {{"x", {5, 3}}}}).ok());
}

TEST(OnnxRead, AcceptsUnsortedNodes) {
  const std::string branch = Node("Abs", "late", "r") + Output("r");
  EXPECT_THAT(
      Evaluate(ModelFile(
          Node("If", "c", "y",
               GraphAttribute("then_branch", branch) + GraphAttribute("else_branch", branch)) +
          Node("Add", "a,a", "late") + Node("Neg", "w", "a") + Floats("w", {}, {3}) +
          Integers("c", kBoolean, {}, {1}) + Output("y"))),
      ElementsAre(6));
}

TEST(OnnxRead, AcceptsABranchThatDoesNotFitAndIsNotTaken) {
  const std::string squeeze = Node("Squeeze", "w", "r", IntsAttribute("axes", {0})) + Output("r");
  const std::string keep = Node("Neg", "w", "r") + Output("r");
  const std::string weights = Floats("w", {2}, {1, 2});
  EXPECT_THAT(Evaluate(ModelFile(weights + Integers("c", kBoolean, {}, {0}) +
                                     Node("If", "c", "y",
                                          GraphAttribute("then_branch", squeeze) +
                                              GraphAttribute("else_branch", keep)) +
                                     Output("y"),
                                 11)),
              ElementsAre(-1, -2));
  EXPECT_ERROR(Decode(ModelFile(weights + squeeze, 11)), "(Squeeze)");
}

TEST(OnnxRead, NamesWhatIsWrong) {
  const auto decode = [](const std::string& nodes) {
    return Decode(ModelFile(X() + nodes + Output("y")));
  };
  EXPECT_ERROR(decode(Node("Relu", "a", "y") + Node("Add", "x,b", "a") + Node("Neg", "a", "b")),
               "cycle: node 'a' (Add)");
  EXPECT_ERROR(decode(Node("Relu", "w", "y")), "reads 'w', which nothing defines");
  EXPECT_ERROR(decode(Node("Relu", "x", "y") + Node("Neg", "x", "y")), "'y' is defined twice");
  EXPECT_ERROR(decode(""), "nothing defines the output 'y'");
  EXPECT_ERROR(decode(Floats("w", {3}, {1, 2, 3}) + Node("Add", "x,w", "y")), "node 'y' (Add)");
  EXPECT_ERROR(decode(Floats("w", {3}, {1, 2})), "tensor 'w'");
  EXPECT_ERROR(decode(Floats("w", {int64_t{1} << 40, int64_t{1} << 40}, {1})), "tensor 'w'");
  EXPECT_ERROR(decode(Node("Concat", "x", "y")), "attribute 'axis' is missing");
  EXPECT_ERROR(decode(Node("Concat", "x", "y", TextAttribute("axis", "0"))), "wrong type");
  EXPECT_ERROR(decode(Input("w", kFloat, Ints(kMaxRank + 1, 1))), "input 'w'");
}

TEST(OnnxRead, RefusesEveryTruncation) {
  const std::string file =
      ModelFile(X() + Floats("w", {2}, {1, 2}) + Node("Add", "x,w", "y") + Output("y"));
  for (size_t size = 0; size < file.size(); ++size)
    EXPECT_FALSE(Decode(file.substr(0, size)).ok()) << size;
  EXPECT_ERROR(Decode(file.substr(0, file.size() / 2)), "truncated");
}

TEST(OnnxRead, LimitsNesting) {
  std::string graph = Node("Relu", "x", "y") + Output("y");
  for (int i = 0; i <= kMaxNesting; ++i) {
    graph = Node("Custom", "", "y", GraphAttribute("body", graph) + Domain("test")) + Output("y");
  }
  EXPECT_ERROR(Decode(ModelFile(X() + graph)), "nest more than");
}

TEST(OnnxRead, TrustsDeclarationsOnlyWhileTheyAreFresh) {
  const std::string graph = X() + Node("Relu", "x", "a") +
                            Node("Custom", "a", "b", Domain("test")) + Node("Add", "b,x", "y") +
                            Output("y");
  const auto declared = [&](const std::string& declarations) {
    return Printed(ModelFile(graph + declarations));
  };
  EXPECT_THAT(declared(Declare("b", kFloat, {-1, 1})), HasSubstr("f32[N,1]"));
  // From before the batch was made dynamic.
  EXPECT_THAT(declared(Declare("b", kFloat, {1, 1})), HasSubstr("f32[?,1]"));
  EXPECT_THAT(declared(Declare("a", kFloat, {1, 2}) + Declare("b", kFloat, {1, 1})),
              Not(HasSubstr(",1]")));
  EXPECT_OK(Decode(ModelFile(graph + Declare("b", kFloat, {7, 7}))));
  EXPECT_OK(Decode(ModelFile(graph + Declare("b", kInt8, {1, 2}))));
}

TEST(OnnxRead, UnknownAttributeLeavesTheNodeOpaque) {
  EXPECT_THAT(
      Printed(ModelFile(X() + Node("Relu", "x", "y", IntAttribute("new", 1)) + Output("y"))),
      HasSubstr("opaque(%x)"));
}

TEST(OnnxRead, EarlySoftmaxSpansLaterAxes) {
  const std::string graph = Floats("w", {1, 2, 2}, {0, 0, 0, 0}) +
                            Node("Softmax", "w", "y", IntAttribute("axis", 1)) + Output("y");
  EXPECT_THAT(Evaluate(ModelFile(graph, 11)), testing::Each(0.25));
  EXPECT_THAT(Evaluate(ModelFile(graph, 13)), testing::Each(0.5));
}

TEST(OnnxRead, LeavesTheNodesOfANewerOperatorSetAsTheyAre) {
  const std::string graph = X() + Node("Relu", "x", "y") + Output("y");
  EXPECT_THAT(Printed(ModelFile(graph, 29)), HasSubstr("relu(%x)"));
  ASSERT_OK_AND_ASSIGN(const Model model, Decode(ModelFile(graph, 30)));
  EXPECT_THAT(PrintGraph(model.graph), HasSubstr("opaque(%x)"));
  ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeOnnx(model, ""));
  EXPECT_THAT(encoded.notes, ElementsAre(HasSubstr("operator sets up to 29")));
  EXPECT_EQ(ParseModel(encoded.files[0].ToString()).opsets.at(""), 30);
}

TEST(OnnxRead, QuantizeLinearDividesInItsPrecision) {
  // The quotient is 32.511, which f16 rounds to the tie 32.5.
  const auto codes = [](int opset, const std::string& attributes) {
    return Evaluate(ModelFile(Floats("real", {1}, {1.4287109375}) +
                                  Floats("step", {}, {0.0439453125}) +
                                  Node("Cast", "real", "x", IntAttribute("to", kFloat16)) +
                                  Node("Cast", "step", "s", IntAttribute("to", kFloat16)) +
                                  Node("QuantizeLinear", "x,s", "y", attributes) + Output("y"),
                              opset));
  };
  EXPECT_THAT(codes(21, ""), ElementsAre(33));
  EXPECT_THAT(codes(23, ""), ElementsAre(32));
  EXPECT_THAT(codes(23, IntAttribute("precision", kFloat)), ElementsAre(33));
}

TEST(OnnxRead, UnpacksSixBitFloats) {
  const auto values = [](const std::string& weights) {
    return Evaluate(ModelFile(weights + Node("Transpose", "w", "t") +
                                  Node("Cast", "t", "y", IntAttribute("to", kFloat)) + Output("y"),
                              28));
  };
  EXPECT_THAT(values(Integers("w", kFloat6E2M3, {5}, {0x01, 0x08, 0x1F, 0x2C, 0x3F})),
              ElementsAre(0.125, 1, 7.5, -1.5, -7.5));
  EXPECT_THAT(values(Initializer("w", kFloat6E2M3, {5}, Text(9, "\x01\xF2\xB1\x3F"))),
              ElementsAre(0.125, 1, 7.5, -1.5, -7.5));
}

TEST(OnnxRead, TakesTheRanksAndAxesThatRuntimesTake) {
  const std::string constants = Floats("w", {2, 1, 2}, {1, 2, 3, 4}) + Floats("list", {2}, {3, 5}) +
                                Floats("m", {2, 1}, {1, 10}) + Floats("one", {1}, {1}) +
                                Floats("large", {1}, {0x1p40}) +
                                Integers("twice", kInt64, {2}, {1, -2}) + Output("y");
  const auto values = [&](const std::string& node, int opset) {
    return Evaluate(ModelFile(constants + node, opset));
  };
  EXPECT_THAT(values(Node("Gemm", "w,m,one", "y"), 29), ElementsAre(22, 44));
  EXPECT_ERROR(Decode(ModelFile(constants + Node("Gemm", "w,m", "y"), 28)), "(Gemm)");
  EXPECT_THAT(values(Node("BatchNormalization", "list,large,one,one,large", "y"), 15),
              ElementsAre(0x2p20 + 1, 0x4p20 + 1));
  EXPECT_THAT(values(Node("ReduceSum", "w,twice", "y"), 13), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(values(Node("Squeeze", "w,twice", "y"), 13), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(Printed(ModelFile(constants + Node("LayerNormalization", "w,list", "y"), 11)),
              HasSubstr("layer_norm("));
}

TEST(OnnxRead, APoolWithoutWindowsIsOpaque) {
  const auto pool = [](int64_t kernel) {
    return ModelFile(Input("x", kFloat, {1, 1, 2}) + Output("y") +
                     Node("AveragePool", "x", "y", IntsAttribute("kernel_shape", {kernel})));
  };
  EXPECT_THAT(Printed(pool(3)), HasSubstr("opaque(%x)"));
  EXPECT_ERROR(Decode(pool(4)), "does not fit");
}

TEST(OnnxRead, SpaceToDepthHasTwoModes) {
  const auto values = [](const std::string& mode) {
    return Evaluate(ModelFile(Floats("w", {1, 2, 2, 2}, {0, 1, 2, 3, 4, 5, 6, 7}) + Output("y") +
                                  Node("SpaceToDepth", "w", "y",
                                       IntAttribute("blocksize", 2) + TextAttribute("mode", mode)),
                              28));
  };
  EXPECT_THAT(values("DCR"), ElementsAre(0, 4, 1, 5, 2, 6, 3, 7));
  EXPECT_THAT(values("CRD"), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
}

TEST(OnnxRead, QLinearAveragePoolCountsAnOverhangAsPadding) {
  const std::string window = IntsAttribute("kernel_shape", {2}) + IntsAttribute("strides", {2}) +
                             IntAttribute("ceil_mode", 1) + IntAttribute("count_include_pad", 1);
  EXPECT_THAT(Evaluate(ModelFile(
                  Integers("a", kUint8, {1, 1, 3}, {2, 4, 8}) + Floats("s", {}, {1}) + Output("y") +
                  Node("QLinearAveragePool", "a,s,,s", "y", Domain("com.microsoft") + window))),
              ElementsAre(3, 4));
}

std::string Function(const std::string& name, const std::string& body) {
  return Text(25, Text(1, name) + Text(10, "local") + Words(4, "a") + Words(5, "b") + body);
}

TEST(OnnxRead, InlinesFunctionsWithTheirAttributes) {
  const std::string function =
      Function("Sum", Node("ReduceSum", "a", "b", Attribute("axes", 7, Text(21, "along")), 7) +
                          Text(9, Number(2, 11)) +
                          Text(11, Text(1, "along") + Number(20, 7) + Number(8, 0)));
  const auto call = [&](const std::string& attributes) {
    return ModelFile(Floats("w", {2, 2}, {1, 2, 3, 4}) +
                         Node("Sum", "w", "y", Domain("local") + attributes) + Output("y"),
                     13, function);
  };
  EXPECT_THAT(Evaluate(call("")), ElementsAre(4, 6));
  EXPECT_THAT(Evaluate(call(IntsAttribute("along", {1}))), ElementsAre(3, 7));
}

TEST(OnnxRead, LimitsWhatFunctionsExpandTo) {
  const std::string graph = X() + Node("F0", "x", "y", Domain("local")) + Output("y");
  EXPECT_ERROR(
      Decode(ModelFile(graph, 13, Function("F0", Node("F0", "a", "b", Domain("local"), 7)))),
      "calls itself");
  std::string functions = Function("F40", Node("Relu", "a", "b", "", 7));
  for (int i = 0; i < 40; ++i) {
    const std::string next = absl::StrCat("F", i + 1);
    functions += Function(absl::StrCat("F", i), Node(next, "a", "t", Domain("local"), 7) +
                                                    Node(next, "t", "b", Domain("local"), 7));
  }
  EXPECT_ERROR(Decode(ModelFile(graph, 13, functions)), "expand to more than");
}

TEST(OnnxRead, ExpandsMicrosoftOps) {
  const std::string constants = Integers("a", kUint8, {1, 2}, {12, 14}) + Floats("s", {}, {0.5}) +
                                Integers("z", kUint8, {}, {10}) + Output("y");
  const std::string domain = Domain("com.microsoft");
  EXPECT_THAT(Evaluate(ModelFile(constants + Node("QLinearAdd", "a,s,z,a,s,z,s,z", "y", domain))),
              ElementsAre(14, 18));
  EXPECT_THAT(
      Evaluate(ModelFile(constants + Integers("c", kInt32, {1}, {4}) +
                         Node("QGemm", "a,s,z,a,s,z,c", "y", domain + IntAttribute("transB", 1)))),
      ElementsAre(6));
}

std::vector<double> Qonnx(const std::string& type, const std::string& inputs,
                          const std::string& more, const std::vector<float>& bits, float zero = 0) {
  return Evaluate(ModelFile(Floats("x", {6}, {-9, -1.5, 0, 0.5, 1.5, 9}) + Floats("s", {}, {1}) +
                                Floats("z", {}, {zero}) + Floats("bits", {std::ssize(bits)}, bits) +
                                Floats("two", {}, {2}) + Floats("four", {}, {4}) +
                                Node(type, inputs, "y", Domain("qonnx.custom_op.general") + more) +
                                Output("y"),
                            9));
}

TEST(QonnxRead, QuantKeepsRangeAndTies) {
  const auto quant = [](int is_signed, int narrow, const std::vector<float>& bits, float zero = 0,
                        const std::string& mode = "ROUND") {
    return Qonnx("Quant", "x,s,z,bits",
                 IntAttribute("signed", is_signed) + IntAttribute("narrow", narrow) +
                     TextAttribute("rounding_mode", mode),
                 bits, zero);
  };
  EXPECT_THAT(quant(1, 0, {3}), ElementsAre(-4, -2, 0, 0, 2, 3));
  EXPECT_EQ(Qonnx("Quant", "x,s,z,bits", "", {3}), quant(1, 0, {3}));
  EXPECT_THAT(quant(1, 1, {3}), ElementsAre(-3, -2, 0, 0, 2, 3));
  EXPECT_THAT(quant(0, 1, {3}), ElementsAre(0, 0, 0, 0, 2, 6));
  EXPECT_THAT(quant(1, 0, {8}, 1), ElementsAre(-9, -1, 0, 1, 1, 9));
  EXPECT_THAT(quant(1, 0, {32}, 0, "floor"), ElementsAre(-9, -2, 0, 0, 1, 9));
  EXPECT_THAT(quant(1, 0, {8}, 0, "HALF_UP"), ElementsAre(-9, -2, 0, 1, 2, 9));
  EXPECT_THAT(quant(1, 0, {1}), ElementsAre(-1, -1, 1, 1, 1, 1));
  EXPECT_THAT(quant(1, 0, {2, 8, 1, 8, 8, 4}), ElementsAre(-2, -2, 1, 0, 2, 7));
}

TEST(QonnxRead, BipolarQuantAndTrunc) {
  EXPECT_THAT(Qonnx("BipolarQuant", "x,two", "", {1}), ElementsAre(-2, -2, 2, 2, 2, 2));
  EXPECT_THAT(Qonnx("Trunc", "x,s,z,four,bits", "", {3}), ElementsAre(-5, -1, 0, 0, 1, 4));
  EXPECT_THAT(Qonnx("Trunc", "x,s,z,four,two,bits", "", {3}), ElementsAre(-8, -2, 0, 0, 2, 6));
}

}  // namespace
}  // namespace lowbit::onnx
