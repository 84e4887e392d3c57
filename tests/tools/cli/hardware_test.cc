// The hand-off to hardware, through the command line.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "lowbit/ir/formats/npy.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/tools/cli/workspace.h"

namespace lowbit {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// Two sums of 4-bit codes: in [0, 150] and in [-45, 90].
constexpr char kTwoSums[] = R"(lowbit 1
graph(%q: u4[1,2]) {
  %x = dequantize(%q, f32{1})
  %w = dequantize(i8[2,2]{8, -3, 2, 6}, f32{1})
  %y = matmul(%x, %w) @dense
  return %y
})";

// Binary activations and weights, and then ternary weights.
constexpr char kBinaryNetwork[] = R"(lowbit 1
graph(%x: f32[1,3]) {
  %c = greater_equal(%x, f32{0})
  %q = where(%c, i8{1}, i8{-1})
  %a = dequantize(%q, f32{0.5})
  %w = dequantize(i8[3,2]{1, -1, -1, -1, 1, 1}, f32{0.1})
  %s = matmul(%a, %w) @first
  %n = batch_norm(%s, f32[2]{1.5, -2}, f32[2]{0.04, 0.02}, f32[2]{0, 0}, f32[2]{4, 9})
  %d = greater_equal(%n, f32{0})
  %r = where(%d, i8{1}, i8{-1})
  %b = dequantize(%r, f32{0.5})
  %v = dequantize(i8[2,2]{1, 0, -1, 1}, f32{0.3})
  %y = matmul(%b, %v) @second
  return %y
})";

class Hardware : public Workspace {
 protected:
  void WriteProfile(const std::string& keys) const {
    Write("chip.json", R"({"version": 1, "name": "chip", "base": "generic", )" + keys + "}");
  }

  void WriteIntegers(const std::string& name, const Ints& extents, const Ints& values) const {
    ASSERT_OK(SaveNpy(Tensor::FromIntegers(ElementType::kI64, extents, values), Path(name)));
  }

  Tensor ReadTensor(const std::string& name) const { return LoadNpy(Path(name)).value(); }
};

TEST_F(Hardware, ABitBudgetIsChecked) {
  Write("net.lowbit", kTwoSums);
  WriteProfile(R"("accumulator_bits": 9)");
  Succeed("lowbit explain net.lowbit --target chip.json --require-integer");
  Succeed("lowbit lower net.lowbit -o int.lowbit");
  WriteProfile(R"("accumulator_bits": 8)");
  const Finished refused = Shell("lowbit explain net.lowbit --target chip.json --require-integer");
  EXPECT_EQ(refused.code, 1);
  EXPECT_THAT(refused.out, HasSubstr("[-45, 150], which does not fit 8 bits"));
  ExpectFailure("lowbit explain int.lowbit --target chip.json --require-integer", 1,
                "the sums of dense are not proved to fit 8 bits");
}

// The second channel reaches only the codes 0 and 1, so the sum is at most 15 + 100.
TEST_F(Hardware, TheBudgetCountsWhatEachChannelCanReach) {
  Write("net.lowbit", R"(lowbit 1
graph(%q: u4[1,2]) {
  %x = dequantize(%q, f32[1,2]{1, 0.06})
  %r = quantize(%x, f32{1}) {high=15}
  %a = dequantize(%r, f32{1})
  %w = dequantize(i8[2,1]{1, 100}, f32{1})
  %y = matmul(%a, %w)
  return %y
})");
  WriteProfile(R"("accumulator_bits": 8)");
  Succeed("lowbit explain net.lowbit --target chip.json --require-integer --report r.json");
  EXPECT_EQ(nlohmann::json::parse(Read("r.json"))["layers"][0]["sums"]["high"], 115);
}

TEST_F(Hardware, AProfileThatDoesNotFitNamesItsKey) {
  for (const auto& [keys, words] :
       {std::pair(R"("accumulator_bits": 3)", "accumulator_bits: found 3; expected a whole number"),
        {R"("accumulator_bits": 65)", "from 4 to 64"},
        {R"("accumulator_bits": 40, "accumulator": "i32")", "accumulator_bits: an accumulator of"},
        {R"("overflow": "wrap")", "overflow: this key needs accumulator_bits"},
        {R"("accumulator_bits": 8, "overflow": "clip")", "overflow: found \"clip\""}}) {
    WriteProfile(keys);
    ExpectFailure("lowbit explain model.onnx --target chip.json", 2, words);
  }
}

TEST_F(Hardware, ADataSetGivesAccuracyAndOverflows) {
  Write("net.lowbit", kTwoSums);
  WriteIntegers("q.npy", {3, 1, 2}, {15, 15, 1, 0, 0, 4});
  WriteIntegers("labels.npy", {3}, {0, 0, 1});
  EXPECT_EQ(Succeed("lowbit run net.lowbit --input q.npy --labels labels.npy"),
            "Top-1: 3 of 3 (100.00%)\n");
  WriteProfile(R"("accumulator_bits": 8, "overflow": "wrap")");
  for (const std::string file : {"wrap.lowbit", "wrap.onnx"}) {
    Succeed("lowbit lower net.lowbit --target chip.json -o " + file);
    EXPECT_THAT(Succeed("lowbit run --input q.npy --labels labels.npy -o out " + file),
                HasSubstr("Top-1: 2 of 3"));
    EXPECT_EQ(ReadTensor("out/y.npy").extents(), (Ints{3, 1, 2}));
    EXPECT_EQ(ReadTensor("out/y.npy").ToIntegers(), (Ints{-106, 45, 8, -3, 8, 24}));
  }
  WriteProfile(R"("accumulator_bits": 8, "overflow": "saturate")");
  Succeed("lowbit lower net.lowbit --target chip.json -o chip.lowbit");
  WriteIntegers("rows.npy", {3, 2}, {15, 15, 1, 0, 0, 4});
  EXPECT_THAT(Succeed("lowbit run chip.lowbit --input rows.npy -o out"),
              HasSubstr("Overflows in dense: 1 of 6"));
  EXPECT_EQ(ReadTensor("out/y.npy").extents(), (Ints{3, 2}));
  EXPECT_EQ(ReadTensor("out/y.npy").ToIntegers(), (Ints{127, 45, 8, -3, 8, 24}));
  ExpectFailure("lowbit convert chip.lowbit -o chip.onnx", 2, "only a .lowbit file");
}

TEST_F(Hardware, SamplesOrLabelsThatDoNotFitAreNamed) {
  Write("net.lowbit", kTwoSums);
  WriteIntegers("q.npy", {2, 1, 2}, {1, 2, 3, 16});
  ExpectFailure("lowbit run net.lowbit --input q.npy -o out", 2, "sample 1: input 'q'");
  WriteIntegers("q.npy", {2, 3}, {1, 2, 3, 4, 5, 6});
  ExpectFailure("lowbit run net.lowbit --input q.npy -o out", 2, "input q: it is i64[2,3]");
  WriteIntegers("q.npy", {2, 2}, {1, 2, 3, 4});
  for (const Ints& labels : {Ints{0, 1, 1}, Ints{0, 1, 1, 0}, Ints{0, 2}}) {
    WriteIntegers("labels.npy", {std::ssize(labels)}, labels);
    ExpectFailure("lowbit run net.lowbit --input q.npy --labels labels.npy", 2, "labels: ");
  }
}

TEST_F(Hardware, VectorsAreWrittenAsHexAndAsC) {
  Write("net.lowbit", kTwoSums);
  WriteIntegers("q.npy", {2, 1, 2}, {15, 15, 1, 0});
  Succeed("lowbit lower net.lowbit -o int.lowbit");
  Succeed("lowbit run int.lowbit --input q.npy --dump v --dump-format HEX");
  EXPECT_EQ(Read("v/000_dense.weights.hex"), "08\n1d\n02\n06\n");
  EXPECT_EQ(Read("v/000_dense.accumulator.hex"), "096\n02d\n008\n1fd\n");
  EXPECT_EQ(nlohmann::json::parse(Read("v/index.json"))["layers"][0]["accumulator"]["bits"], 9);
  Succeed("lowbit run int.lowbit --input q.npy --dump v --dump-format c");
  EXPECT_THAT(Read("v/000_dense.accumulator.h"),
              HasSubstr("int32_t lowbit_000_dense_accumulator[4] = {\n  150, 45, 8, -3,\n};"));
}

TEST_F(Hardware, TheIndexHasWindowsAndUnits) {
  Succeed("lowbit lower model.onnx -o chip.lowbit --target thresholds --require-integer --verify");
  Succeed("lowbit run chip.lowbit --input images.npy --dump v");
  const nlohmann::json index = nlohmann::json::parse(Read("v/index.json"));
  const nlohmann::json& first = index["layers"][0];
  EXPECT_EQ(first["strides"], nlohmann::json({2, 2}));
  EXPECT_EQ(first["pads_end"], nlohmann::json({1, 1}));
  EXPECT_EQ(first["groups"], 1);
  EXPECT_EQ(index["units"][0]["inputs"][0]["id"], first["accumulator"]["id"]);
  std::vector<std::string> ops;
  for (const nlohmann::json& unit : index["units"]) ops.push_back(unit["op"]);
  EXPECT_THAT(ops, testing::IsSupersetOf({"multi_threshold", "max_pool", "add"}));
}

TEST_F(Hardware, ExplainGivesTrueWidthsAndCosts) {
  Write("net.lowbit", kBinaryNetwork);
  EXPECT_THAT(Succeed("lowbit explain net.lowbit"),
              AllOf(ContainsRegex("first .* bipolar x bipolar .* 3 +6 +6 +6\n"),
                    ContainsRegex("second .* bipolar x ternary .* 3 +4 +8 +8\n"),
                    HasSubstr("Total: 10 MACs, 14 bit operations, 10 weights in 2 B"),
                    Not(HasSubstr("PAIRS"))));
  EXPECT_THAT(Succeed("lowbit explain model.onnx"), HasSubstr("PAIRS"));
}

TEST_F(Hardware, AProfileGetsTheTypesThatItListsFirst) {
  Write("net.lowbit", kBinaryNetwork);
  WriteProfile(R"("ops": [{"names": ["matmul"], "ports": [{"types": ["i4", "i8"]},
                                                          {"types": ["i2", "i8"]}]}])");
  EXPECT_THAT(Succeed("lowbit explain net.lowbit --target chip.json"), HasSubstr("i4 x i2 -> i32"));
  WriteProfile(R"("ops": [{"names": ["matmul"], "ports": [{"types": ["i1"]}]}])");
  EXPECT_THAT(Succeed("lowbit explain net.lowbit --target chip.json"),
              AllOf(HasSubstr("Integer: 1 of 2"), ContainsRegex("second: .*codes-too-wide")));
}

TEST_F(Hardware, FinnGetsItsOwnOps) {
  Write("net.lowbit", kBinaryNetwork);
  Succeed("lowbit lower net.lowbit -o finn.onnx --target finn --require-integer");
  EXPECT_THAT(Read("finn.onnx"), AllOf(HasSubstr("XnorPopcountMatMul"), HasSubstr("TERNARY"),
                                       HasSubstr("MultiThreshold"), Not(HasSubstr("BatchNorm"))));
  Succeed("lowbit verify net.lowbit finn.onnx");
  EXPECT_THAT(Succeed("lowbit lower model.onnx -o finn.onnx --target finn"),
              HasSubstr("input image is f32[1,1,28,28]"));
  EXPECT_THAT(Read("finn.onnx"), AllOf(HasSubstr("Im2Col"), HasSubstr("MaxPoolNHWC")));
  Succeed("lowbit verify model.onnx finn.onnx --input-shape image=1,1,28,28");
}

TEST_F(Hardware, QonnxIsWrittenFromAnySource) {
  Succeed("lowbit convert model.onnx -o model.xml && lowbit lower model.onnx -o int.onnx");
  for (const std::string source : {"model.onnx", "model.xml", "int.onnx"}) {
    Succeed("lowbit convert --dialect qonnx -o q.onnx " + source);
    EXPECT_THAT(Succeed("lowbit convert q.onnx -o plain.onnx"), HasSubstr("the source is QONNX"));
    Succeed("lowbit verify model.onnx q.onnx");
  }
  EXPECT_THAT(Succeed("lowbit convert model.onnx -o plain.onnx"), Not(HasSubstr("QONNX")));
  ExpectFailure("lowbit convert model.onnx -o q.xml --dialect qonnx", 2, "needs an .onnx file");
}

TEST_F(Hardware, QonnxHasAnOpForEachKindOfQuantizer) {
  Write("net.lowbit", R"(lowbit 1
graph(%x: f32[4,8]) {
  %c = greater_equal(%x, f32{0})
  %s = where(%c, i8{1}, i8{-1})
  %a = dequantize(%s, f32{0.5})
  %f = quantize(%x, f32{0.01}) {type=f8e4m3}
  %b = dequantize(%f, f32{0.01})
  %w = quantize(%x, f32{0.01}) {type=f32}
  %t = quantize(%w, f32{4}) {rounding=floor, high=15}
  %d = dequantize(%t, f32{0.04})
  return %a, %b, %d
})");
  Succeed("lowbit convert net.lowbit -o q.onnx --dialect qonnx");
  Succeed("lowbit convert q.onnx -o again.onnx --dialect qonnx");
  EXPECT_THAT(Read("again.onnx"), AllOf(HasSubstr("BipolarQuant"), HasSubstr("FloatQuant"),
                                        HasSubstr("Trunc"), Not(HasSubstr("Linear"))));
  Succeed("lowbit verify net.lowbit again.onnx");
}

}  // namespace
}  // namespace lowbit
