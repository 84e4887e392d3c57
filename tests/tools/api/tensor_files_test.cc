#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/escaping.h"
#include "lowbit/ir/formats/npy.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/lowbit.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

using enum ElementType;
using testing::ElementsAre;

// numpy.savez_compressed(x=[1.5, -2.0], labels=uint8(i * i % 7 + i // 100 * 9 for i < 600))
constexpr absl::string_view kCompressed =
    "UEsDBC0AAAAIAAAAIQCwmMVB//////////8FABQAeC5ucHkBABAAkAAAAAAAAABNAAAAAAAAAJvsF+obEMnIUMZQrZ6S"
    "WpxcpG6loG6TZqGuo6Cell9UUpSYF59flJIKEndLzClOBYoXZyQWpAL5GkY6mjoKtQoUAC4GMPhhD6EZDgAAUEsDBC0A"
    "AAAIAAAAIQA5wqed//////////8KABQAbGFiZWxzLm5weQEAEADYAgAAAAAAAH0AAAAAAAAAm+wX6hsQychQxlCtnpJa"
    "nFykbqWgXlNqqK6joJ6WX1RSlJgXn1+UkgoSd0vMKU4FihdnJBakAvkaZgYGOpo6CrUKZAMuBkYWJiYWRppSvNzcvFyc"
    "XDSlRMSEhYTFRGhKyUjLyMvKytOUUtVQU9NQVaEppa9vqKerZ0hTCgBQSwECLQMtAAAACAAAACEAsJjFQU0AAACQAAAA"
    "BQAAAAAAAAAAAAAAgAEAAAAAeC5ucHlQSwECLQMtAAAACAAAACEAOcKnnX0AAADYAgAACgAAAAAAAAAAAAAAgAGEAAAA"
    "bGFiZWxzLm5weVBLBQYAAAAAAgACAGsAAAA9AQAAAAA=";
// numpy.savez([1.5, -2.0])
constexpr absl::string_view kPlain =
    "UEsDBC0AAAAAAAAAIQCwmMVB//////////8JABQAYXJyXzAubnB5AQAQAJAAAAAAAAAAkAAAAAAAAACTTlVNUFkBAHYA"
    "eydkZXNjcic6ICc8ZjgnLCAnZm9ydHJhbl9vcmRlcic6IEZhbHNlLCAnc2hhcGUnOiAoMiwpLCB9ICAgICAgICAgICAg"
    "ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgCgAAAAAAAPg/AAAAAAAAAMBQSwEC"
    "LQMtAAAAAAAAACEAsJjFQZAAAACQAAAACQAAAAAAAAAAAAAAgAEAAAAAYXJyXzAubnB5UEsFBgAAAAABAAEANwAAAMsA"
    "AAAAAA==";

class TensorFiles : public testing::Test {
 protected:
  TensorFiles() { std::filesystem::create_directories(folder_); }
  ~TensorFiles() override { std::filesystem::remove_all(folder_); }

  static Graph Taking(absl::string_view inputs) {
    return ParseGraph(absl::StrCat("graph(", inputs, ") { return %x }")).value();
  }

  std::string Archive(absl::string_view base64, size_t spoiled = SIZE_MAX) const {
    std::string bytes;
    absl::Base64Unescape(base64, &bytes);
    if (spoiled < bytes.size()) bytes[spoiled] ^= 0x15;
    EXPECT_OK(WriteFile(folder_ + "a=b.npz", bytes));
    return folder_ + "a=b.npz";
  }

  std::string folder_ = absl::StrCat(testing::TempDir(), "lowbit-tensor-files-", getpid(), "/");
};

TEST_F(TensorFiles, AnArchiveGivesItsArraysByNameOrInOrder) {
  for (const absl::string_view archive : {kCompressed, kPlain}) {
    for (const char* prefix : {"", "x="}) {
      ASSERT_OK_AND_ASSIGN(const NamedTensors inputs,
                           LoadInputs(Taking("%x: f32[2]"), {prefix + Archive(archive)}));
      ASSERT_EQ(inputs.size(), 1);
      EXPECT_TRUE(inputs.at("x") == Tensor::FromReals(kF32, {2}, {1.5, -2}));
    }
  }
  const Graph both = Taking("%x: f32[2], %labels: u8[600]");
  ASSERT_OK_AND_ASSIGN(const NamedTensors inputs, LoadInputs(both, {Archive(kCompressed)}));
  for (int i = 0; i < 600; ++i) ASSERT_EQ(inputs.at("labels").Integer(i), i * i % 7 + i / 100 * 9);
  EXPECT_ERROR(LoadInputs(both, {Archive(kPlain)}), "no array named x or labels");
}

TEST_F(TensorFiles, ADamagedArchiveNeverGivesOtherValues) {
  const Graph graph = Taking("%x: f32[2], %labels: u8[600]");
  ASSERT_OK_AND_ASSIGN(const NamedTensors whole, LoadInputs(graph, {Archive(kCompressed)}));
  int refused = 0;
  for (size_t at = 0; at < kCompressed.size() / 4 * 3; ++at) {
    const absl::StatusOr<NamedTensors> inputs = LoadInputs(graph, {Archive(kCompressed, at)});
    refused += inputs.ok() ? 0 : 1;
    for (const auto& [name, tensor] : inputs.value_or(NamedTensors())) {
      EXPECT_TRUE(tensor == whole.at(name)) << at;
    }
  }
  EXPECT_GT(refused, 200);
}

TEST_F(TensorFiles, InputsTakeTheTypeOfTheModel) {
  const Tensor reals = Tensor::FromReals(kF32, {2}, {1.01, -2});
  for (const auto& [input, nearest] : {std::pair{"%x: bf16[2]", 1.0078125}, {"%x: f8e4m3[2]", 1}}) {
    ASSERT_OK_AND_ASSIGN(const NamedTensors fitted, FitInputs(Taking(input), {{"x", reals}}));
    EXPECT_OK(Evaluator().RunNamed(Taking(input), fitted));
    EXPECT_THAT(fitted.at("x").ToReals(), ElementsAre(nearest, -2));
  }
  const Graph narrow = Taking("%x: i4[2]");
  EXPECT_EQ(FitInputs(narrow, {{"x", Tensor::List({-8, 7})}})->at("x").element(), kI4);
  EXPECT_ERROR(FitInputs(narrow, {{"x", Tensor::List({0, 8})}}), "cannot hold 8");
  EXPECT_EQ(FitInputs(narrow, {{"x", reals}})->at("x").element(), kF32);
}

TEST_F(TensorFiles, NamesKeepTheirLetters) {
  ASSERT_OK_AND_ASSIGN(const auto paths, TensorPaths({"выход", "输出", "a\xFF\n"}, "d", {}));
  EXPECT_EQ(paths.at("выход"), "d/выход.npy");
  EXPECT_EQ(paths.at("输出"), "d/输出.npy");
  EXPECT_EQ(paths.at("a\xFF\n"), "d/a__.npy");
}

}  // namespace
}  // namespace lowbit
