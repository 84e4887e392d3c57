#include "lowbit/ir/formats/npy.h"

#include "lowbit/passes/quantization/layer.h"
#include "lowbit/tests/support/expect.h"

namespace lowbit {
namespace {

SharedBytes Npy(char version, absl::string_view header, const std::string& data) {
  std::string length(version == 1 ? 2 : 4, '\0');
  length[0] = static_cast<char>(header.size());
  return Share(absl::StrCat("\x93NUMPY", std::string{version, 0}, length, header, data));
}

TEST(NpyTest, ReadsEveryVersion) {
  for (const char version : {'\1', '\2', '\3'}) {
    ASSERT_OK_AND_ASSIGN(
        const Tensor tensor,
        DecodeNpy(Npy(version, "{'descr': '|i1', 'fortran_order': False, 'shape': (2L,), }",
                      {1, '\xFE'})));
    EXPECT_TRUE(tensor == Tensor::FromIntegers(ElementType::kI8, {2}, {1, -2}));
  }
}

TEST(NpyTest, ReadsFortranOrderAndBigEndian) {
  ASSERT_OK_AND_ASSIGN(const Tensor tensor,
                       DecodeNpy(Npy(1, R"({"shape":(2,3),"fortran_order":True,"descr":">u2"})",
                                     {0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0})));
  EXPECT_TRUE(tensor == Tensor::FromIntegers(ElementType::kU16, {2, 3}, {1, 2, 3, 4, 5, 256}));
}

TEST(NpyTest, SavesInATypeThatNumpyHas) {
  const std::string path = testing::TempDir() + "npy_test.npy";
  for (const auto& [type, stored] : {std::pair(ElementType::kF64, ElementType::kF64),
                                     {ElementType::kI4, ElementType::kI8},
                                     {ElementType::kBF16, ElementType::kF32}}) {
    ASSERT_OK(SaveNpy(Tensor::FromReals(type, {3}, {1, -2, 3}), path));
    ASSERT_OK_AND_ASSIGN(const Tensor read, LoadNpy(path));
    EXPECT_TRUE(read == Tensor::FromReals(stored, {3}, {1, -2, 3}));
  }
}

TEST(NpyTest, RefusesBadFiles) {
  const auto decode = [](absl::string_view type, absl::string_view shape) {
    return DecodeNpy(
        Npy(1, absl::StrCat("{'descr': ", type, ", 'fortran_order': True, 'shape': ", shape, "}"),
            "ab"));
  };
  EXPECT_ERROR(decode("'<f4'", "(1000000000000,)"), "bytes");
  EXPECT_ERROR(decode("'<f4'", "(4294967296, 4294967296)"), "elements");
  EXPECT_ERROR(decode("'|O'", "(1,)"), "'|O' is not supported");
  EXPECT_ERROR(decode("[('a', '<f4')]", "(1,)"), "records");
  EXPECT_ERROR(DecodeNpy(Share("\x93NUMPY\1")), "cut short");
  EXPECT_ERROR(DecodeNpy(Share("PK\3\4")), ".npz");
  EXPECT_ERROR(DecodeNpy(Share("1,2,3")), "not a NumPy");
}

}  // namespace
}  // namespace lowbit
