// Computes a quantized f16 graph in f32 between its inputs and outputs. Products of scales
// underflow f16, and ONNX Runtime's QuantizeLinear truncates f16 input.
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "lowbit/ir/ops/boundary.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/quantization.h"
#include "lowbit/passes/lowering/families.h"
#include "lowbit/passes/rules/rule.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

constexpr ElementType kHalf = ElementType::kF16;
constexpr ElementType kWide = ElementType::kF32;

// The op with each result type of f16 made f32.
absl::StatusOr<Op> WidenAttributes(const Op& op) {
  return op.Edited([](const FieldList& fields) {
    for (const Field& field : fields) {
      ElementType* const* type = std::get_if<ElementType*>(&field.value);
      if (type != nullptr && **type == kHalf) **type = kWide;
    }
    return absl::OkStatus();
  });
}

class Widener {
 public:
  explicit Widener(PassContext& pass) : pass_(pass), graph_(pass.context().graph) {}

  absl::Status Run() {
    bool any_half = false;
    LOWBIT_RETURN_IF_ERROR(ForEachNode(graph_, [&](NodeId node) {
      any_half |= graph_.output_count(node) > 0 && graph_.element(graph_.output(node)) == kHalf;
      return absl::OkStatus();
    }));
    if (!any_half) return absl::OkStatus();
    for (const NodeId node : graph_.Order()) {
      if (graph_.contains(node) && ComputesInHalf(node)) LOWBIT_RETURN_IF_ERROR(Widen(node));
    }
    return absl::OkStatus();
  }

 private:
  // The limits of a FakeQuantize stay, since their type says how exact they are. So do the many
  // scales of blocks.
  bool IsWidened(NodeId node, int port) const {
    const ValueId input = graph_.inputs(node)[port];
    const auto* dequantize = graph_.Match<Dequantize>(node);
    return input != kNoValue && graph_.element(input) == kHalf &&
           (port == 0 ||
            !(graph_.Match<FakeQuantize>(node) || (dequantize && dequantize->blocks.size != 0)));
  }

  // A quantizer that divides in f16 is read as a Divide, this Convert and a Quantize. It stays
  // exact where its data is still f16, as weights and inputs are.
  bool EndsQuantizersDivision(NodeId node) const {
    const ValueId quotient = graph_.input(node, 0);
    const Binary* source = graph_.Match<Binary>(quotient);
    if (source == nullptr || source->kind != kDivide.kind) return false;
    const ValueId data = graph_.input(quotient, 0);
    const bool is_half =
        graph_.Match<Convert>(data) != nullptr && graph_.element(graph_.input(data, 0)) == kHalf;
    return !is_half && absl::c_all_of(graph_.uses(graph_.output(node)), [&](const Use& use) {
      if (use.port != 0 || graph_.Match<Quantize>(use.node) == nullptr) return false;
      const Tensor* scale = graph_.constant(graph_.input(use.node, 1));
      return scale != nullptr && scale->size() == 1 && scale->Real(0) == 1;
    });
  }

  // Whether a Convert only hands an f32 input to ops that compute in f16.
  bool BringsInputToHalf(NodeId node) const {
    const ValueId input = graph_.input(node, 0);
    return graph_.Match<Parameter>(input) != nullptr && graph_.element(input) == kWide &&
           absl::c_none_of(graph_.uses(graph_.output(node)), [&](const Use& use) {
             return graph_.Match<Convert>(use.node) || graph_.Match<Result>(use.node);
           });
  }

  bool ComputesInHalf(NodeId node) const {
    const Op& op = graph_.op(node);
    if (!op.pure() || graph_.inputs(node).empty() || !op.bodies().empty()) return false;
    if (op.As<Composite>() != nullptr) return false;  // It stays as its runtime has it.
    const ValueId input = graph_.inputs(node)[0];
    const bool gives_half =
        graph_.output_count(node) > 0 && graph_.element(graph_.output(node)) == kHalf;
    if (op.As<Convert>() != nullptr) {
      // A rounding that the model asks for stays.
      if (!gives_half) return narrowed_.contains(input);
      return IsLossless(graph_.element(input), kHalf) || EndsQuantizersDivision(node) ||
             BringsInputToHalf(node);
    }
    // Widening a table before picking from it would only cost memory.
    if (op.moves_data() && graph_.constant(input) != nullptr) return false;
    bool reads_half = false;
    for (int port = 0; port < static_cast<int>(graph_.inputs(node).size()); ++port) {
      reads_half |= IsWidened(node, port);
    }
    return reads_half || gives_half;
  }

  absl::Status Widen(NodeId node) {
    Patch patch(graph_);
    Values inputs(graph_.inputs(node).begin(), graph_.inputs(node).end());
    for (int port = 0; port < static_cast<int>(inputs.size()); ++port) {
      if (!IsWidened(node, port)) continue;
      const auto known = narrowed_.find(inputs[port]);
      inputs[port] =
          known != narrowed_.end() ? known->second : patch.ConvertTo(inputs[port], kWide);
    }
    LOWBIT_ASSIGN_OR_RETURN(const Op op, WidenAttributes(graph_.op(node)));
    const Values results = patch.AddMultiInPlaceOf(node, op, inputs);
    LOWBIT_RETURN_IF_ERROR(patch.status());
    for (int index = 0; index < graph_.output_count(node); ++index) {
      const ValueId old = graph_.output(node, index);
      if (graph_.element(old) != kHalf) {
        patch.Replace(old, results[index]);
        continue;
      }
      // The name goes with the value that later nodes will read.
      const ValueId narrow = patch.ConvertTo(results[index], kHalf);
      patch.NameValue(results[index], IsOutput(old) ? "" : graph_.name(old));
      narrowed_[narrow] = results[index];
      patch.Replace(old, narrow);
    }
    return pass_.Submit(node, std::move(patch));
  }

  bool IsOutput(ValueId value) const {
    return absl::c_any_of(graph_.uses(value), [&](const Use& use) {
      return graph_.Match<Result>(use.node) != nullptr;
    });
  }

  PassContext& pass_;
  const Graph& graph_;
  absl::flat_hash_map<ValueId, ValueId> narrowed_;  // Each Convert made here, and what it reads.
};

}  // namespace

void AddHalfRewrites(Rewrites& rewrites) {
  rewrites.push_back({.name = "widen-half",
                      .exactness = Exactness::kReal,
                      .stage = Stage::kRecognize,
                      .meaning = "Computes an f16 graph in f32 between its inputs and outputs.",
                      .pass = [](PassContext& pass) { return Widener(pass).Run(); },
                      .optional = true});
}

}  // namespace lowbit
