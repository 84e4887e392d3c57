#include "lowbit/tools/api/test_vectors.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lowbit/ir/decompose.h"
#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/passes/pipeline.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using Json = nlohmann::json;

// The sums are 1 * 3 + 5 * 4 + 8 = 31 and 1 * -2 + 5 * 1 - 16 = -13.
constexpr absl::string_view kModel = R"(graph(%x: f32[1,2,1]) {
  %q = quantize(%x, f32{0.5}, u8{2}) {high=15}
  %a = dequantize(%q, f32{0.5}, u8{2})
  %w = dequantize(i8[2,2,1]{3, 4, -2, 1}, f32[2,1,1]{0.25, 0.125})
  %s = convolution(%a, %w, f32[2]{1, -1}) @"../../up/conv"
  %c = quantize(%s, f32{0.25}, u8{10})
  %y = dequantize(%c, f32{0.25}, u8{10})
  return %y
})";

class TestVectorsTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK_AND_ASSIGN(graph_, ParseGraph(kModel)); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  void Lower(absl::string_view target, Rescale::Rounding rounding = {}) {
    PassOptions options;
    ASSERT_OK_AND_ASSIGN(options.target, BuiltinTarget(target));
    options.target.rounding = rounding;
    ASSERT_OK(pipeline_.Lower(graph_, options));
  }

  absl::StatusOr<NamedTensors> Dump() {
    const Tensor x = Tensor::FromReals(ElementType::kF32, {1, 2, 1}, {0.5, 2.5});
    return RunAndDump(graph_, {{"x", x}}, pipeline_.evaluator(), folder_);
  }

  Ints Values(const char* role) const {
    const std::filesystem::path file = layer_[role]["file"].get<std::string>();
    EXPECT_FALSE(file.has_parent_path());
    return LoadNpy(folder_ / file).value_or(Tensor()).ToIntegers();
  }

  void ExpectTheLayersIntegers() {
    ASSERT_OK_AND_ASSIGN(const NamedTensors outputs, Dump());
    EXPECT_EQ(outputs.at("y").ToReals(), std::vector<double>({4, -0.75}));
    layer_ = Json::parse(std::ifstream(folder_ / "index.json"))["layers"][0];
    EXPECT_EQ(layer_["name"], "../../up/conv");
    EXPECT_EQ(Values("input"), Ints({3, 7}));
    EXPECT_EQ(Values("weights"), Ints({3, 4, -2, 1}));
    EXPECT_EQ(Values("bias"), Ints({8, -16}));
    EXPECT_EQ(Values("accumulator"), Ints({31, -13}));
    EXPECT_EQ(Values("output"), Ints({26, 7}));
    EXPECT_EQ(layer_["input"]["bits"], 4);
    EXPECT_EQ(layer_["input"]["scale"], 0.5);
    EXPECT_EQ(layer_["input"]["zero_point"], 2);
    EXPECT_EQ(layer_["weights"]["bits"], 3);
    EXPECT_EQ(layer_["output"]["scale"], 0.25);
    EXPECT_EQ(layer_["output"]["zero_point"], 10);
  }

  void ExpectTheScales() {
    EXPECT_EQ(layer_["weights"]["scale"], Json({0.25, 0.125}));
    EXPECT_EQ(layer_["accumulator"]["scale"], Json({0.125, 0.0625}));
  }

  const Pipeline pipeline_{Registry::Standard(), 1};
  const std::filesystem::path folder_ =
      std::filesystem::path(testing::TempDir()) / absl::StrCat("lowbit-vectors-", getpid());
  Graph graph_;
  Json layer_;
};

TEST_F(TestVectorsTest, ExposesTheSumsOfARequantizedOp) {
  Lower("onnx");
  ExpectTheLayersIntegers();
  ExpectTheScales();
  EXPECT_EQ(layer_["op"], "requantized_convolution");
}

TEST_F(TestVectorsTest, FollowsSumsThroughFloatsToTheirCodes) {
  for (const Spelling spelling :
       {Spelling::kDequantize, Spelling::kConvertSubtractMultiply, Spelling::kScaleShift}) {
    SetUp();
    PassOptions options{.skip = {"fuse-requantize", "unsign-convolution"}};
    ASSERT_OK_AND_ASSIGN(options.target, BuiltinTarget("onnx"));
    options.target.dequantize = spelling;
    ASSERT_OK(pipeline_.Lower(graph_, options));
    ExpectTheLayersIntegers();
    ExpectTheScales();
  }
}

TEST_F(TestVectorsTest, FindsTheMultiplierAsAnOpAndAsArithmetic) {
  using enum Rescale::Rounding;
  for (const auto& [rounding, name] :
       {std::pair(kHalfEven, "half-even"), std::pair(kHalfUp, "half-up"),
        std::pair(kDouble, "double")}) {
    SetUp();
    Lower("integer-only", rounding);
    const Json expected = {{"multiplier", 1 << 30}, {"shift", {31, 32}}, {"rounding", name}};
    ExpectTheLayersIntegers();
    EXPECT_EQ(layer_["rescale"], expected);
    ASSERT_OK(DecomposeUnless(
        graph_, [](const Graph& graph, NodeId node) { return !graph.Match<Rescale>(node); }));
    ExpectTheLayersIntegers();
    EXPECT_EQ(layer_["rescale"], expected);
  }
}

TEST_F(TestVectorsTest, AsksForALoweredModel) {
  EXPECT_ERROR(Dump(), "lower it first");
  EXPECT_FALSE(std::filesystem::exists(folder_));
}

}  // namespace
}  // namespace lowbit
