#include "lowbit/ir/formats/printable.h"
#include "lowbit/tools/api/wording.h"
#include "lowbit/tools/python/classes.h"

namespace lowbit::python {
namespace {

template <ElementType LayerReport::*Field>
std::string TypeName(const LayerReport& layer) {
  return std::string(ToString(layer.*Field));
}

void DefineLayer(nb::module_& module) {
  nb::class_<AccumulatorReport>(module, "Sums", "What is proved of a layer's sums, for any input.")
      .def_prop_ro("low", [](const AccumulatorReport& sums) { return sums.range.low; })
      .def_prop_ro("high", [](const AccumulatorReport& sums) { return sums.range.high; })
      .def_ro("bits", &AccumulatorReport::bits, "The least width of a signed accumulator.")
      .def_ro("fits", &AccumulatorReport::fits)
      .def_ro("pairs_can_saturate", &AccumulatorReport::pairs_can_saturate);

  nb::class_<LayerReport>(module, "Layer", "A MatMul or convolution after lowering.")
      .def_ro("name", &LayerReport::name)
      .def_ro("op", &LayerReport::op)
      .def_ro("integer", &LayerReport::integer)
      .def_prop_ro("input", TypeName<&LayerReport::input>)
      .def_prop_ro("weights", TypeName<&LayerReport::weights>)
      .def_prop_ro("accumulator", TypeName<&LayerReport::accumulator>)
      .def_ro("sums", &LayerReport::sums, "Set by `explain`, and when a report is written.")
      .def_ro("rewrite", &LayerReport::rewrite, "For a float layer, the rewrite that declined it.")
      .def_prop_ro("code", [](const LayerReport& layer) { return layer.why.code; })
      .def_prop_ro("reason", [](const LayerReport& layer) { return layer.why.reason; })
      .def_prop_ro("hint", [](const LayerReport& layer) { return layer.why.hint; })
      .def("__repr__", [](const LayerReport& layer) {
        return absl::StrCat("<Layer '", Printable(layer.name), "': ", LayerTypes(layer), ">");
      });
}

void DefineUnknownOp(nb::module_& module) {
  nb::class_<UnknownOp>(module, "UnknownOp", "A node that lowbit only carries.")
      .def_ro("name", &UnknownOp::name)
      .def_ro("op", &UnknownOp::op)
      .def_ro("may_hold_float_layer", &UnknownOp::may_hold_float_layer);
}

void DefineVerification(nb::module_& module) {
  nb::class_<TensorCheck>(module, "LayerCheck", "How one layer compared, over all samples.")
      .def_ro("name", &TensorCheck::layer)
      .def_ro("elements", &TensorCheck::elements)
      .def_ro("ties", &TensorCheck::ties)
      .def_ro("allowed", &TensorCheck::allowed)
      .def_ro("failures", &TensorCheck::failures)
      .def_ro("largest_difference", &TensorCheck::largest_difference);

  nb::class_<OutputAgreement>(module, "OutputAgreement", "One output, from end to end.")
      .def_ro("name", &OutputAgreement::name)
      .def_ro("sqnr_db", &OutputAgreement::sqnr_db)
      .def_ro("largest_difference", &OutputAgreement::largest_difference)
      .def_ro("top1", &OutputAgreement::top1);

  nb::class_<Verification>(module, "Verification", "True only if it passed. str() says why.")
      .def_prop_ro(
          "verdict", [](const Verification& result) { return std::string(VerdictWord(result)); },
          "'passed', 'failed' or 'incomplete'")
      .def_ro("samples", &Verification::samples)
      .def_prop_ro("layers", &Verification::layers)
      .def_ro("outputs", &Verification::outputs)
      .def_ro("renamed", &Verification::renamed)
      .def_ro("unchecked", &Verification::unchecked)
      .def("__bool__",
           [](const Verification& result) {
             return result.verdict() == Verification::Verdict::kPassed;
           })
      .def("__str__", [](const Verification& result) { return Printable(ToString(result), "\n"); });
}

void DefineAudit(nb::module_& module) {
  using Rescaled = IntegerAudit::Rescaled;
  using FloatNode = IntegerAudit::FloatNode;
  nb::class_<IntegerAudit> audit(module, "IntegerAudit",
                                 "What an integer-only target cost and left.");
  nb::class_<Rescaled>(audit, "Rescaled", "A quantizer that became integer arithmetic.")
      .def_ro("name", &Rescaled::name)
      .def_ro("layers", &Rescaled::layers)
      .def_ro("error", &Rescaled::error, "In steps, before rounding.")
      .def_prop_ro("codes_apart",
                   [](const Rescaled& rescaled) { return CodesApart(rescaled.error); });
  nb::class_<FloatNode>(audit, "FloatNode", "A node that computes in float between quantizers.")
      .def_ro("name", &FloatNode::name)
      .def_ro("op", &FloatNode::op)
      .def_ro("reason", &FloatNode::reason);
  audit.def_ro("rescaled", &IntegerAudit::rescaled)
      .def_ro("float_nodes", &IntegerAudit::float_nodes);
}

void DefineLowering(nb::module_& module) {
  using Self = const SharedLowering&;
  const auto describe = [](Self self) { return self.describe(*self.lowering); };
  nb::class_<SharedLowering>(module, "Lowering", "A lowered model and its report.")
      .def_prop_ro("model",
                   [](Self self) {
                     return SharedModel{{self.lowering, &self.lowering->model}};
                   })
      .def_prop_ro("target", [](Self self) { return self.lowering->report.target; })
      .def_prop_ro("layers", [](Self self) { return self.lowering->report.layers; })
      .def_prop_ro("float_cells", [](Self self) { return self.lowering->report.float_cells; })
      .def_prop_ro("unknown_ops", [](Self self) { return self.lowering->report.unknown_ops; })
      .def_prop_ro("verification", [](Self self) { return self.lowering->verification; })
      .def_prop_ro("integer_only", [](Self self) { return self.lowering->report.integer_only; })
      .def("to_json", [](Self self) { return JsonReport(*self.lowering); })
      .def("to_html", [](Self self) { return HtmlReport(*self.lowering); })
      .def("__str__", describe)
      .def("__repr__", describe);
}

}  // namespace

void DefineReportClasses(nb::module_& module) {
  DefineLayer(module);
  DefineUnknownOp(module);
  DefineVerification(module);
  DefineAudit(module);
  DefineLowering(module);
}

}  // namespace lowbit::python
