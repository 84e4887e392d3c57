#include "lowbit/passes/analysis/verify.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/passes/verify/agreement.h"
#include "lowbit/passes/verify/approximation.h"
#include "lowbit/passes/verify/checkpoints.h"
#include "lowbit/passes/verify/comparison.h"
#include "lowbit/passes/verify/half_floats.h"
#include "lowbit/passes/verify/interface.h"
#include "lowbit/passes/verify/pairing.h"
#include "lowbit/passes/verify/samples.h"
#include "lowbit/passes/verify/trace.h"
#include "lowbit/passes/verify/trial.h"

namespace lowbit {
namespace {

constexpr size_t kMostNodesBlamed = 512;
constexpr int kMostExtraSamples = 8;  // While the outputs show nothing.

// The types of the reference say how much rounding is fair. Only a lossy rewrite may ask for more.
double CoarsestAllowed(const Graph& reference, const Graph& candidate, const PassLog* log) {
  const bool unbounded = log && absl::c_any_of(log->applied, [](const PassLog::Applied& applied) {
                           return applied.exactness == Exactness::kLossy && !applied.error_bound;
                         });
  return std::max(CoarsestRoundoff(reference), unbounded ? CoarsestRoundoff(candidate) : 0);
}

// Adds the names in the segment that ends at `place`: up to the quantizers above it.
void AddSegmentNames(const Place& place, absl::flat_hash_set<std::string>& names) {
  if (place.graph == nullptr) return;
  const Graph& graph = *place.graph;
  std::vector<NodeId> nodes = {place.node};
  absl::flat_hash_set<NodeId> seen = {place.node};
  for (size_t next = 0; next < nodes.size() && next < kMostNodesBlamed; ++next) {
    const NodeId node = nodes[next];
    names.insert(graph.Label(node));
    for (const ValueId value : graph.outputs(node)) names.insert(graph.name(value));
    for (const ValueId input : graph.inputs(node)) {
      if (input == kNoValue) continue;
      const NodeId producer = graph.producer(input);
      // A quantizer's own clamp may stand between its rounding and `place`.
      const bool above = MakesCodes(graph, producer) &&
                         !(nodes.size() <= 4 && graph.sole_user(input) &&
                           graph.element(input) == graph.element(graph.output(node)));
      if (!above && seen.insert(producer).second) nodes.push_back(producer);
    }
  }
}

Ints Coordinates(int64_t index, IntSpan extents) {
  Ints coordinates(extents.size());
  for (size_t axis = extents.size(); axis-- > 0; index /= extents[axis]) {
    coordinates[axis] = index % extents[axis];
  }
  return coordinates;
}

class Verifier {
 public:
  Verifier(const Graph& reference, const Graph& candidate, const Evaluator& evaluator,
           const VerifyOptions& options)
      : evaluator_(evaluator),
        options_(options),
        interface_(CompareInterfaces(reference, candidate)),
        coarsest_(CoarsestAllowed(reference, candidate, options.log)),
        half_floats_(reference, candidate, coarsest_),
        reference_{&reference, Bounded(true)},
        candidate_{&candidate, Bounded(false)},
        agreements_(reference.results().size()),
        evidence_(reference.results().size()),
        grace_{options.allowed_steps, coarsest_ > kUlp} {
    if (options.log == nullptr) return;
    grace_.steps = std::max(grace_.steps, CodesApart(*options.log));
    for (const PassLog::Applied& applied : options.log->applied) {
      if (applied.exactness != Exactness::kLossy || applied.unit == BoundUnit::kSteps) continue;
      result_.lossy.push_back(applied);
      for (const Origin& origin : applied.origins)
        lossy_bounds_[origin] += applied.error_bound.value_or(kUnbounded);
    }
  }

  absl::StatusOr<Verification> Run() {
    if (const auto& mismatch = interface_.mismatch) {
      result_.divergence = {
          .tensor = mismatch->port, .layer = mismatch->port, .mismatch = mismatch->why};
      return std::move(result_);
    }
    result_.renamed = interface_.renamed;
    result_.unchecked = interface_.unchecked;
    LOWBIT_RETURN_IF_ERROR(CheckSamples());
    for (size_t i = 0; i < agreements_.size(); ++i) {
      if (agreements_[i].seen()) result_.outputs.push_back(agreements_[i].Sum(OutputName(i)));
    }
    if (!result_.divergence) {
      for (const std::string& gap : LackOfEvidence(InnerPairsVary())) Note(gap);
    }
    NoteLossyGaps();
    if (options_.progress) options_.progress(1);
    return std::move(result_);
  }

 private:
  const std::string& OutputName(size_t index) const {
    return reference_.graph->name(reference_.graph->results()[index]);
  }

  TraceOptions Plain() {
    if (!options_.progress) return {};
    return {.on_node = [this] { options_.progress(std::min(++done_ / work_, 1.0)); }};
  }

  TraceOptions Bounded(bool is_reference) {
    TraceOptions trace = Plain();
    trace.is_reference = is_reference;
    trace.coarsest = coarsest_;
    if (coarsest_ > kUlp) trace.half_floats = &half_floats_;
    if (is_reference) trace.lossy_bounds = &lossy_bounds_;
    return trace;
  }

  absl::Status CheckSamples() {
    LOWBIT_ASSIGN_OR_RETURN(
        Sampler sampler, Sampler::For(*reference_.graph, *candidate_.graph, options_, evaluator_));
    work_ =
        sampler.count() * (reference_.graph->node_count() + 2.0 * candidate_.graph->node_count());
    for (; !result_.divergence; ++result_.samples) {
      const int extra = result_.samples - sampler.count();
      if (extra == kMostExtraSamples || (extra >= 0 && LackOfEvidence(false).empty())) break;
      if (extra == 0) {
        reference_.options.on_layer = [this](const Traced& sums) { layers_[sums.layer].Add(sums); };
      }
      const absl::StatusOr<Sampler::Sample> sample =
          sampler.Make(result_.samples, reference_.state);
      absl::Status status = sample.ok() ? Check(*sample) : sample.status();
      if (status.ok()) continue;
      if (extra >= 0 && !absl::IsCancelled(status)) break;
      if (!sample.ok() || absl::IsCancelled(status)) return status;
      return Within(options_.samples.empty()
                        ? "the first graph does not run on seeded inputs, so it needs samples"
                        : "the first graph does not run on these samples",
                    status);
    }
    return absl::OkStatus();
  }

  absl::Status Check(const Sampler::Sample& sample) {
    reference_.inputs = sample.inputs;
    candidate_.inputs.clear();
    for (const std::optional<size_t> source : interface_.sources) {
      candidate_.inputs.push_back(source ? sample.inputs[*source] : Tensor());
    }
    LOWBIT_ASSIGN_OR_RETURN(Attempt attempt,
                            TrySample(reference_, candidate_, grace_, doubts_, evaluator_));
    LOWBIT_ASSIGN_OR_RETURN(const bool same, MeasureEndToEnd(attempt.reference));
    // Then any doubtful difference came from a wrong pair, or from the values that it fed in.
    std::erase_if(attempt.findings, [&](const Finding& finding) {
      return same && finding.comparison.failures > 0 && !finding.sure;
    });
    // A loud sample is there to find faults, and is expected to strain the bounds.
    for (Finding& finding : attempt.findings) finding.comparison.loose &= !same && !sample.loud;
    Record(attempt);
    for (const Finding& finding : attempt.findings) {
      if (!reference_.options.on_layer || finding.kind == TensorCheck::Kind::kOutput) continue;
      auto& [layer, evidence] = paired_[finding.reference.place];
      layer = finding.reference.value.layer;
      evidence.Add(finding.reference.value);
    }
    reference_.state = std::move(attempt.reference_state);
    candidate_.state = std::move(attempt.candidate_state);
    return absl::OkStatus();
  }

  // Says whether the candidate, on its own, gives the outputs of the reference but for noise.
  absl::StatusOr<bool> MeasureEndToEnd(Trace reference) {
    if (coarsest_ > kUlp) {
      LOWBIT_ASSIGN_OR_RETURN(reference, RunTraced(*reference_.graph, reference_.inputs,
                                                   free_states_[0], evaluator_, {}));
    }
    // If the candidate cannot run, that is already a finding.
    const absl::StatusOr<Trace> alone =
        RunTraced(*candidate_.graph, candidate_.inputs, free_states_[1], evaluator_, Plain());
    bool same = alone.ok();
    for (size_t i = 0; alone.ok() && i < agreements_.size(); ++i) {
      evidence_[i].Add(reference.results[i]);
      same &=
          agreements_[i].Add(reference.results[i].approx.value, alone->results[i].approx.value) &&
          WithinNoise(reference.results[i].approx, alone->results[i].approx);
    }
    return same;
  }

  // Element by element, so that a large channel cannot hide a small one.
  bool WithinNoise(Approximation expected, const Approximation& actual) const {
    expected.relative += NoiseShare(expected.value, actual.value);
    const absl::StatusOr<Comparison> comparison =
        Compare({.value = {expected}}, {.value = {actual}}, {.most_failures = 0, .correct = false},
                evaluator_);
    return comparison.ok() && comparison->failures == 0;
  }

  // Whether pairs within the graphs have varied, and have shown each layer that did. A lowering of
  // the reference has its layers, so there any such pair will do.
  bool InnerPairsVary() const {
    absl::flat_hash_set<Place> shown;
    for (const auto& [place, pair] : paired_) {
      if (pair.second.level() == Evidence::Level::kVaried) shown.insert(pair.first);
    }
    return !shown.empty() &&
           (options_.log != nullptr || absl::c_all_of(layers_, [&](const auto& layer) {
              return shown.contains(layer.first) ||
                     layer.second.level() != Evidence::Level::kVaried;
            }));
  }

  // Constant outputs are no gap if others vary, or if `varied_within`.
  std::vector<std::string> LackOfEvidence(bool varied_within) const {
    using enum Evidence::Level;
    static constexpr absl::string_view kWords[] = {"empty", "all NaN", "constant"};
    const bool varied = varied_within || absl::c_any_of(evidence_, [](const auto& e) {
                          return e.level() == kVaried;
                        });
    std::vector<std::string> gaps;
    for (size_t i = 0; i < evidence_.size(); ++i) {
      const Evidence::Level level = evidence_[i].level();
      if (level == kVaried || (level == kConstant && varied)) continue;
      gaps.push_back(absl::StrCat("output ", OutputName(i), ": it is ",
                                  kWords[static_cast<int>(level)], " on every sample"));
    }
    return gaps;
  }

  void Record(const Attempt& attempt) {
    const std::vector<Checkpoint>& checkpoints = attempt.pairing.references();
    for (int i = 0; i < std::ssize(checkpoints); ++i) {
      const bool lone = checkpoints[i].of_codes && !attempt.pairing.paired(i);
      if (lone && lone_.insert(checkpoints[i].place).second)
        result_.unpaired.push_back(checkpoints[i].Title());
    }
    for (const Finding& finding : attempt.findings) {
      const Comparison& comparison = finding.comparison;
      TensorCheck& check = CheckOf(finding);
      check.elements += finding.reference.tensor().size();
      check.ties += finding.kind == TensorCheck::Kind::kCodes ? comparison.rounded : 0;
      check.allowed += comparison.allowed;
      check.failures += comparison.failures + (finding.mismatch.empty() ? 0 : 1);
      check.largest_difference = std::max(check.largest_difference, comparison.largest_difference);
      if (finding.failed() && !result_.divergence) result_.divergence = Describe(finding, check);
      if (comparison.loose) {
        result_.blurred_by_half = coarsest_ > kUlp;
        Note(
            absl::StrCat(check.name, " differs widely, but float error cannot be ruled out there"));
      }
    }
    NoteMissingKernels(attempt.reference);
    NoteMissingKernels(attempt.candidate);
    placed_.insert(attempt.reference.lossy_placed.begin(), attempt.reference.lossy_placed.end());
  }

  TensorCheck& CheckOf(const Finding& finding) {
    const Checkpoint& checkpoint = finding.reference;
    const auto [entry, added] = checks_.try_emplace(
        std::tuple(checkpoint.place, finding.kind, checkpoint.name), result_.tensors.size());
    if (added) {
      const std::string layer = checkpoint.value.layer.Label();
      result_.tensors.push_back({.kind = finding.kind,
                                 .name = checkpoint.Title(),
                                 .candidate_name = finding.candidate.Title(),
                                 .layer = layer.empty() ? checkpoint.Title() : layer});
    }
    return result_.tensors[entry->second];
  }

  Divergence Describe(const Finding& finding, const TensorCheck& check) const {
    const Comparison::Element& element = finding.comparison.first_failure;
    Divergence divergence = {.tensor = check.name,
                             .candidate_tensor = finding.candidate.Title(),
                             .layer = check.layer,
                             .sample = result_.samples,
                             .expected = element.expected,
                             .actual = element.actual,
                             .tolerance = element.tolerance,
                             .mismatch = finding.mismatch};
    if (finding.mismatch.empty()) {
      divergence.element = Coordinates(element.index, finding.reference.tensor().extents());
    }
    if (options_.log == nullptr) return divergence;
    absl::flat_hash_set<std::string> names;
    AddSegmentNames(finding.reference.place, names);
    AddSegmentNames(finding.candidate.place, names);
    for (const PassLog::Applied& applied : options_.log->applied) {
      if (names.contains(applied.node) &&
          !absl::c_linear_search(divergence.rewrites, applied.rewrite)) {
        divergence.rewrites.push_back(applied.rewrite);
      }
    }
    return divergence;
  }

  void Note(const std::string& gap) {
    if (noted_.insert(gap).second) result_.unchecked.push_back(gap);
  }

  void NoteMissingKernels(const Trace& trace) {
    for (const Place& place : trace.without_kernel) {
      const Op& op = place.graph->op(place.node);
      Note(absl::StrCat(place.Label(), " and all that it feeds: there is no kernel for ",
                        op.As<Opaque>() ? op.As<Opaque>()->type : op.name()));
    }
    if (trace.layers_skipped > 0) {
      Note(absl::StrCat("layers below an op without a kernel: ", trace.layers_skipped));
    }
  }

  void NoteLossyGaps() {
    // A body that has not run explains nothing either.
    const auto placed = [&](const Origin& origin) {
      return placed_.contains(origin) ||
             (origin.size() > 1 && !absl::c_linear_search(origin, Index(kNoValue)));
    };
    for (const PassLog::Applied& applied : result_.lossy) {
      if (!applied.error_bound) {
        Note(absl::StrCat(applied.node, ": ", applied.rewrite, " states no bound on its error"));
      } else if (absl::c_none_of(applied.origins, placed) && result_.divergence) {
        Note(absl::StrCat(result_.divergence->tensor, " differs, perhaps through ", applied.rewrite,
                          " at ", applied.node, ", which is no node of the first graph"));
        result_.divergence.reset();
      }
    }
  }

  const Evaluator& evaluator_;
  const VerifyOptions& options_;
  Interface interface_;
  double coarsest_;
  HalfFloats half_floats_;
  absl::flat_hash_map<Origin, double> lossy_bounds_;
  Side reference_;
  Side candidate_;
  TracedState free_states_[2];  // Of each graph when it runs on its own.
  std::vector<Agreement> agreements_;
  std::vector<Evidence> evidence_;
  // Kept only once the outputs have shown nothing. Each pair is listed with its layer.
  absl::flat_hash_map<Place, Evidence> layers_;
  absl::flat_hash_map<Place, std::pair<Place, Evidence>> paired_;
  Grace grace_;
  Doubts doubts_;
  absl::flat_hash_set<Origin> placed_;
  absl::flat_hash_set<Place> lone_;
  absl::flat_hash_map<std::tuple<Place, TensorCheck::Kind, std::string>, size_t> checks_;
  absl::flat_hash_set<std::string> noted_;
  Verification result_;
  double work_ = 1;
  double done_ = 0;
};

}  // namespace

absl::StatusOr<Verification> Verify(const Graph& reference, const Graph& candidate,
                                    const Evaluator& evaluator, const VerifyOptions& options) {
  // Graphs are cut at layers and quantizers, also at those within a composite.
  const std::optional<Graph> open[] = {WithoutComposites(reference), WithoutComposites(candidate)};
  return Verifier(open[0] ? *open[0] : reference, open[1] ? *open[1] : candidate, evaluator,
                  options)
      .Run();
}

}  // namespace lowbit
