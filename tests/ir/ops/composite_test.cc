// tests/runtimes compares the values of composites with those of the runtimes.
#include "lowbit/ir/ops/composite.h"

#include <gmock/gmock.h>

#include "lowbit/ir/packing.h"
#include "lowbit/kernels/evaluator.h"
#include "lowbit/tests/ir/ops/one_op.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tools/testing/samples.h"

namespace lowbit {
namespace {

using testing::ElementsAre;

TEST(CompositeTest, NamesWhatItCannotDecompose) {
  const Row rows[] = {
      {"f32[2,8]",
       R"((%a, u8[3]{1, 2, 3}, f32[1]{1}) {type="MatMulNBits", attributes=[K=8, N=1, block_size=8])",
       "its input 1 has 3 bytes; expected 4"},
      {"f32[2,8] u8[4]",
       R"((%a, %b, f32[1]{1}) {type="MatMulNBits", attributes=[K=8, N=1, block_size=8])",
       "its input 1 is no constant of u8"},
      {"f32[2,8] u8[4]", R"((%a, %b, f32[1]{1}) {type="MatMulNBits", attributes=[bits=3])",
       "'bits' is 3"},
      {"f32[2,3,8]", R"((%a, %a, %a) {type="MultiHeadAttention")", "'num_heads' is 0 or missing"},
      {"f32[2,3,8]", R"((%a, %a, %a) {type="MultiHeadAttention", attributes=[num_heads=3])",
       "does not split into 3 heads"},
      {"f32[2,3,8]",
       R"((%a, %a, %a, _, _, _, _, _, %a) {type="MultiHeadAttention", attributes=[num_heads=2])",
       "its input 8 is not supported"},
      {"f32[4]", R"((%a) {type="QuickGelu", attributes=[beta=1.0])",
       "attribute 'beta' is not supported"},
      {"f32[4]", R"((%a) {type="QuickGelu", attributes=[alpha=1])", "'alpha' has the wrong type"},
      {"f32[4]", R"((%a, %a, %a) {type="SkipLayerNormalization", outputs=[1])",
       "its output 1 is not supported"},
  };
  for (const Row& row : rows) {
    EXPECT_ERROR(
        GraphOf(row.inputs, absl::StrCat("composite", row.body, R"(, domain="com.microsoft"})")),
        std::string(row.expected));
  }
}

// A file may hold any operands and attributes. What Infer accepts must then be safe to compute.
TEST(CompositeTest, SurvivesAnyOperands) {
  const std::pair<const char*, std::vector<const char*>> kinds[] = {
      {"Attention", {"num_heads"}},
      {"Attention", {"q_num_heads", "kv_num_heads", "is_causal", "qk_matmul_output_mode"}},
      {"DynamicQuantizeLSTM", {"hidden_size"}},
      {"EmbedLayerNormalization", {}},
      {"FusedConv", {"group"}},
      {"FusedMatMul", {"transBatchA", "transB"}},
      {"GatherBlockQuantized", {"bits", "block_size", "quantize_axis"}},
      {"GroupNormalization", {"num_groups"}},
      {"GroupQueryAttention", {"num_heads", "kv_num_heads", "do_rotary"}},
      {"MatMulBnb4", {"K", "N", "block_size", "quant_type"}},
      {"MatMulNBits", {"K", "N", "block_size", "bits"}},
      {"MultiHeadAttention", {"num_heads", "unidirectional"}},
      {"OneHot", {"axis"}},
      {"QAttention", {"num_heads"}},
      {"RotaryEmbedding", {"num_heads", "interleaved"}}};
  const Evaluator evaluator(KernelRegistry::Standard(), 1);
  Random random(1);
  int accepted = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const auto& [type, names] = kinds[trial % std::size(kinds)];
    Composite op = {std::string(random.Chance(0.5) ? kMicrosoftDomain : ""), type};
    for (const char* name : names) {
      op.attributes.push_back({name, random.OneOf<int64_t>({1, 1, 1, 1, 2, 2, 4, 8, 0, -1, 1 << 30,
                                                            INT64_MAX, INT64_MIN})});
    }
    Tensors operands(random.Chance(0.7) ? random.Integer(2, 4) : random.Integer(0, 12));
    for (Tensor& operand : operands) {
      if (random.Chance(0.1)) continue;
      Ints extents(random.OneOf({0, 1, 2, 3, 3, 3, 4}));
      for (int64_t& extent : extents) extent = random.OneOf({0, 1, 2, 2, 2, 2, 2, 4});
      const auto element =
          random.OneOf({ElementType::kF32, ElementType::kF32, ElementType::kU8, ElementType::kI32});
      operand = Tensor::FromIntegers(element, extents, Ints(ElementCount(extents), 1));
    }
    const absl::Status status = evaluator.Apply(op, operands).status();
    EXPECT_FALSE(absl::IsInternal(status)) << type << ": " << status;
    accepted += status.ok() ? 1 : 0;
  }
  EXPECT_GT(accepted, 10);
}

TEST(PackingTest, ViewsKeepTheCodes) {
  const Tensor bytes = Tensor::FromIntegers(ElementType::kU8, {4}, {0x21, 0x43, 0x65, 0x87});
  const Tensor codes = Reinterpreted(bytes, ElementType::kU4, {2, 4});
  EXPECT_THAT(WithHalvesSwapped(codes).ToIntegers(), ElementsAre(2, 1, 4, 3, 6, 5, 8, 7));
  const Tensor cut = WithRowLength(codes, 3);
  EXPECT_THAT(cut.ToIntegers(), ElementsAre(1, 2, 3, 5, 6, 7));
  EXPECT_EQ(cut.Integer(5), 7);
  EXPECT_THAT(Reinterpreted(WithRowLength(cut, 4), ElementType::kU8, {4}).ToIntegers(),
              ElementsAre(0x21, 0x03, 0x65, 0x07));
  EXPECT_THAT(Repeated(Tensor::Scalar(ElementType::kI4, -3), {21}).ToIntegers(), testing::Each(-3));
}

TEST(PackingTest, NormalFloatsRoundToTheNearestLevel) {
  EXPECT_EQ(LevelsOf(ElementType::kNF4).Real(8), 0.0795803F);
  EXPECT_EQ(RoundTo(ElementType::kNF4, 0.039), 0);
  EXPECT_EQ(RoundTo(ElementType::kNF4, 0.041), 0.0795803F);
  EXPECT_EQ(RoundTo(ElementType::kNF4, -7), -1);
}

}  // namespace
}  // namespace lowbit
