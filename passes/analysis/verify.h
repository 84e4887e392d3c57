// Evidence that two graphs compute the same function. docs/verify.md explains the method.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lowbit/kernels/evaluator.h"
#include "lowbit/passes/rules/log.h"

namespace lowbit {

struct VerifyOptions {
  // The inputs of each run, by their names in the reference. Any that is left out is seeded.
  std::vector<NamedTensors> samples;
  int seeded_samples = 4;  // How many runs to make up if there are no samples.
  uint64_t seed = 1;
  // Steps by which any code may be off, as on a target that requantizes in integers.
  int allowed_steps = 0;
  // How the candidate was made from the reference, if known. It names the rewrites behind a
  // divergence, and gives the bounds of the lossy ones and the steps that rescaling may cost.
  const PassLog* log = nullptr;
  // Called often, with the share of the work that is done.
  std::function<void(double)> progress;
};

// One tensor of the reference against its counterpart, over all samples.
struct TensorCheck {
  enum class Kind : uint8_t { kCodes, kReals, kOutput };

  Kind kind = Kind::kCodes;
  std::string name;
  std::string candidate_name;
  std::string layer;  // The contraction that computes it, or else the last op that does.
  int64_t elements = 0;
  int64_t ties = 0;     // Codes that differ where the real value is within float error of a tie.
  int64_t allowed = 0;  // Elements that differ within allowed_steps or a lossy rewrite's bound.
  int64_t failures = 0;
  double largest_difference = 0;  // In steps, for codes.
};

// The first element that differs by more than rounding explains.
struct Divergence {
  std::string tensor;
  std::string candidate_tensor;
  std::string layer;
  int sample = 0;
  Ints element;
  double expected = 0;  // The reference's value, as the candidate would store it.
  double actual = 0;
  double tolerance = 0;
  std::string mismatch;  // If not empty, the tensors cannot be compared at all, and this says why.
  std::vector<std::string> rewrites;  // Those that touched the nodes which compute it.
};

// One output, when each graph runs on its own from end to end.
struct OutputAgreement {
  std::string name;
  double sqnr_db = 0;  // Infinite if they are equal.
  double largest_difference = 0;
  std::optional<double> top1;  // For scores: the share of rows whose best class is the same.
};

struct Verification {
  enum class Verdict : uint8_t {
    kPassed,
    kFailed,
    kIncomplete,  // No fault was found, but something is unchecked.
  };

  int samples = 0;
  std::vector<TensorCheck> tensors;  // In the order of the reference.
  std::optional<Divergence> divergence;
  std::vector<OutputAgreement> outputs;
  // Quantizers of the reference without a counterpart. They are checked as part of what follows.
  std::vector<std::string> unpaired;
  std::vector<std::string> renamed;    // Inputs and outputs that were paired by position alone.
  std::vector<std::string> unchecked;  // What could not be checked, and why. A sentence each.
  // Whether some of those are differences that rounding to f16 or bf16 could explain.
  bool blurred_by_half = false;
  std::vector<PassLog::Applied> lossy;  // The lossy rewrites whose bounds were granted.

  Verdict verdict() const;
  // The sums over the tensors of each layer, in order, and over all tensors.
  std::vector<TensorCheck> layers() const;
  TensorCheck total() const;
};

// Cuts both graphs at their quantizers, gives each segment of `candidate` what `reference`
// computed, and compares the results. Graphs whose inputs or outputs differ in type, order or
// shape fail. An error means that the reference cannot run on the samples.
absl::StatusOr<Verification> Verify(const Graph& reference, const Graph& candidate,
                                    const Evaluator& evaluator, const VerifyOptions& options = {});

// A few lines for people: the verdict, the divergence, the outputs and what is unchecked.
std::string ToString(const Verification& verification);

}  // namespace lowbit
