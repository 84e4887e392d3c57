// Finds, for each checkpoint of the candidate, the checkpoint of the reference that holds the same
// tensor.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "lowbit/passes/verify/comparison.h"

namespace lowbit {

// A cut forgets the errors above it, which is right only if the other graph is cut alike. This says
// what is done instead at a checkpoint of the reference where that is in doubt.
enum class Doubt : uint8_t {
  kUncut,  // The reference keeps its error.
  kApart,  // The candidate also keeps its own values and error.
};

using Doubts = absl::flat_hash_map<Place, Doubt>;

// Two checkpoints are a pair if they agree to within their error bounds, and if that is no
// accident: they are computed from the same pairs above them, or share a name, or agree closely in
// many values. The mark of a checkpoint of the reference, and of its counterpart, is its number.
class Pairing {
 public:
  struct Pair {
    int reference = 0;
    Checkpoint candidate;  // Without its tensors.
    Comparison comparison;
  };

  // A checkpoint of the candidate that agrees with nothing, and a checkpoint that it may have been
  // meant for.
  struct Suspect {
    int candidate = 0;
    int reference = 0;
    Marks above;               // Of the candidate's checkpoint.
    bool sure = false;         // Whether they are too alike to be different tensors.
    bool substantial = false;  // Whether they hold enough plain values for a trial to tell.
    bool namesake = false;     // Whether they are plain quantizers of one name and position.
  };

  // The checkpoints of `forced` are paired although they differ.
  Pairing(const Evaluator& evaluator, Grace grace, const Doubts& doubts,
          std::optional<Suspect> forced)
      : evaluator_(&evaluator), grace_(grace), doubts_(&doubts), forced_(std::move(forced)) {}

  // These say whether to cut the graph. A checkpoint of the candidate then has the reference's
  // values.
  absl::StatusOr<bool> AddReference(Checkpoint& checkpoint);
  absl::StatusOr<bool> AddCandidate(Checkpoint& checkpoint);

  const std::vector<Checkpoint>& references() const { return references_; }
  const std::vector<Pair>& pairs() const { return pairs_; }
  bool paired(int reference) const { return paired_[reference]; }

  // In the order of the candidate.
  absl::StatusOr<std::vector<Suspect>> Suspects() const;

  // Given the marks above two tensors that differ, these doubt the cuts that may be the cause, and
  // say whether any is new. The first takes those without a counterpart, and the second the pairs
  // that only one of the tensors is computed from, or that rest on few values.
  bool DoubtLoneCuts(const Marks& reference, const Marks& candidate, Doubts& doubts) const;
  bool DoubtPairs(const Marks& reference, const Marks& candidate, Doubts& doubts) const;

 private:
  struct Ancestry {
    Marks marks;
    std::vector<int> passed;
  };

  struct Neighbour {
    int index = 0;
    bool namesake = false;
    bool related = false;  // Whether both are computed from some common pair or input,
    bool alike = false;    // or from the very same ones.
    size_t distance = 0;   // The checkpoints without a counterpart between it and those.
  };

  // A checkpoint without the channels that were added to its end.
  struct Cropped {
    Checkpoint checkpoint;
    int axis = 0;
    Tensor padding;
  };

  struct Match {
    int reference = 0;
    Comparison comparison;
  };

  // Follows `reference` up through at most `most` checkpoints at which the graphs are not both cut.
  Ancestry Climb(const Marks& reference, const Marks& candidate, size_t most) const;
  std::vector<Neighbour> Neighbours(const Checkpoint& checkpoint) const;
  // If `checkpoint` has the position of an unpaired one, and its extents but for padding, which is
  // one code or repeats the last channel.
  absl::StatusOr<std::optional<Cropped>> Crop(const Checkpoint& checkpoint) const;
  // The way of reading `reference` that fails, or else differs, least.
  absl::StatusOr<std::optional<Match>> Read(int reference, const Checkpoint& checkpoint,
                                            int64_t most_failures) const;
  absl::StatusOr<std::optional<Match>> Agreeing(const Checkpoint& checkpoint) const;
  absl::StatusOr<std::optional<Suspect>> Suspicion(int number, const Checkpoint& checkpoint) const;
  Suspect Weigh(const Neighbour& neighbour, const Comparison& comparison,
                const Checkpoint& checkpoint) const;

  const Evaluator* evaluator_;
  Grace grace_;
  const Doubts* doubts_;
  std::optional<Suspect> forced_;
  std::vector<Checkpoint> references_;
  std::vector<bool> paired_;
  std::vector<bool> joined_;          // Paired, with both graphs cut.
  absl::flat_hash_set<int> guessed_;  // Pairs that changed codes on the evidence of a few.
  absl::flat_hash_map<std::pair<int64_t, bool>, std::vector<int>> by_size_;
  absl::flat_hash_map<std::string, std::vector<int>> by_name_;
  std::vector<Pair> pairs_;
  std::vector<std::pair<int, Checkpoint>> open_;
  int candidates_ = 0;
};

}  // namespace lowbit
