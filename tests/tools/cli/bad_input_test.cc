#include <gmock/gmock.h>

#include <protozero/pbf_writer.hpp>

#include "lowbit/tests/tools/cli/workspace.h"

namespace lowbit {
namespace {

// Just enough of onnx.proto to write broken models. Each function gives fields of a GraphProto.
std::string LengthField(int number, const std::string& payload) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_bytes(number, payload);
  return bytes;
}

std::string Number(int number, int64_t value) {
  std::string bytes;
  protozero::pbf_writer(bytes).add_int64(number, value);
  return bytes;
}

std::string FloatVector(const std::string& name, int length) {
  return LengthField(1, name) +
         LengthField(
             2, LengthField(1, Number(1, 1) + LengthField(2, LengthField(1, Number(1, length)))));
}

std::string Input(const std::string& name, int length) {
  return LengthField(11, FloatVector(name, length));
}

std::string Sum(const std::string& result, const std::string& a, const std::string& b) {
  return LengthField(1, LengthField(1, a) + LengthField(1, b) + LengthField(2, result) +
                            LengthField(3, "make_" + result) + LengthField(4, "Add"));
}

std::string Weight(const std::string& name, int length, int bytes) {
  return LengthField(5, Number(1, length) + Number(2, 1) + LengthField(8, name) +
                            LengthField(9, std::string(bytes, 0)));
}

// A model from x: f32[4] to y: f32[4].
std::string OnnxModel(const std::string& graph) {
  return Number(1, 8) + LengthField(8, Number(2, 13)) +
         LengthField(7, Input("x", 4) + graph + LengthField(12, FloatVector("y", 4)));
}

class BadInput : public Workspace {
 protected:
  void ExpectRefusal(const std::string& arguments, const std::string& words) const {
    Write("old.onnx", "the old output");
    ExpectFailure("lowbit " + arguments + " -o old.onnx", 2, words);
    EXPECT_EQ(Read("old.onnx"), "the old output");
  }

  void ExpectRefusalOfFile(const std::string& contents, const std::string& words) const {
    Write("bad.onnx", contents);
    for (const std::string command : {"lower", "fold", "convert"}) {
      ExpectRefusal(command + " bad.onnx", words);
    }
    ExpectFailure("lowbit explain bad.onnx", 2, "bad.onnx");
  }
};

TEST_F(BadInput, TheModelThatTheOthersSpoilIsGood) {
  Write("good.onnx", OnnxModel(Weight("w", 4, 16) + Sum("y", "x", "w")));
  EXPECT_THAT(Succeed("lowbit lower good.onnx -o out.onnx"), testing::HasSubstr("out.onnx"));
}

TEST_F(BadInput, MissingFile) { ExpectRefusal("lower absent.onnx", "absent.onnx"); }

TEST_F(BadInput, EmptyFile) { ExpectRefusalOfFile("", "empty"); }

TEST_F(BadInput, TruncatedFile) {
  ExpectRefusalOfFile(Read("model.onnx").substr(0, 20000), "truncated");
}

TEST_F(BadInput, FileThatIsNoModel) {
  ExpectRefusalOfFile("Dear reader,\nthis is a letter.\n", "ONNX");
  ExpectRefusalOfFile(Read("images.npy"), "NumPy");
}

TEST_F(BadInput, Cycle) {
  ExpectRefusalOfFile(OnnxModel(Sum("t", "x", "y") + Sum("y", "x", "t")), "cycle");
}

TEST_F(BadInput, ShapeMismatch) {
  ExpectRefusalOfFile(OnnxModel(Input("z", 3) + Sum("y", "x", "z")), "make_y");
}

TEST_F(BadInput, WeightOfTheWrongLength) {
  ExpectRefusalOfFile(OnnxModel(Weight("bias", 4, 12) + Sum("y", "x", "bias")), "bias");
}

TEST_F(BadInput, UnknownNames) {
  ExpectRefusal("lower model.onnx --target abacus", "abacus");
  ExpectRefusal("lower model.onnx --allow guesswork", "guesswork");
  ExpectRefusal("lower model.onnx --skip breakfast", "breakfast");
  ExpectRefusal("lower model.onnx --keep-input nothing", "nothing");
  ExpectRefusal("lower model.onnx --input-shape picture=1,1,28,28", "picture");
  ExpectRefusal("opt model.onnx --passes polish", "polish");
}

TEST_F(BadInput, MalformedOptions) {
  ExpectRefusal("lower model.onnx --quickly", "--quickly");
  ExpectRefusal("lower model.onnx --threads -1", "--threads");
  ExpectRefusal("lower model.onnx --input-shape image=one", "NAME=1,3,224,224");
  ExpectRefusal("lower model.onnx --report report.txt", ".json or .html");
  ExpectFailure("lowbit lower model.onnx", 2, "--output");
  ExpectFailure("lowbit lower model.onnx -o out.txt", 2, ".onnx");
  ExpectFailure("lowbit lift model.onnx", 2, "lift");
  EXPECT_EQ(Shell("lowbit").code, 2);
}

TEST_F(BadInput, MistakeInAProfileIsNamedWithItsFile) {
  Write("chip.json", R"({"version": 1, "name": "chip", "colour": "red"})");
  ExpectRefusal("lower model.onnx --target chip.json", "chip.json");
  ExpectRefusal("lower model.onnx --target chip.json", "colour");
}

TEST_F(BadInput, InputsOfARun) {
  ExpectFailure("lowbit run model.onnx -o out", 2, "image");
  ExpectFailure("lowbit run model.onnx --input photo=images.npy -o out", 2, "image");
  ExpectFailure("lowbit run model.onnx --input image=model.onnx -o out", 2, "model.onnx");
  EXPECT_FALSE(Exists("out"));
}

TEST_F(BadInput, FailedWriteLeavesTheOldOutputAndNoOtherFile) {
  Write("old.onnx", "the old output");
  ExpectFailure("ulimit -f 8; lowbit lower model.onnx -o old.onnx", 2, "old.onnx");
  EXPECT_EQ(Read("old.onnx"), "the old output");
  EXPECT_EQ(Succeed("LC_ALL=C ls -A"),
            ".err\n.out\nfloat.onnx\nimages.npy\nmodel.onnx\nold.onnx\n");
}

}  // namespace
}  // namespace lowbit
