#include "lowbit/passes/verify/pairing.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/algorithm/container.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/rules/marks.h"

namespace lowbit {
namespace {

// How many checkpoints of one size, to either side of the last pair, are tried.
constexpr int kNeighbours = 64;
constexpr size_t kLongestClimb = 24;
constexpr int kMostSuspected = 6;  // Partners for one checkpoint, and likely faults in one run.
// One element in this many counts as few, and so does that share of a range.
constexpr int64_t kFewOf = 8;
// With fewer elements, two tensors can resemble each other by chance.
constexpr int64_t kMany = 32;

bool ShareLabel(const Checkpoint& a, const Checkpoint& b) {
  return !a.label.empty() && a.label == b.label;
}
bool ShareName(const Checkpoint& a, const Checkpoint& b) {
  return (!a.name.empty() && a.name == b.name) || ShareLabel(a, b);
}

// The entries of the ascending `list` that are nearest to `center`.
void AppendAround(const std::vector<int>& list, int center, std::vector<int>& result) {
  const int64_t middle = std::ranges::lower_bound(list, center) - list.begin();
  result.insert(result.end(), list.begin() + std::max<int64_t>(middle - kNeighbours, 0),
                list.begin() + std::min(middle + kNeighbours, std::ssize(list)));
}

std::pair<int64_t, int64_t> Cost(const Comparison& c) { return {c.failures, c.differing()}; }

// The one axis along which `padded` is longer than `plain`, if they are otherwise equal.
std::optional<int> PaddedAxis(IntSpan plain, IntSpan padded) {
  if (plain.size() != padded.size()) return std::nullopt;
  const size_t axis = std::ranges::mismatch(plain, padded).in1 - plain.begin();
  const bool longer = axis < plain.size() && padded[axis] > plain[axis] &&
                      plain.subspan(axis + 1) == padded.subspan(axis + 1);
  return longer ? std::optional(static_cast<int>(axis)) : std::nullopt;
}

bool HasError(const Approximation& approx) {
  return approx.relative > 0 || (approx.absolute && HullOf(approx.absolute).high > 0);
}

}  // namespace

absl::StatusOr<bool> Pairing::AddReference(Checkpoint& checkpoint) {
  const int index = static_cast<int>(references_.size());
  Approximation& approx = references_.emplace_back(checkpoint).value.approx;
  checkpoint.value.above = {index};
  paired_.push_back(false);
  joined_.push_back(false);
  by_size_[{checkpoint.tensor().size(), checkpoint.of_codes}].push_back(index);
  for (const std::string& name : {checkpoint.name, checkpoint.label}) {
    if (!name.empty()) by_name_[name].push_back(index);
  }
  // If lazy, the bound would keep the quantizer's input alive. Steps fit in a byte.
  Array bound(*evaluator_, approx.absolute);
  if (checkpoint.of_codes && IsInteger(approx.value.element()) && approx.absolute &&
      Width(checkpoint.limits()) <= 255) {
    bound = Min(bound, bound.Number(255)).As(ElementType::kU8);
  }
  LOWBIT_ASSIGN_OR_RETURN(approx.absolute, bound.Materialize());
  return !doubts_->contains(checkpoint.place);
}

Pairing::Ancestry Pairing::Climb(const Marks& reference, const Marks& candidate,
                                 size_t most) const {
  Ancestry ancestry;
  std::set<int, std::greater<>> pending(reference.begin(), reference.end());
  while (!pending.empty()) {
    const int mark = pending.extract(pending.begin()).value();
    if (mark < 0 || joined_[mark] || absl::c_linear_search(candidate, mark) ||
        ancestry.passed.size() == most) {
      AddMarks(ancestry.marks, {mark});
    } else {
      ancestry.passed.push_back(mark);
      pending.insert(references_[mark].value.above.begin(), references_[mark].value.above.end());
    }
  }
  return ancestry;
}

// The likeliest first.
std::vector<Pairing::Neighbour> Pairing::Neighbours(const Checkpoint& checkpoint) const {
  const int last = pairs_.empty() ? -1 : pairs_.back().reference;
  const Marks& above = checkpoint.value.above;
  std::vector<int> indices;
  if (const auto sized = by_size_.find(std::pair(checkpoint.tensor().size(), checkpoint.of_codes));
      sized != by_size_.end()) {
    AppendAround(sized->second, last, indices);
    AppendAround(sized->second, above.empty() ? -1 : above.back(), indices);
  }
  for (const std::string& name : {checkpoint.name, checkpoint.label}) {
    if (const auto named = by_name_.find(name); named != by_name_.end()) {
      AppendAround(named->second, last, indices);
    }
  }
  absl::c_sort(indices);
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());

  std::vector<Neighbour> result;
  for (const int index : indices) {
    const Checkpoint& other = references_[index];
    if (other.tensor().size() != checkpoint.tensor().size() ||
        other.of_codes != checkpoint.of_codes)
      continue;
    const Ancestry ancestry = Climb(other.value.above, above, kLongestClimb);
    const bool alike = ancestry.marks == above;
    // A second checkpoint for one tensor must be a copy of the first, and not computed from it.
    if (paired_[index] && !alike) continue;
    result.push_back({index, ShareName(other, checkpoint),
                      absl::c_find_first_of(above, ancestry.marks) != above.end(), alike,
                      ancestry.passed.size()});
  }
  std::ranges::sort(result, {}, [&](const Neighbour& n) {
    return std::tuple(bool{paired_[n.index]}, !n.alike, n.alike ? n.distance : 0, !n.namesake,
                      !n.related, std::abs(n.index - last), n.index);
  });
  return result;
}

absl::StatusOr<std::optional<Pairing::Match>> Pairing::Read(int reference,
                                                            const Checkpoint& checkpoint,
                                                            int64_t most_failures) const {
  std::optional<Match> best;
  CompareOptions options = {.grace = grace_, .most_failures = most_failures};
  if (checkpoint.copies && checkpoint.value.lossy)
    options.grace.steps = 0;  // Its bound holds them.
  for (const Recoding& recoding : LikelyRecodings(references_[reference], checkpoint)) {
    options.recoding = recoding;
    LOWBIT_ASSIGN_OR_RETURN(Comparison comparison,
                            Compare(references_[reference], checkpoint, options, *evaluator_));
    if (comparison.failures > most_failures) continue;
    // Unrelated codes are about as far off however they are read, so the likeliest way stays.
    const bool better =
        !best || (comparison.failures == 0 ? Cost(comparison) < Cost(best->comparison)
                                           : 2 * comparison.failed_by < best->comparison.failed_by);
    if (better) best = Match{reference, std::move(comparison)};
    if (best->comparison.failures + best->comparison.allowed == 0 &&
        best->comparison.differing() * kFewOf <= checkpoint.tensor().size()) {
      break;
    }
  }
  return best;
}

absl::StatusOr<std::optional<Pairing::Match>> Pairing::Agreeing(
    const Checkpoint& checkpoint) const {
  std::optional<Match> best;
  const int64_t size = checkpoint.tensor().size();
  for (const Neighbour& neighbour : Neighbours(checkpoint)) {
    if (best && !neighbour.alike && !neighbour.namesake) break;
    LOWBIT_ASSIGN_OR_RETURN(std::optional<Match> match, Read(neighbour.index, checkpoint, 0));
    if (!match || match->comparison.gross) continue;
    const Comparison& comparison = match->comparison;
    if (!neighbour.alike && !neighbour.namesake) {
      const bool close = !checkpoint.of_codes || comparison.differing() * kFewOf <= size;
      if (!close || comparison.loose || size < kFewOf || comparison.spread == 0) continue;
    }
    // Few levels, each with a step of grace, agree with anything.
    const bool in_place = neighbour.namesake || (neighbour.alike && neighbour.distance == 0);
    if (!in_place && comparison.allowed * kFewOf > comparison.unclamped) continue;
    // A clamped copy differs less only because it hides most of the ties.
    if (best && 2 * comparison.unclamped < best->comparison.unclamped) continue;
    const bool settled = neighbour.namesake || comparison.differing() == 0 || !checkpoint.of_codes;
    if (!best || Cost(comparison) < Cost(best->comparison)) best = std::move(match);
    if (settled) break;
  }
  return best;
}

absl::StatusOr<std::optional<Pairing::Cropped>> Pairing::Crop(const Checkpoint& checkpoint) const {
  const Marks& above = checkpoint.value.above;
  const Ints& extents = checkpoint.tensor().extents();
  const int first = std::max(above.empty() ? 0 : above.back(), 0);
  const int end = std::min(first + kNeighbours, static_cast<int>(references_.size()));
  for (int index = first; index < end && checkpoint.of_codes && !checkpoint.copies; ++index) {
    const Checkpoint& other = references_[index];
    if (paired_[index] || !other.of_codes) continue;
    const std::optional<int> axis = PaddedAxis(other.tensor().extents(), extents);
    if (!axis || Climb(other.value.above, above, kLongestClimb).marks != above) continue;
    const auto part = [&](const Tensor& tensor, int64_t begin, int64_t stop) {
      const auto list = [&](int64_t n) { return Array(*evaluator_, Tensor::List({n})); };
      const Array whole = Array(*evaluator_, tensor).BroadcastTo(extents);
      return whole.Apply(Slice{}, {list(begin), list(stop), list(*axis)}).Materialize();
    };
    const int64_t length = other.tensor().extents()[*axis];
    Cropped cropped = {checkpoint, *axis};
    LOWBIT_ASSIGN_OR_RETURN(cropped.padding, part(checkpoint.tensor(), length, extents[*axis]));
    LOWBIT_ASSIGN_OR_RETURN(const Tensor before,
                            part(checkpoint.tensor(), length - 1, extents[*axis] - 1));
    if (Width(HullOf(cropped.padding)) != 0 && cropped.padding != before) continue;
    Approximation& approx = cropped.checkpoint.value.approx;
    LOWBIT_ASSIGN_OR_RETURN(approx.value, part(approx.value, 0, length));
    LOWBIT_ASSIGN_OR_RETURN(approx.absolute, part(approx.absolute, 0, length));
    return std::optional(std::move(cropped));
  }
  return std::nullopt;
}

absl::StatusOr<bool> Pairing::AddCandidate(Checkpoint& checkpoint) {
  const int number = candidates_++;
  const bool forced = forced_ && forced_->candidate == number;
  const bool whole =
      forced && references_[forced_->reference].tensor().size() == checkpoint.tensor().size();
  std::optional<Match> match;
  if (!forced || whole) {
    LOWBIT_ASSIGN_OR_RETURN(
        match, forced ? Read(forced_->reference, checkpoint, kMaxElements) : Agreeing(checkpoint));
  }
  LOWBIT_ASSIGN_OR_RETURN(const std::optional<Cropped> cropped,
                          match || whole ? std::optional<Cropped>() : Crop(checkpoint));
  if (cropped) {
    LOWBIT_ASSIGN_OR_RETURN(match, forced
                                       ? Read(forced_->reference, cropped->checkpoint, kMaxElements)
                                       : Agreeing(cropped->checkpoint));
  }
  if (match) {
    const int index = match->reference;
    const auto doubt = doubts_->find(references_[index].place);
    Tensor corrected = std::exchange(match->comparison.corrected, Tensor());
    if (cropped) {
      const Array joined =
          Array(*evaluator_, corrected)
              .Apply(Concat{cropped->axis}, {Array(*evaluator_, cropped->padding)});
      LOWBIT_ASSIGN_OR_RETURN(corrected, joined.Materialize());
    }
    // Among few or equal codes, those that a tie has moved can also pass for a shift of them all.
    const bool near_tie =
        HasError(checkpoint.value.approx) || HasError(references_[index].value.approx);
    const bool few =
        match->comparison.unclamped < kMany &&
        (match->comparison.differing() > 0 || (near_tie && checkpoint.tensor().size() < kFewOf));
    const bool guessed =
        checkpoint.of_codes && (few || (near_tie && match->comparison.spread == 0));
    // A tensor that the candidate computes twice is counted once.
    if (!paired_[index]) {
      pairs_.push_back({index,
                        {checkpoint.place, checkpoint.of_codes, checkpoint.name, checkpoint.label},
                        std::move(match->comparison)});
    }
    paired_[index] = true;
    if (forced || doubt == doubts_->end() || doubt->second != Doubt::kApart) {
      if (!forced && guessed) guessed_.insert(index);
      joined_[index] = doubt == doubts_->end();
      checkpoint.value.approx.value = std::move(corrected);
      checkpoint.value.above = {index};
      checkpoint.rounded =
          !checkpoint.of_codes &&
          !IsLossless(references_[index].tensor().element(), checkpoint.tensor().element());
      return true;
    }
  }
  Array bound(*evaluator_, checkpoint.value.approx.absolute);
  if (checkpoint.of_codes && !checkpoint.copies && grace_.steps > 0) {
    bound = Max(bound, bound.Number(grace_.steps));
    checkpoint.value.lossy = true;
  }
  LOWBIT_ASSIGN_OR_RETURN(checkpoint.value.approx.absolute, bound.Materialize());
  if (!match) open_.emplace_back(number, checkpoint);
  if (!match && cropped) open_.emplace_back(number, cropped->checkpoint);
  return false;
}

// Codes may be stored in ways that no recoding covers, such as reflected in some channels or
// clamped elsewhere, and two different quantizers may stand in one position. None of that leaves
// all of many codes close, with some off in mid-range.
Pairing::Suspect Pairing::Weigh(const Neighbour& neighbour, const Comparison& comparison,
                                const Checkpoint& checkpoint) const {
  const Checkpoint& other = references_[neighbour.index];
  const int64_t size = checkpoint.tensor().size();
  const bool regular = !other.irregular && !checkpoint.irregular;
  const bool close =
      comparison.unclamped >= kMany && comparison.largest_difference * kFewOf <= comparison.spread;
  const bool slight =
      comparison.failures * kFewOf <= size && comparison.largest_difference <= 1 + grace_.steps;
  const bool plain = close || 4 * comparison.mirrored < comparison.failures;
  const bool in_place = neighbour.alike && comparison.interior > 0;
  return {.reference = neighbour.index,
          .above = checkpoint.value.above,
          .sure = checkpoint.of_codes
                      ? neighbour.alike && close && (slight || (regular && in_place))
                      : ShareLabel(other, checkpoint) || (neighbour.namesake && close),
          .substantial = plain && (size >= kMany || in_place),
          .namesake = neighbour.namesake && checkpoint.of_codes && !checkpoint.copies && regular &&
                      plain && in_place && size >= kFewOf};
}

absl::StatusOr<std::optional<Pairing::Suspect>> Pairing::Suspicion(
    int number, const Checkpoint& checkpoint) const {
  std::optional<Suspect> best;
  int left = kMostSuspected;
  for (const Neighbour& neighbour : Neighbours(checkpoint)) {
    if (paired_[neighbour.index] || !(neighbour.related || neighbour.namesake) ||
        references_[neighbour.index].tensor().extents() != checkpoint.tensor().extents()) {
      continue;
    }
    LOWBIT_ASSIGN_OR_RETURN(const std::optional<Match> match,
                            Read(neighbour.index, checkpoint, kMaxElements));
    if (!match || match->comparison.failures == 0) continue;
    Suspect suspect = Weigh(neighbour, match->comparison, checkpoint);
    suspect.candidate = number;
    if (!best || suspect.sure || (suspect.namesake && !best->namesake)) best = std::move(suspect);
    if (best->sure || --left == 0) break;
  }
  return best;
}

absl::StatusOr<std::vector<Pairing::Suspect>> Pairing::Suspects() const {
  std::vector<Suspect> suspects;
  int left = kMostSuspected;
  for (const auto& [number, checkpoint] : open_) {
    LOWBIT_ASSIGN_OR_RETURN(const std::optional<Suspect> suspect, Suspicion(number, checkpoint));
    if (!suspect) continue;
    suspects.push_back(*suspect);
    if ((suspect->sure || suspect->namesake) && --left == 0) break;
  }
  return suspects;
}

bool Pairing::DoubtLoneCuts(const Marks& reference, const Marks& candidate, Doubts& doubts) const {
  const std::vector<int> passed = Climb(reference, candidate, references_.size()).passed;
  const bool forgot = absl::c_any_of(passed, [&](int index) {
    return !doubts.contains(references_[index].place) && HasError(references_[index].value.approx);
  });
  if (!forgot) return false;
  for (const int index : passed) doubts.try_emplace(references_[index].place, Doubt::kUncut);
  return true;
}

bool Pairing::DoubtPairs(const Marks& reference, const Marks& candidate, Doubts& doubts) const {
  const Marks marks = Climb(reference, candidate, references_.size()).marks;
  bool added = false;
  for (const int mark : marks) {
    if (mark < 0 || absl::c_linear_search(candidate, mark)) continue;
    added |= doubts.try_emplace(references_[mark].place, Doubt::kUncut).second;
  }
  for (const int mark : candidate) {
    if (mark < 0 || (absl::c_linear_search(marks, mark) && !guessed_.contains(mark))) continue;
    added |= std::exchange(doubts[references_[mark].place], Doubt::kApart) != Doubt::kApart;
  }
  return added;
}

}  // namespace lowbit
