#include "lowbit/tools/api/dialects.h"

#include "absl/algorithm/container.h"
#include "lowbit/ir/formats/onnx/onnx.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/integer/dialects.h"

namespace lowbit {
namespace {

// Brings every spelling of a quantizer to a Quantize or a FakeQuantize.
absl::Status RecognizeQuantizers(Graph& graph, const Pipeline& pipeline) {
  PassOptions options;
  LOWBIT_ASSIGN_OR_RETURN(options.target, BuiltinTarget("generic"));
  return pipeline
      .RunRewrites(graph,
                   {"remove-straight-through", "recognize-quantizer", "recognize-dequantize",
                    "narrow-quantizer"},
                   options)
      .status();
}

}  // namespace

absl::StatusOr<SaveSummary> SaveInDialect(const Model& model, const std::string& path,
                                          Dialect dialect, SaveOptions options,
                                          const Pipeline* pipeline) {
  LOWBIT_ASSIGN_OR_RETURN(const Format format, FormatOf(path, options.formats));
  if (dialect == Dialect::kOnnx) {
    LOWBIT_ASSIGN_OR_RETURN(SaveSummary saved, Save(model, path, options));
    const auto marks_qonnx = [](const auto& entry) { return entry.first == kFromQonnxKey; };
    if (format == Format::kOnnx && absl::c_any_of(model.metadata, marks_qonnx)) {
      saved.notes.emplace_back(
          "the source is QONNX, but this is standard ONNX; --dialect qonnx keeps its quantizers");
    }
    return saved;
  }
  if (format != Format::kOnnx) return Invalid(path, ": a dialect needs an .onnx file");
  std::optional<Pipeline> own;
  if (pipeline == nullptr)
    pipeline = &own.emplace(Registry::Standard(), options.threads, options.progress);
  Model written = model;
  if (dialect == Dialect::kQonnx)
    LOWBIT_RETURN_IF_ERROR(RecognizeQuantizers(written.graph, *pipeline));
  absl::StatusOr<Graph> graph = (dialect == Dialect::kQonnx ? ToQonnx : ToFinn)(
      std::move(written.graph), pipeline->evaluator());
  LOWBIT_RETURN_IF_ERROR(Within(path, graph.status()));
  written.graph = *std::move(graph);
  options.for_qonnx = true;
  LOWBIT_ASSIGN_OR_RETURN(SaveSummary saved, Save(written, path, options));
  for (size_t i = 0; i < model.graph.parameters().size(); ++i) {
    const ValueId before = model.graph.output(model.graph.parameters()[i]);
    const ValueId after = written.graph.output(written.graph.parameters()[i]);
    if (model.graph.shape(before) == written.graph.shape(after)) continue;
    saved.notes.push_back(absl::StrCat("FINN needs fixed shapes, so input ",
                                       model.graph.name(before), " is ",
                                       ToString(written.graph.type(after))));
  }
  const auto is_convolution = [&](NodeId node) { return written.graph.Match<Convolution>(node); };
  if (dialect == Dialect::kFinn && absl::c_any_of(written.graph.Order(), is_convolution)) {
    saved.notes.emplace_back(
        "a convolution stays in standard ops: FINN builds plain and depthwise 2-D ones, for a "
        "batch of 1");
  }
  return saved;
}

}  // namespace lowbit
