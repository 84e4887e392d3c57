#include "absl/strings/str_format.h"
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

  nb::class_<LayerCost>(module, "Cost", "What a layer costs in hardware.")
      .def_prop_ro(
          "input_bits", [](const LayerCost& c) { return c.input.bits; },
          "The least that holds every level.")
      .def_prop_ro("weight_bits", [](const LayerCost& c) { return c.weights.bits; })
      .def_prop_ro("macs", [](const LayerCost& c) { return c.cost.macs; })
      .def_prop_ro("bit_operations", [](const LayerCost& c) { return c.cost.bit_operations; })
      .def_prop_ro("weights", [](const LayerCost& c) { return c.cost.weights; })
      .def_prop_ro("zero_weights", [](const LayerCost& c) { return c.cost.zero_weights; });

  nb::class_<LayerReport>(module, "Layer", "A MatMul or convolution after lowering.")
      .def_ro("name", &LayerReport::name)
      .def_ro("op", &LayerReport::op)
      .def_ro("integer", &LayerReport::integer)
      .def_prop_ro("weight_only",
                   [](const LayerReport& layer) { return layer.weight_only.has_value(); })
      .def_prop_ro("input", TypeName<&LayerReport::input>)
      .def_prop_ro("weights", TypeName<&LayerReport::weights>)
      .def_prop_ro("accumulator", TypeName<&LayerReport::accumulator>)
      .def_ro("sums", &LayerReport::sums, "None for a float layer, or a sum of unknown length.")
      .def_ro("cost", &LayerReport::cost)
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
      .def_ro("cause", &UnknownOp::cause)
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
  audit.def_ro("exact", &IntegerAudit::exact)
      .def_ro("rescaled", &IntegerAudit::rescaled)
      .def_ro("float_nodes", &IntegerAudit::float_nodes);
}

void DefineEvaluation(nb::module_& module) {
  const auto top1 = [](const DataSetRun& run) {
    return run.top1 ? std::optional(1.0 * run.top1->right / run.top1->total) : std::nullopt;
  };
  const auto overflows = [](const DataSetRun& run) {
    std::map<std::string, int64_t> counts;
    for (const LayerOverflows& layer : run.overflows) counts[layer.layer] += layer.overflows;
    return counts;
  };
  nb::class_<DataSetRun>(module, "Evaluation", "How a model did on a data set.")
      .def_prop_ro("top1", top1, "The share of samples whose class is right, if there were labels.")
      .def_prop_ro("overflows", overflows, "How many sums were wrong, for each narrow accumulator.")
      .def("__repr__", [](const DataSetRun& run) { return Printable(Summary(run), "\n"); });
}

void DefineComparison(nb::module_& module) {
  nb::class_<QuantizerUse>(module, "QuantizerUse",
                           "How well the values that a quantizer gets fit its grid.")
      .def_ro("role", &QuantizerUse::role, "'input', 'weights' or 'output'")
      .def_ro("name", &QuantizerUse::name)
      .def_ro("levels", &QuantizerUse::levels)
      .def_ro("clipped", &QuantizerUse::clipped, "The share of values beyond its range.")
      .def_ro("codes_used", &QuantizerUse::codes_used, "The share of its levels that occur.");

  nb::class_<LayerLoss>(module, "LayerLoss", "What quantization costs at one layer.")
      .def_ro("name", &LayerLoss::name)
      .def_ro("partner", &LayerLoss::partner, "Its name in the quantized model, if both have it.")
      .def_ro("op", &LayerLoss::op)
      .def_ro("position", &LayerLoss::position)
      .def_ro("sqnr_db", &LayerLoss::sqnr_db, "With the error of all layers before it.")
      .def_ro("tensor", &LayerLoss::tensor, "The float model's value at which that is measured.")
      .def_ro("own_sqnr_db", &LayerLoss::own_sqnr_db, "From the float model's inputs.")
      .def_ro("weights_sqnr_db", &LayerLoss::weights_sqnr_db)
      .def_ro("activations_sqnr_db", &LayerLoss::activations_sqnr_db)
      .def_prop_ro("clipped", &LayerLoss::clipped, "The greatest among its quantizers.")
      .def_prop_ro("codes_used", &LayerLoss::codes_used, "The least among its quantizers.")
      .def_ro("quantizers", &LayerLoss::quantizers)
      .def_ro("note", &LayerLoss::note, "Why a figure is None.")
      .def("__repr__", [](const LayerLoss& loss) {
        return Printable(absl::StrCat(
            "<LayerLoss '", loss.name, "': ",
            loss.own_sqnr_db ? absl::StrFormat("%.1f dB on its own", *loss.own_sqnr_db) : loss.note,
            ">"));
      });

  using Self = const ModelComparison&;
  const auto describe = [](Self self) { return Summary(self); };
  nb::class_<ModelComparison>(module, "Comparison", "Where a quantized model loses accuracy.")
      .def_ro("layers", &ModelComparison::layers, "The worst first.")
      .def_ro("outputs", &ModelComparison::outputs)
      .def("to_json", [](Self self) { return JsonReport(self); })
      .def("to_html", [](Self self) { return HtmlReport(self); })
      .def("_repr_html_", [](Self self) { return HtmlFragment(self); })
      .def("__str__", describe)
      .def("__repr__", describe);
}

// Bounding the sums reads every weight, so `lower` leaves it until they are looked at.
const Lowering& WithSums(const SharedLowering& shared) {
  SharedLowering::State& state = *shared.state;
  if (state.has_sums) return state.lowering;
  Report report = state.lowering.report;
  {
    const nb::gil_scoped_release no_gil;
    Call call;
    AddAccumulators(state.lowering.model.graph, call.evaluator(), report);
    call.Check(absl::OkStatus());
  }
  state.lowering.report = std::move(report);
  state.has_sums = true;
  return state.lowering;
}

std::map<std::string, int64_t> AppliedRewrites(const SharedLowering& shared) {
  std::map<std::string, int64_t> counts;
  for (const RewriteTally& tally : TallyRewrites(shared.state->lowering.report.log))
    counts[tally.name] = tally.count;
  return counts;
}

std::vector<std::tuple<std::string, std::string, Declined>> StandingRefusals(
    const SharedLowering& shared) {
  std::vector<std::tuple<std::string, std::string, Declined>> refusals;
  for (const PassLog::Refusal& refusal : shared.state->lowering.report.log.refusals) {
    refusals.emplace_back(refusal.rewrite, refusal.node, refusal.why);
  }
  return refusals;
}

void DefineLowering(nb::module_& module) {
  using Self = const SharedLowering&;
  const auto describe = [](Self self) { return self.describe(self.state->lowering); };
  nb::class_<SharedLowering>(module, "Lowering", "A lowered or rewritten model, and its report.")
      .def_prop_ro("model",
                   [](Self self) {
                     return SharedModel{{self.state, &self.state->lowering.model}};
                   })
      .def_prop_ro("target", [](Self self) { return self.state->lowering.report.target; })
      .def_prop_ro("layers", [](Self self) { return WithSums(self).report.layers; })
      .def_prop_ro("applied", AppliedRewrites, "How often each rewrite fired.")
      .def_prop_ro("refusals", StandingRefusals, "The rewrite, the node and the reason of each.")
      .def_prop_ro("float_cells", [](Self self) { return self.state->lowering.report.float_cells; })
      .def_prop_ro("unknown_ops", [](Self self) { return self.state->lowering.report.unknown_ops; })
      .def_prop_ro("verification", [](Self self) { return self.state->lowering.verification; })
      .def_prop_ro("integer_only",
                   [](Self self) { return self.state->lowering.report.integer_only; })
      .def("to_json", [](Self self) { return JsonReport(WithSums(self)); })
      .def("to_html", [](Self self) { return HtmlReport(WithSums(self)); })
      .def("_repr_html_", [](Self self) { return HtmlFragment(WithSums(self)); })
      .def("__str__", describe)
      .def("__repr__", describe);
}

}  // namespace

void DefineReportClasses(nb::module_& module) {
  DefineLayer(module);
  DefineUnknownOp(module);
  DefineVerification(module);
  DefineAudit(module);
  DefineEvaluation(module);
  DefineComparison(module);
  DefineLowering(module);
}

}  // namespace lowbit::python
