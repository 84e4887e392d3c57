#include "lowbit/passes/verify/trial.h"

#include "absl/algorithm/container.h"
#include "lowbit/passes/quantization/elements.h"

namespace lowbit {
namespace {

using Kind = TensorCheck::Kind;
using Suspect = Pairing::Suspect;

// A candidate that reads the wrong tensor would otherwise undo every pair above it, until the
// bounds excuse anything.
constexpr int kMostRoundsOfDoubt = 3;
constexpr int kMostTransplants = 4;

bool OutputFails(const Attempt& attempt) {
  return absl::c_any_of(attempt.findings,
                        [](const Finding& f) { return f.kind == Kind::kOutput && f.failed(); });
}

// Whether the bounds have excused more than ties and noise.
bool Strained(const Attempt& attempt) {
  return absl::c_any_of(attempt.findings, [](const Finding& f) {
    return !f.failed() && (f.comparison.wide || (f.kind == Kind::kOutput && f.comparison.visible));
  });
}

int64_t Agreements(const Attempt& attempt) {
  return absl::c_count_if(attempt.findings, [](const Finding& f) { return !f.failed(); });
}

Checkpoint OutputCheckpoint(const Graph& graph, const Trace& trace, size_t index) {
  const NodeId result = graph.results()[index];
  return {.place = {&graph, graph.producer(graph.input(result, 0))},
          .name = graph.name(result),
          .value = trace.results[index]};
}

absl::Status CompareOutput(Finding& finding, const Evaluator& evaluator) {
  const Traced& expected = finding.reference.value;
  const Tensor& a = finding.reference.tensor();
  const Tensor& b = finding.candidate.tensor();
  if (a.type() != b.type()) {
    finding.mismatch = absl::StrCat("it is ", ToString(a.type()), " in the first graph, but ",
                                    ToString(b.type()), " in the second");
    return absl::OkStatus();
  }
  // Integers that come straight from the inputs have no ties, however the candidate gets them.
  const bool exact = !HoldsNumbers(a) || (Roundoff(a.element()) == 0 && expected.approx.exact() &&
                                          (expected.above.empty() || expected.above.back() < 0));
  if (HoldsNumbers(a)) {
    Checkpoint actual = finding.candidate;
    if (exact && !actual.value.lossy) actual.value.approx = {b};
    LOWBIT_ASSIGN_OR_RETURN(finding.comparison,
                            Compare(finding.reference, actual, {.correct = false}, evaluator));
  }
  // Doubles do not tell all 64-bit integers apart.
  if ((!HoldsNumbers(a) || IsInteger(a.element())) && finding.comparison.differing() == 0 &&
      BitWidth(a.element()) >= 8 && a != b) {
    finding.mismatch = "its elements differ";
  }
  return absl::OkStatus();
}

class Trial {
 public:
  Trial(const Side& reference, const Side& candidate, Grace grace, Doubts& doubts,
        const Evaluator& evaluator)
      : reference_(reference),
        candidate_(candidate),
        grace_(grace),
        doubts_(doubts),
        evaluator_(evaluator) {}

  // The reference is first cut at every checkpoint, in the hope that each has a counterpart. A
  // difference counts only once no cut above it is in doubt.
  absl::StatusOr<Attempt> Decide() {
    while (true) {
      LOWBIT_ASSIGN_OR_RETURN(Attempt attempt, Run(std::nullopt));
      LOWBIT_ASSIGN_OR_RETURN(const bool decided, Examine(attempt));
      if (decided) return attempt;
    }
  }

 private:
  absl::StatusOr<Attempt> Run(const std::optional<Suspect>& forced) const {
    Attempt attempt = {{evaluator_, grace_, doubts_, forced}, reference_.state, candidate_.state};
    Pairing& pairing = attempt.pairing;
    TraceOptions options = reference_.options;
    options.visit = [&](Checkpoint& checkpoint) { return pairing.AddReference(checkpoint); };
    LOWBIT_ASSIGN_OR_RETURN(attempt.reference,
                            RunTraced(*reference_.graph, reference_.inputs, attempt.reference_state,
                                      evaluator_, options));
    options = candidate_.options;
    options.visit = [&](Checkpoint& checkpoint) { return pairing.AddCandidate(checkpoint); };
    absl::StatusOr<Trace> second = RunTraced(*candidate_.graph, candidate_.inputs,
                                             attempt.candidate_state, evaluator_, options);
    if (absl::IsResourceExhausted(second.status()) || absl::IsCancelled(second.status())) {
      return second.status();
    }
    std::vector<Pairing::Pair> pairs = pairing.pairs();
    std::ranges::sort(pairs, {}, &Pairing::Pair::reference);
    for (Pairing::Pair& pair : pairs) {
      const Checkpoint& checkpoint = pairing.references()[pair.reference];
      attempt.findings.push_back({checkpoint.of_codes ? Kind::kCodes : Kind::kReals, checkpoint,
                                  std::move(pair.candidate), std::move(pair.comparison), "",
                                  forced && forced->sure});
    }
    if (!second.ok()) {
      const absl::string_view why = second.status().message();
      attempt.findings.push_back(
          {.kind = Kind::kOutput,
           .reference = {.name = "the outputs"},
           .mismatch = absl::StrCat("the second graph does not run: ", why)});
      return attempt;
    }
    attempt.candidate = *std::move(second);
    for (size_t i = 0; i < attempt.reference.results.size(); ++i) {
      Finding finding = {Kind::kOutput, OutputCheckpoint(*reference_.graph, attempt.reference, i),
                         OutputCheckpoint(*candidate_.graph, attempt.candidate, i)};
      if (!finding.reference.value.known || !finding.candidate.value.known) continue;
      LOWBIT_RETURN_IF_ERROR(CompareOutput(finding, evaluator_));
      attempt.findings.push_back(std::move(finding));
    }
    return attempt;
  }

  bool DoubtCuts(const Pairing& pairing, const Marks& reference, const Marks& candidate) {
    if (pairing.DoubtLoneCuts(reference, candidate, doubts_)) return true;
    if (rounds_ == kMostRoundsOfDoubt || !pairing.DoubtPairs(reference, candidate, doubts_)) {
      return false;
    }
    ++rounds_;
    return true;
  }

  // Gives the suspect the values of its supposed counterpart. They are a pair if all below it then
  // agrees or, where they were `meant` to be one, if no less does. `attempt` then becomes that run.
  absl::StatusOr<bool> Transplant(const Suspect& suspect, bool meant, Attempt& attempt) const {
    LOWBIT_ASSIGN_OR_RETURN(Attempt forced, Run(suspect));
    const bool mends = !OutputFails(forced) && !Strained(forced);
    const bool harms = Agreements(forced) < Agreements(attempt);
    if (harms || !(meant || mends)) return false;
    attempt = std::move(forced);
    return true;
  }

  // Says whether `attempt`, which it may replace, is the last.
  absl::StatusOr<bool> Examine(Attempt& attempt) {
    const Pairing& pairing = attempt.pairing;
    const bool fails = OutputFails(attempt);
    const bool troubled = fails || Strained(attempt);
    LOWBIT_ASSIGN_OR_RETURN(const std::vector<Suspect> suspects, pairing.Suspects());
    for (const Suspect& suspect : suspects) {
      const bool meant = suspect.sure || suspect.namesake;
      if (!troubled && !meant) continue;
      if (DoubtCuts(pairing, pairing.references()[suspect.reference].value.above, suspect.above)) {
        return false;
      }
      const bool worth_trying = suspect.substantial && std::ssize(tried_) < kMostTransplants &&
                                tried_.insert(pairing.references()[suspect.reference].place).second;
      if (!meant && !worth_trying) continue;
      LOWBIT_ASSIGN_OR_RETURN(const bool proven, Transplant(suspect, meant, attempt));
      if (proven) return true;
    }
    for (const Finding& finding : attempt.findings) {
      if (finding.comparison.failures > 0 &&
          DoubtCuts(pairing, finding.reference.value.above, finding.candidate.value.above)) {
        return false;
      }
    }
    // The graphs differ, whatever the pairs are. What is left to find is where that begins.
    if (fails && !suspects.empty()) {
      LOWBIT_RETURN_IF_ERROR(Transplant(suspects.front(), false, attempt).status());
    }
    return true;
  }

  const Side& reference_;
  const Side& candidate_;
  Grace grace_;
  Doubts& doubts_;
  const Evaluator& evaluator_;
  int rounds_ = 0;
  absl::flat_hash_set<Place> tried_;
};

}  // namespace

absl::StatusOr<Attempt> TrySample(const Side& reference, const Side& candidate, Grace grace,
                                  Doubts& doubts, const Evaluator& evaluator) {
  return Trial(reference, candidate, grace, doubts, evaluator).Decide();
}

}  // namespace lowbit
