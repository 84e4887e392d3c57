#include "lowbit/ir/formats/text/text.h"

#include <random>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "lowbit/ir/builder.h"
#include "lowbit/ir/formats/text/base64.h"
#include "lowbit/passes/quantization/param.h"
#include "lowbit/tests/support/expect.h"
#include "lowbit/tests/support/source_path.h"

namespace lowbit {
namespace {

constexpr absl::string_view kExample = R"(graph(%q: u8[N,4,2], %f: f32[?,3]) {
  %x = dequantize(%q, f32[1,1,2]{0.5, 0.25}, u8{128}) : f32[N,4,2]
  %a, %b = split(%x) {axis=1, count=2} : f32[N,2,2], f32[N,2,2]
  %0 = clamp(%a, _, f32{6}) : f32[N,2,2]
  %1 = reduce_max(%0) {axes=[1], keep_dims=true} : f32[N,1,2]
  %unused = constant i8[2,2]{1, -2, 3, 4}
  return %1 as "y", %b
}
)";

std::string Reprinted(absl::string_view text, const OpRegistry* ops = nullptr) {
  const absl::StatusOr<Graph> graph = ParseGraph(text, "net.lowbit", 1, ops);
  return graph.ok() ? PrintGraph(*graph) : std::string(graph.status().message());
}

std::string Returning(absl::string_view constant) {
  return absl::StrCat("graph() {\n  return ", constant, "\n}\n");
}

TEST(TextTest, PrintsWhatItRead) {
  for (
      const absl::string_view text :
      {kExample,
       absl::string_view(
           R"(graph(%c: bool[], %x: ?[*], %w: f32["batch size",2] = f32[1,2]{1, 2} @node !{k="v"}) {
  %y = if(%c, %w) {then=graph(%w: f32[?,2]) {
    %0 = relu(%w) : f32[?,2]
    return %0
  } captures [1], else=graph(%w: f32[?,2]) {
    return %w
  } captures [1]} : f32[?,2]
  %y~2, %"0" = opaque(%x, _, %y) {domain="my", type="Op", version=3, attributes=[i=1, r=2.0, s="a", is=[1,2], rs=reals[], ss=strings["b"], t=string[2]{"", "\n"}, "a g"=graph() {
    return
  }], results=[f32[2], ?[*]]} : f32[2], ?[*] @"a b" !{"onnx:doc"="\"c\""}
  write_state(%y) {variable="v"}
  return %y~2 as "" : f32[M] !{k="v"}, %"0"
}
)")}) {
    EXPECT_EQ(Reprinted(text), text);
  }
}

TEST(TextTest, ReadsAFileAsPeopleSaveAndTypeIt) {
  const std::string typed = absl::StrReplaceAll(
      kExample, {{"\n", "  # note\r\n"}, {",", "\xC2\xA0,\t"}, {"f32", "F32"}, {"true", "True"}});
  EXPECT_EQ(Reprinted("\xEF\xBB\xBF" + typed), kExample);
  EXPECT_EQ(Reprinted("graph(%x:f32){%y=relu(%x,)return %y}"),
            "graph(%x: f32[]) {\n  %y = relu(%x) : f32[]\n  return %y\n}\n");
}

TEST(TextTest, SpellsNumbersExactly) {
  for (const absl::string_view constant :
       {"f32[6]{0.1, -0, inf, nan, 0x7fc00001, 7.038531e-26}", "f64{0.1}", "f32[2,3]{0}",
        "u64{18446744073709551615}", "i64{-9223372036854775807}", "i4[3]{-8, 7, 0}",
        "bool[2]{true, false}", "f32[0,2]{}", "f16[1024,16384]{0.5}"}) {
    EXPECT_EQ(Reprinted(Returning(constant)), Returning(constant));
  }
}

TEST(TextTest, KeepsEveryBitOfEveryType) {
  std::mt19937 random(1);
  for (int code = static_cast<int>(ElementType::kU2); code < static_cast<int>(ElementType::kString);
       ++code) {
    for (const int64_t count : {1024, 1028}) {
      ASSERT_OK_AND_ASSIGN(Tensor tensor,
                           Tensor::Allocate(static_cast<ElementType>(code), {count}));
      std::generate_n(tensor.mutable_data(), tensor.byte_size(),
                      [&] { return static_cast<std::byte>(random()); });
      Graph graph;
      GraphBuilder builder(graph);
      builder.Output("", builder.Constant(tensor));
      ASSERT_OK_AND_ASSIGN(const Graph read, ParseGraph(PrintGraph(graph)));
      EXPECT_TRUE(*read.constant(read.input(read.results()[0], 0)) == tensor)
          << ToString(tensor.type());
    }
  }
}

TEST(TextTest, KeepsNamesWithAnyBytes) {
  std::string name;
  for (int byte = 0; byte < 256; ++byte) name += static_cast<char>(byte);
  Model model = {.name = name, .metadata = {{name, name}}};
  GraphBuilder builder(model.graph);
  builder.Output(name, builder.Input(name, {ElementType::kF32, {Dim::Named(name)}}));
  ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeText(model, "m.lowbit"));
  ASSERT_OK_AND_ASSIGN(const Model read, DecodeText(encoded.files[0].ToString(), "m.lowbit"));
  const ValueId input = read.graph.output(read.graph.parameters()[0]);
  EXPECT_EQ(read.name, name);
  EXPECT_EQ(read.metadata, model.metadata);
  EXPECT_EQ(read.graph.name(input), name);
  EXPECT_EQ(read.graph.shape(input)[0].name(), name);
}

TEST(TextTest, StreamsLargeConstantsAsItWouldPrintThem) {
  using enum ElementType;
  std::mt19937 random(1);
  for (const ElementType type : {kU2, kI4, kU8, kF16, kF32, kI64}) {
    Ints values(5003);
    for (int64_t& value : values) value = static_cast<int64_t>(random() % 4);
    const Tensor tensor = Tensor::FromIntegers(type, {std::ssize(values)}, values);
    Model model;
    GraphBuilder builder(model.graph);
    builder.Output("y", builder.Constant(tensor));
    ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeText(model, "m.lowbit"));
    EXPECT_EQ(encoded.files[0].ToString(), "lowbit 1\n" + PrintGraph(model.graph));

    const std::string whole = absl::Base64Escape(
        {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.byte_size())});
    for (int64_t first = 0; first < std::ssize(whole); first += 37) {
      std::string part(std::min<int64_t>(37, std::ssize(whole) - first), ' ');
      text::Base64Of(tensor).Read(first, std::ssize(part),
                                  reinterpret_cast<std::byte*>(part.data()));
      ASSERT_EQ(part, whole.substr(first, 37)) << ToString(type);
    }
  }
}

struct Repeat {
  static constexpr absl::string_view kName = "repeat";
  int64_t times = 2;

  FieldList Fields() { return {{"times", &times}}; }
  absl::StatusOr<TensorType> Infer(const Operands& in) const {
    LOWBIT_RETURN_IF_ERROR(in.Expect(1));
    return TensorType{in.element(0), {times}};
  }
};

TEST(TextTest, ReadsAndPrintsTheOpsOfUsers) {
  OpRegistry ops = OpRegistry::Standard();
  ops.Add(Repeat());
  EXPECT_EQ(Reprinted("graph(%x: u8) { %y = repeat(%x) return %y }", &ops),
            "graph(%x: u8[]) {\n  %y = repeat(%x) {times=2} : u8[2]\n  return %y\n}\n");
}

TEST(TextTest, ErrorsSayWhereAndWhy) {
  for (const auto& [line, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {"%y = rleu(%x)", "net.lowbit:2:6: there is no op named \"rleu\""},
           {"%y = relu(%z)", "2:11: %z is not defined"},
           {"%x = relu(%x)", "2:1: %x is defined twice"},
           {"%y = relu(%x) : u8[2]", "2:17: %y = relu: the result is f32[2], not u8[2]"},
           {"%y = reduce_max(%x) {axes=[3]}", "2:6: %y = reduce_max: axis 3"},
           {"%y = concat(%x) {axes=0}", "2:18: concat has no attribute \"axes\"; it has axis"},
           {"%y = concat(%x) {axis=0, axis=0}", "axis is given twice"},
           {"%y = pad(%x, i64[2]{0}) {mode=mirror}", "expected one of constant, edge"},
           {"%y = split(%x) {count=2}", "the number of results is 2, not 1"},
           {"%y = constant u8{256}", "2:18: expected a value of type u8, found '256'"},
           {"%y = constant u8[3]{1, 2}", "u8[3] has 3 elements, but 2 are given"},
           {"%y = constant u8[3] base64 \"AA==\"", "2:15: "},
           {"%y = constant u8[?]{1}", "a constant needs a known type and shape"},
           {"%y = constant u8[65536,65536]{1}", "one value may fill at most"},
           {"%\"y = relu(%x)", "2:2: the string does not end on its line"},
       }) {
    EXPECT_ERROR(
        ParseGraph(absl::StrCat("graph(%x: f32[2]) {\r\n", line, "\nreturn }"), "net.lowbit"),
        message);
  }
  EXPECT_ERROR(ParseGraph("graph() {", "f", 10),
               "f:10:10: expected an op or 'return', found the end");
  EXPECT_ERROR(DecodeText("graph() { return }", "f"), "expected the header 'lowbit 1'");
  EXPECT_ERROR(DecodeText("lowbit 2", "f"), "f:1:8: this is version 2");
}

TEST(TextTest, TheManualsExamplesAreAsPrinted) {
  ASSERT_OK_AND_ASSIGN(const SharedBytes page, MapFile(SourcePath("docs/text-format.md")));
  const std::vector<absl::string_view> parts = absl::StrSplit(page.bytes, "```lowbit\n");
  ASSERT_GT(parts.size(), 1);
  for (size_t i = 1; i < parts.size(); ++i) {
    const absl::string_view example = parts[i].substr(0, parts[i].find("```"));
    ASSERT_OK_AND_ASSIGN(const Model model, DecodeText(example, ""));
    ASSERT_OK_AND_ASSIGN(const EncodedModel encoded, EncodeText(model, ""));
    EXPECT_EQ(encoded.files[0].ToString(), example);
  }
}

TEST(TextTest, LimitsNesting) {
  std::string text;
  for (int i = 0; i < 100000; ++i) text += "graph() { if() {then=";
  EXPECT_ERROR(ParseGraph(text), "nest deeper than the limit of 64");
}

}  // namespace
}  // namespace lowbit
