#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "absl/strings/str_replace.h"
#include "lowbit/ir/formats/npy.h"
#include "lowbit/lowbit.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/tools/cli/workspace.h"

namespace lowbit {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

using Commands = Workspace;

TEST_F(Commands, LowerSummarizesLayersAndSizes) {
  EXPECT_THAT(Succeed("lowbit lower model.onnx -o int.onnx"),
              AllOf(HasSubstr("Integer: 4 of 4 layers (target onnx)"), Not(HasSubstr("Float")),
                    ContainsRegex("Size: 38.5 kB -> [0-9.]+ kB in int.onnx")));
  EXPECT_THAT(Read("int.onnx"), HasSubstr("QLinearConv"));
}

TEST_F(Commands, CompareWritesItsLayersWorstFirst) {
  Succeed("lowbit lower model.onnx -o int.onnx");
  Succeed("lowbit compare float.onnx int.onnx --input images.npy --report loss.json");
  std::vector<double> own;
  const nlohmann::json report = nlohmann::json::parse(Read("loss.json"));
  for (const auto& layer : report["layers"]) own.push_back(layer["own_sqnr_db"]);
  EXPECT_THAT(own, AllOf(testing::SizeIs(4), testing::Each(testing::Gt(30))));
  EXPECT_TRUE(std::ranges::is_sorted(own));
  ExpectFailure("lowbit compare float.onnx int.onnx --report loss.txt", 2, ".json or .html");
}

TEST_F(Commands, TheExtensionPicksTheTarget) {
  EXPECT_THAT(Succeed("lowbit lower model.onnx -o int.lowbit"), HasSubstr("target generic"));
  EXPECT_THAT(Succeed("lowbit lower model.onnx -o int.XML"), HasSubstr("target openvino"));
  EXPECT_THAT(Succeed("lowbit lower --target onnx-vnni model.onnx -o int.onnx"),
              HasSubstr("target onnx-vnni"));
}

TEST_F(Commands, OutputIsTheSameOnOneThreadAndInPlace) {
  Succeed("lowbit lower model.onnx -o many.onnx --threads 4");
  Succeed("lowbit lower model.onnx -o model.onnx --threads 1");
  EXPECT_TRUE(Read("many.onnx") == Read("model.onnx"));
}

TEST_F(Commands, SummaryGroupsFloatLayersByReason) {
  EXPECT_THAT(Succeed("lowbit lower --keep-float '*conv*' model.onnx -o int.onnx"),
              AllOf(HasSubstr("Integer: 1 of 4"), HasSubstr("Float: 3 layers"),
                    HasSubstr("(and 2 more like it)")));
}

TEST_F(Commands, RequireIntegerWritesTheReportButNoModel) {
  ExpectFailure(
      "lowbit lower model.onnx -o int.onnx --keep-float '*conv2*' --require-integer --report "
      "r.json",
      1, "1 of 4 stay in float");
  EXPECT_FALSE(Exists("int.onnx"));
  const auto report = nlohmann::json::parse(Read("r.json"));
  EXPECT_EQ(report["float_layers"], 1);
  EXPECT_TRUE(report["output"].is_null());
  EXPECT_TRUE(report["layers"][0]["why"].is_null());
  EXPECT_THAT(report["layers"][1]["why"]["reason"].get<std::string>(), HasSubstr("float"));
}

TEST_F(Commands, JsonReportDescribesEachLayer) {
  Succeed("lowbit lower model.onnx -o int.onnx --require-integer --report r.json");
  const auto report = nlohmann::json::parse(Read("r.json"));
  EXPECT_EQ(report["input"]["bytes"], Read("model.onnx").size());
  EXPECT_EQ(report["output"]["bytes"], Read("int.onnx").size());
  ASSERT_EQ(report["layers"].size(), 4);
  for (const auto& layer : report["layers"]) {
    EXPECT_EQ(layer["input"], "u8");
    EXPECT_EQ(layer["accumulator"], "i32");
    EXPECT_THAT(layer["sums"]["bits"].get<int>(), AllOf(testing::Gt(16), testing::Le(32)));
  }
}

TEST_F(Commands, ExplainListsEachLayer) {
  EXPECT_THAT(Succeed("lowbit explain model.onnx --target generic --keep-float '*classifier*'"),
              AllOf(ContainsRegex("conv3.* integer +u8 x i8 +u8 x i8 -> i32 +[0-9]+"),
                    ContainsRegex("classifier.* float +u8 x i8 +f32 x f32 -> f32")));
}

TEST_F(Commands, IntegerOnlyBoundsEachRescaling) {
  EXPECT_THAT(Succeed("lowbit explain model.onnx --target integer-only --report r.json"),
              AllOf(HasSubstr("ERROR IN STEPS"), HasSubstr("each code within 1 step; no float")));
  const auto audit = nlohmann::json::parse(Read("r.json"))["integer_only"];
  EXPECT_THAT(audit["rescaled"][0]["layers"][0].get<std::string>(), HasSubstr("conv1"));
  EXPECT_LT(audit["rescaled"][0]["error"], 0.5);
}

TEST_F(Commands, FoldKeepsWeightsSmallUnlessExpanded) {
  Succeed("lowbit fold model.onnx -o small.onnx && lowbit fold model.onnx -o large.onnx --expand");
  EXPECT_LT(Read("small.onnx").size(), Read("model.onnx").size() * 11 / 10);
  EXPECT_GT(Read("large.onnx").size(), Read("model.onnx").size() * 3);
}

TEST_F(Commands, InputShapePinsADimension) {
  Succeed("lowbit convert model.onnx -o pinned.lowbit --input-shape image=5,1,28,28");
  EXPECT_THAT(Read("pinned.lowbit"), HasSubstr("f32[5,10]"));
}

TEST_F(Commands, OptPrintsAModelThatCanBeRead) {
  const Finished finished = Shell("lowbit opt model.onnx --passes fold-constants --expand");
  EXPECT_THAT(finished.err, HasSubstr("fold-constants: applied"));
  Write("printed.lowbit", finished.out);
  EXPECT_OK(Load(Path("printed.lowbit")));
}

TEST_F(Commands, PassesListsEveryRewrite) {
  const std::string listing = Succeed("lowbit passes");
  for (const Rewrite& rewrite : Registry::Standard().rewrites) {
    EXPECT_THAT(listing, HasSubstr("\n" + rewrite.name + " "));
  }
}

TEST_F(Commands, TheLoweredDemoModelLabelsImagesRightly) {
  Succeed("lowbit lower model.onnx -o int.onnx");
  EXPECT_THAT(Succeed("lowbit run int.onnx --input images.npy -o out"), HasSubstr("f32[8,10]"));
  ASSERT_OK_AND_ASSIGN(const Tensor logits, LoadNpy(Path("out/logits.npy")));
  const std::vector<double> scores = logits.ToReals();
  std::vector<int64_t> labels;
  for (auto row = scores.begin(); row != scores.end(); row += 10) {
    labels.push_back(std::max_element(row, row + 10) - row);
  }
  EXPECT_THAT(labels, testing::ElementsAre(9, 2, 1, 1, 6, 1, 4, 6));  // Fashion-MNIST's own.
}

TEST_F(Commands, VerifyPassesOurLoweringInEveryFormat) {
  for (const std::string lowered : {"int.onnx", "int.xml", "int.lowbit"}) {
    Succeed("lowbit lower model.onnx -o " + lowered);
    EXPECT_THAT(Succeed("lowbit verify model.onnx --input image=images.npy " + lowered),
                HasSubstr("logits"));
  }
}

TEST_F(Commands, VerifyNamesTheLayerWithASpoiledWeight) {
  ASSERT_OK_AND_ASSIGN(const Model model, Load(Path("model.onnx")));
  std::string bytes = Read("model.onnx");
  for (const NodeId node : model.graph.Order()) {
    if (model.graph.op(node).name() != "constant") continue;
    const Tensor& weights = *model.graph.constant(model.graph.output(node));
    if (weights.extents() != Ints{32, 16, 3, 3}) continue;
    bytes[bytes.find(reinterpret_cast<const char*>(weights.data()), 0, weights.size())] ^= 0x40;
  }
  Write("spoiled.onnx", bytes);
  const Finished finished = Shell("lowbit verify model.onnx spoiled.onnx");
  EXPECT_EQ(finished.code, 1);
  EXPECT_THAT(finished.out, HasSubstr("conv2"));
}

TEST_F(Commands, ReportsHoldTheVerification) {
  Succeed("lowbit lower model.onnx -o int.onnx --verify --samples 2 --report r.json");
  const auto verification = nlohmann::json::parse(Read("r.json"))["verification"];
  EXPECT_EQ(verification["verdict"], "passed");
  EXPECT_EQ(verification["samples"], 2);
  Succeed("lowbit lower model.onnx -o int.onnx --verify --samples 1 --report r.html");
  EXPECT_THAT(Read("r.html"), AllOf(HasSubstr("<circle"), HasSubstr(">passed"),
                                    Not(HasSubstr("no check")), Not(HasSubstr("http"))));
}

TEST_F(Commands, AHostileNameStaysText) {
  const std::string name = "<script>\"&";
  ASSERT_OK_AND_ASSIGN(Model model, Load(Path("model.onnx")));
  for (const NodeId node : model.graph.Order()) {
    if (model.graph.op(node).name() == "convolution") model.graph.SetName(node, name);
  }
  ASSERT_OK(Save(model, Path("named.lowbit")));
  Succeed("lowbit lower named.lowbit -o int.xml --verify --samples 1 --report r.html");
  Succeed("lowbit lower named.lowbit -o int.dot --report r.json");

  EXPECT_THAT(Read("r.html"), AllOf(HasSubstr("&lt;script&gt;&quot;&amp;"), Not(HasSubstr(name))));
  EXPECT_THAT(Read("int.dot"), AllOf(HasSubstr("script"), Not(HasSubstr(name))));
  EXPECT_EQ(nlohmann::json::parse(Read("r.json"))["layers"][0]["name"], name);
  pugi::xml_document xml;
  ASSERT_TRUE(xml.load_file(Path("int.xml").c_str()));
  EXPECT_TRUE(xml.child("net").child("layers").find_child_by_attribute("name", name.c_str()));
}

TEST_F(Commands, ControlCharactersAndStrayBytesAreEscaped) {
  Write("odd.lowbit", R"(lowbit 1 @"N" !{"N"="N"} graph(%"N": f32[1,2], %w: f32[2,2]) {
    %y = matmul(%"N", %w) @"N"
    %z = opaque(%y) {domain="org.openvinotoolkit", type="N", version=1,
                     attributes=[k="N"], results=[f32[1,2]]} @"N"
    return %z as "zN" })");
  Write("odd.lowbit", absl::StrReplaceAll(Read("odd.lowbit"), {{"N\"", R"(é\033[2J\001\377")"}}));
  for (const char* command :
       {"lowbit explain odd.lowbit --require-integer --report r.html; cat r.html",
        "lowbit lower odd.lowbit -o o.xml && cat o.xml", "lowbit verify odd.lowbit odd.lowbit",
        "lowbit convert odd.lowbit -o o.dot && cat o.dot", "lowbit run odd.lowbit -o out",
        "lowbit opt odd.lowbit --passes lower-matmul"}) {
    const Finished finished = Shell(command);
    const std::string shown = finished.out + finished.err;
    EXPECT_THAT(shown, HasSubstr("é\\")) << command;
    EXPECT_EQ(shown.find_first_of("\033\001\377"), std::string::npos) << command;
  }
  EXPECT_THAT(Read("o.xml"), Not(HasSubstr("&#")));
}

TEST_F(Commands, MetadataKeysThatLookReservedAreKept) {
  Write("m.lowbit", R"(lowbit 1 !{"onnx:user:onnx:doc"="mine"} graph(%x: f32[1]) { return %x })");
  Succeed("lowbit convert m.lowbit -o a.onnx && lowbit convert a.onnx -o b.xml");
  Succeed("lowbit convert b.xml -o c.onnx");
  EXPECT_THAT(Read("b.xml"), HasSubstr(R"(name="onnx:doc" value="mine")"));
  EXPECT_THAT(Read("c.onnx"), AllOf(HasSubstr("onnx:doc\x12\x04mine"), Not(HasSubstr("user"))));
}

TEST_F(Commands, AnIrInCapitalsFindsItsWeights) {
  Succeed("lowbit convert model.onnx -o m.xml && mv m.xml M.XML && mv m.bin M.BIN");
  Succeed("lowbit lower M.XML -o M.XML && lowbit verify model.onnx M.XML --samples 1");
  EXPECT_FALSE(Exists("M.bin"));
}

TEST_F(Commands, HelpAndVersionSucceed) {
  EXPECT_THAT(Succeed("lowbit --help"), HasSubstr("explain"));
  EXPECT_THAT(Succeed("lowbit lower --help"), HasSubstr("--require-integer"));
  EXPECT_THAT(Succeed("lowbit --version"), ContainsRegex("^lowbit [0-9]+\\."));
}

}  // namespace
}  // namespace lowbit
