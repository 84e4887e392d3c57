// Measures one layer of a quantized graph against the same layer in float, sample by sample.
#pragma once

#include <map>

#include "lowbit/tools/api/compare.h"
#include "lowbit/tools/api/layer_parts.h"

namespace lowbit {

using RecordedValues = absl::flat_hash_map<ValueId, Tensor>;

class LayerMeter {
 public:
  struct Side {
    const Graph& graph;
    const LayerParts& layer;
    const RecordedValues& values;  // Of the current sample.
  };

  LayerMeter(Side original, Side quantized, const Evaluator& evaluator);

  // The values that the run of each graph must record.
  Values WantedOfOriginal() const;
  Values WantedOfQuantized() const;

  // Adds the current sample. What cannot be measured becomes a note, not an error.
  absl::Status Measure();

  void Fill(LayerLoss& loss) const;

 private:
  struct Energy {
    double signal = 0;
    double noise = 0;

    double ratio() const { return noise == 0 ? 0 : noise / signal; }
  };

  struct Tally {
    QuantizerUse use;
    std::vector<uint8_t> seen;  // By level.
    int64_t values = 0;
    std::optional<int64_t> clipped;
  };

  absl::Status Add(const Tensor& expected, const Tensor& actual, Energy& energy) const;
  absl::StatusOr<Tensor> Decoded(Replay& replay, const LayerResult& result) const;
  absl::StatusOr<size_t> Nearest(const Tensor& actual, size_t first, bool linear) const;

  absl::Status MeasureOwn();
  absl::StatusOr<Tensor> Feed(int port, Replay& replay);
  absl::StatusOr<bool> IsSmoothed(int port, const Tensor& input) const;
  absl::Status MeasureTail(const Tensor& sums);
  absl::Status MeasurePiledUp();

  absl::Status TallyQuantizer(int slot, NodeId quantizer, Replay& replay, const Tensor& data);
  absl::Status TallyWeights(int port, Replay& replay);

  Side original_;
  Side quantized_;
  const Evaluator& evaluator_;

  // Positions among the results of the quantized layer, and those that match in the original.
  size_t linear_ = 0;
  size_t own_end_ = 0;
  size_t end_ = 0;
  std::optional<size_t> linear_match_;
  std::optional<size_t> own_end_match_;
  std::optional<size_t> end_match_;
  std::array<std::optional<bool>, 2> smoothed_;

  Energy piled_up_;
  Energy own_;
  Energy weights_;
  Energy inputs_;
  Energy output_;
  std::map<int, Tally> tallies_;  // By port, then the output.
  std::string why_not_own_;
  std::string why_not_piled_up_;
};

}  // namespace lowbit
