#include "lowbit/tools/api/advice.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/passes/analysis/saturation.h"
#include "lowbit/passes/rules/walk.h"
#include "lowbit/tools/api/wording.h"

namespace lowbit {
namespace {

int CountSaturating(const Graph& graph) {
  int count = 0;
  ForEachNodeWithin(graph, [&](const Graph& owner, NodeId node) {
    if (IsContraction(owner.op(node)) &&
        CanSaturate(owner, Ranges(owner), node, /*depthwise_too=*/false))
      ++count;
  });
  return count;
}

// Empty unless a good part of the layers is on kernels that the fast target avoids.
std::string WhySlow(const Report& report) {
  int unfused = 0;
  int unsigned_weights = 0;
  for (const LayerReport& layer : report.layers) {
    if (layer.integer && layer.op == "convolution") {
      ++unfused;
    } else if (layer.integer && layer.weights == ElementType::kU8) {
      ++unsigned_weights;
    }
  }
  if (4 * (unfused + unsigned_weights) < report.integer_layers()) return "";
  std::vector<std::string> reasons;
  if (unfused > 0)
    reasons.push_back(absl::StrCat(Count(unfused, "convolution"), " with no quantizer fused in"));
  if (unsigned_weights > 0) {
    reasons.push_back(
        absl::StrCat(Count(unsigned_weights, "layer"), " with u8 weights, which cannot saturate"));
  }
  return absl::StrJoin(reasons, ", and ");
}

}  // namespace

std::vector<std::string> Advise(const Graph& lowered, const Report& report, const Target& target,
                                Format format) {
  std::vector<std::string> lines;
  const bool unguarded = format == Format::kOnnx
                             ? !target.saturates_pairs && target.dialect == Dialect::kOnnx
                             : format == Format::kOpenVino && target.assumes_vnni;
  if (const int count = unguarded ? CountSaturating(lowered) : 0) {
    lines.push_back(
        absl::StrCat(Count(count, "layer"),
                     " can saturate, and give wrong results, on an x86 CPU without VNNI"));
  }
  if (format == Format::kOnnx && (target.name == "onnx" || target.name == "onnx-vnni")) {
    if (const std::string why = WhySlow(report); !why.empty()) {
      lines.push_back(absl::StrCat(
          "with VNNI, the target onnxruntime-fast is markedly quicker: this has ", why));
    }
  }
  return lines;
}

}  // namespace lowbit
