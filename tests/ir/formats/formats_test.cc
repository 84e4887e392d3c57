#include "lowbit/ir/formats/formats.h"

#include <filesystem>

#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/kernels/everywhere.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

constexpr absl::string_view kPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\n";
constexpr absl::string_view kModel =
    "lowbit 1 graph(%x: f32[N,2]) { %y = add(%x, f32[2]{1, 2}) return %y }";

std::string PathOf(absl::string_view name) {
  return absl::StrCat(testing::TempDir(), "formats_test_", name);
}

absl::StatusOr<Model> LoadBytes(absl::string_view name, absl::string_view bytes,
                                const LoadOptions& options = {}) {
  LOWBIT_RETURN_IF_ERROR(WriteFile(PathOf(name), std::string(bytes)));
  return Load(PathOf(name), options);
}

TEST(FormatsTest, SavesAndLoadsByExtension) {
  ASSERT_OK_AND_ASSIGN(const Model model, DecodeText(kModel, ""));
  for (const char* name : {"m.ONNX", "m.xml", "m.lowbit"}) {
    ASSERT_OK_AND_ASSIGN(const SaveSummary saved, Save(model, PathOf(name)));
    int64_t bytes_read = 0;
    ASSERT_OK_AND_ASSIGN(const Model read, Load(PathOf(name), {.input_shapes = {{"x", {5, 2}}},
                                                               .bytes_read = &bytes_read}));
    EXPECT_EQ(bytes_read, saved.bytes);
    const NodeId output = read.graph.results()[0];
    EXPECT_EQ(read.graph.name(output), "y");
    EXPECT_EQ(ToString(read.graph.type(read.graph.input(output, 0))), "f32[5,2]");
  }
  EXPECT_ERROR(Save(model, PathOf("m.pt")), "the extension names no format");
}

TEST(FormatsTest, SavesADeclaredTypeThatNoRunCouldHave) {
  ASSERT_OK_AND_ASSIGN(
      const Model model,
      DecodeText("lowbit 1 graph(%x: f32[*]) { %a, %b = split(%x) {count=2} : f32, f32 return %a }",
                 ""));
  EXPECT_OK(Save(model, PathOf("split.lowbit")));
  EXPECT_OK(Save(model, PathOf("split.xml")));
  EXPECT_OK(Save(model, PathOf("split.onnx")));
}

TEST(FormatsTest, WritesEqualLazyConstantsOnce) {
  constexpr int64_t kSize = 10000;
  const Tensor common = UniformTensor(ElementType::kF32, {kSize}, 1, 2);
  std::vector<double> values = common.ToReals();
  values.back() = 0;
  const Tensor other = Tensor::FromReals(ElementType::kF32, {kSize}, values);
  Model model;
  GraphBuilder builder(model.graph);
  ValueId sum = builder.Input("x", common.type());
  for (const Tensor& term : {common, common, other, common}) {
    sum = builder.Add(kAdd, {sum, builder.Constant(AsLazy(term))});
  }
  builder.Output("y", sum);
  for (const char* name : {"twins.onnx", "twins.xml"}) {
    ASSERT_OK_AND_ASSIGN(const SaveSummary saved, Save(model, PathOf(name)));
    EXPECT_LT(saved.bytes, 3 * common.byte_size());
    ASSERT_OK_AND_ASSIGN(const Model read, Load(PathOf(name)));
    EXPECT_TRUE(Evaluator().Run(read.graph, {common}).value() ==
                Evaluator().Run(model.graph, {common}).value());
  }
}

TEST(FormatsTest, SaysWhatAWrongFileIs) {
  for (const char* name : {"bad.onnx", "bad.xml", "bad.lowbit"}) {
    EXPECT_ERROR(LoadBytes(name, ""), absl::StrCat(name, ": the file is empty"));
    EXPECT_ERROR(LoadBytes(name, kPointer), "Git LFS pointer");
    EXPECT_ERROR(LoadBytes(name, "PK\3\4...."), "this is a zip archive");
    EXPECT_ERROR(LoadBytes(name, "<!doctype html><p>404"), "this is a web page");
  }
  EXPECT_ERROR(LoadBytes("bad.onnx", "<?xml version=\"1.0\"?><net/>"), "should end in .xml");
  EXPECT_ERROR(LoadBytes("bad.xml", kModel), "is a lowbit text file, not an OpenVINO IR");
  EXPECT_ERROR(LoadBytes("bad.dot", "digraph {}"), "can write a Graphviz drawing, but not read");
}

TEST(FormatsTest, SaysWhatIsWrongWithTheWeightsFile) {
  ASSERT_OK_AND_ASSIGN(const Model model, DecodeText(kModel, ""));
  ASSERT_OK(Save(model, PathOf("w.xml")));
  ASSERT_OK(WriteFile(PathOf("w.bin"), std::string(kPointer)));
  EXPECT_ERROR(Load(PathOf("w.xml")), "w.bin: this is a Git LFS pointer");
  ASSERT_OK(WriteFile(PathOf("w.bin"), "abc"));
  EXPECT_ERROR(Load(PathOf("w.xml")), "w.bin has only 3");
  std::filesystem::remove(PathOf("w.bin"));
  EXPECT_ERROR(Load(PathOf("w.xml")), "w.bin is missing");
}

TEST(FormatsTest, ChecksPinnedShapes) {
  EXPECT_ERROR(LoadBytes("p.lowbit", kModel, {.input_shapes = {{"z", {1, 2}}}}),
               "no input named 'z'; the inputs are x");
  EXPECT_ERROR(LoadBytes("p.lowbit", kModel, {.input_shapes = {{"x", {1, 3}}}}),
               "'x' is f32[N,2], which cannot have the shape [1,3]");
}

}  // namespace
}  // namespace lowbit
