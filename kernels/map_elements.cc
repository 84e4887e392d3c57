#include "lowbit/kernels/map_elements.h"

#include <algorithm>
#include <cstring>

#include "lowbit/kernels/converter.h"
#include "lowbit/kernels/lazy_source.h"

namespace lowbit {
namespace {

// The tiles of all inputs stay in the first-level cache.
constexpr int64_t kTileBytes = 8192;
// A tile ends where a run of at least this many elements does. Shorter runs are spelt out.
constexpr int64_t kLongRun = 512;

// Each lazy source may hold a converted copy of an input of up to this many elements.
constexpr int64_t kMaxPrepared = 32768;

struct Tile {
  alignas(64) std::byte bytes[kTileBytes + 2 * kLoopBlock * sizeof(double)];
  // Which elements of a broadcast input it holds from an earlier tile of the result.
  int64_t first = -1;
  int64_t count = 0;
};

// Part of a tensor in memory: `data` starts with element `first`.
struct View {
  const std::byte* data = nullptr;
  int64_t first = 0;
  int64_t end = 0;
};

// The type in which the loop can take elements of `type`. Bytes need less of the cache.
ElementType FetchedType(ElementType type, const Formula& formula) {
  const bool as_bytes = formula.widens_bytes && IsInteger(type) && BitWidth(type) <= 8;
  return as_bytes ? UnpackedType(type) : formula.working;
}

ElementType WrittenType(const Formula& formula) {
  if (formula.options.small_float) return formula.result;
  return formula.options.bytes ? ElementType::kI8 : formula.working;
}

// One input, as the elements of the result see it.
class Input {
 public:
  Input(const Loops& loops, Tensor tensor, const Formula& formula, IntSpan extents)
      : loops_(&loops),
        tensor_(std::move(tensor)),
        convert_(loops, tensor_.element(), formula.working),
        width_(WidthOf(formula.working)) {
    int64_t stride = 1;
    for (int back = 1; back <= static_cast<int>(extents.size()); ++back) {
      const int64_t extent = extents[extents.size() - back];
      if (extent == 1) continue;
      const bool varies = back <= tensor_.rank() && tensor_.extents()[tensor_.rank() - back] != 1;
      if (!axes_.empty() && (axes_.back().stride != 0) == varies) {
        axes_.back().extent *= extent;
      } else {
        axes_.push_back({extent, varies ? stride : 0});
      }
      if (varies) stride *= extent;
    }
    if (axes_.empty()) axes_.push_back({1, 1});
    for (const Axis& axis : axes_) {
      if (&axis != &axes_.back() || axis.stride != 0) period_ *= axis.extent;
    }
    const ElementType fetched = FetchedType(tensor_.element(), formula);
    if (fetched == formula.working || axes_[0].stride == 0 || spelt_out()) return;
    convert_ = Converter(loops, tensor_.element(), fetched);
    width_ = 1;
    storage_ = IsSigned(fetched) ? Stream::Storage::kI8 : Stream::Storage::kU8;
  }

  const Tensor& tensor() const { return tensor_; }
  // After how many elements of the result it starts over, or 1 if it never does.
  int64_t period() const { return axes_.back().stride == 0 ? period_ : 1; }

  // Whether the loop can read whole blocks of it where they are.
  bool in_place() const {
    return tensor_.data() && !spelt_out() && (axes_[0].stride == 0 || convert_.copies());
  }

  // Computes part of a lazy input into `buffer`.
  View Compute(int64_t first, int64_t count, std::byte* buffer) const {
    const int64_t start = BitWidth(tensor_.element()) < 8 ? first / 4 * 4 : first;
    tensor_.source()->Read(start, first + count - start, buffer);
    return {buffer, start, first + count};
  }

  // How many of `count` elements from `first` on one tile should take.
  int64_t Limit(int64_t first, int64_t count) const {
    const int64_t run = axes_[0].extent;
    return axes_.size() > 1 && run >= kLongRun ? std::min(count, run - first % run) : count;
  }

  // The elements as the loop takes them, in `tile` unless they can be read where they are.
  Stream Fetch(View view, int64_t first, int64_t count, Tile& tile, Tile& spare) const {
    if (!view.data) {
      view = Compute(first, count, convert_.copies() ? tile.bytes : spare.bytes);
      if (convert_.copies()) return {tile.bytes, false, storage_};
    }
    const bool spelt_out = this->spelt_out();
    const bool repeats = !spelt_out && axes_[0].stride == 0;
    const int64_t offset = spelt_out ? first % period_ : Locate(first);
    if (!spelt_out && !repeats && convert_.copies() &&
        offset + RoundUp(count, kLoopBlock) <= view.end) {
      return {view.data + (offset - view.first) * width_, false, storage_};
    }
    if (offset == tile.first && (repeats || count <= tile.count))
      return {tile.bytes, repeats, storage_};
    tile.first = offset;
    tile.count = count;
    if (spelt_out) {
      SpellOut(first, count, tile.bytes, spare.bytes);
    } else if (repeats) {
      convert_(view.data, offset, spare.bytes, 0, 1);
      loops_->repeat(width_, spare.bytes, 1, kLoopBlock, tile.bytes);
    } else {
      convert_(view.data, offset - view.first, tile.bytes, 0, count);
    }
    return {tile.bytes, repeats, storage_};
  }

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;  // 0 where the input is broadcast.
  };

  bool spelt_out() const { return axes_.size() > 1 && axes_[0].extent < kLongRun; }

  int64_t Locate(int64_t index) const {
    int64_t offset = 0;
    for (size_t i = 0; i + 1 < axes_.size(); ++i) {
      offset += index % axes_[i].extent * axes_[i].stride;
      index /= axes_[i].extent;
    }
    return offset + index * axes_.back().stride;
  }

  void SpellOut(int64_t first, int64_t count, std::byte* out, std::byte* spare) const {
    const int64_t run = axes_[0].extent;
    for (const int64_t end = first + count; first < end;) {
      const int64_t length = std::min(end - first, run - first % run);
      const int64_t runs_left = axes_[1].extent - first / run % axes_[1].extent;
      const int64_t runs = length < run ? 1 : std::min((end - first) / run, runs_left);
      const int64_t bytes = runs * length * width_;
      if (axes_[0].stride == 0) {
        convert_(tensor_.data(), Locate(first), spare, 0, runs);
        loops_->repeat(width_, spare, runs, length, out);
      } else {
        convert_(tensor_.data(), Locate(first), out, 0, length);
        for (int64_t done = length * width_; done < bytes; done *= 2) {
          std::memcpy(out + done, out, std::min(done, bytes - done));
        }
      }
      first += runs * length;
      out += bytes;
    }
  }

  const Loops* loops_;
  Tensor tensor_;  // In memory if it is broadcast.
  Converter convert_;
  int width_;
  Stream::Storage storage_ = Stream::Storage::kWorkingType;
  int64_t period_ = 1;
  // Those of the result, innermost first, merged so that broadcast ones alternate with the others.
  absl::InlinedVector<Axis, 3> axes_;
};

class MapSource final : public LazySource {
 public:
  MapSource(const Loops& loops, const Formula& formula, IntSpan extents)
      : formula_(formula),
        extents_(extents.begin(), extents.end()),
        store_(loops, WrittenType(formula), formula.result, formula.saturate),
        result_bits_(BitWidth(formula.result)),
        tile_size_(kTileBytes / WidthOf(formula.working)),
        in_place_(formula.loop && store_.copies()) {}

  const Formula& formula() const { return formula_; }
  const Ints& extents() const { return extents_; }
  absl::Span<const Input> inputs() const { return inputs_; }

  void Add(Input input) {
    const Tensor& tensor = input.tensor();
    if (tensor.source()) {
      cost_ += CostOf(tensor);
      grain_ = std::max(grain_, GrainOf(tensor));
      tile_size_ = std::min(tile_size_, kTileBytes / WidthOf(UnpackedType(tensor.element())));
    }
    period_ = std::max(period_, input.period());
    in_place_ = in_place_ && input.in_place();
    inputs_.push_back(std::move(input));
  }

  // Inputs with a large grain are computed a slab at a time, and the others tile by tile.
  void Read(int64_t first, int64_t count, std::byte* out) const override {
    Cursor cursor;
    cursor.out = out;
    cursor.first = first;
    std::array<Scratch, kMaxMapInputs> slabs;
    for (int64_t done = 0; done < count;) {
      const int64_t start = first + done;
      int64_t length = count - done;
      if (grain_ > kSmallSize) length = std::min(length, grain_ - start % grain_);
      for (size_t i = 0; i < inputs_.size(); ++i) {
        const Tensor& tensor = inputs_[i].tensor();
        cursor.views[i] = {tensor.data(), 0, tensor.size()};
        if (grain_ > kSmallSize && GrainOf(tensor) > kSmallSize) {
          std::byte* slab = slabs[i].Reserve(ByteSize(tensor.element(), length + kLoopBlock));
          cursor.views[i] = inputs_[i].Compute(start, length, slab);
        }
      }
      ReadTiles(cursor, start, length);
      done += length;
    }
  }

 private:
  // What one Read keeps from tile to tile.
  struct Cursor {
    Tile tiles[kMaxMapInputs];
    Tile spare;
    View views[kMaxMapInputs];
    std::byte* out = nullptr;
    int64_t first = 0;  // The element that `out` starts with.
  };

  void ReadTiles(Cursor& cursor, int64_t first, int64_t count) const {
    // Tiles of whole periods find the same scales in place.
    const int64_t most = period_ < tile_size_ ? tile_size_ - tile_size_ % period_ : tile_size_;
    Stream streams[kMaxMapInputs] = {};
    for (const int64_t end = first + count; first < end;) {
      int64_t length = in_place_ ? end - first : std::min(most, end - first);
      for (const Input& input : inputs_) length = input.Limit(first, length);
      if (length > most) length -= length % kLoopBlock;
      for (size_t i = 0; i < inputs_.size(); ++i) {
        streams[i] =
            inputs_[i].Fetch(cursor.views[i], first, length, cursor.tiles[i], cursor.spare);
      }
      const int64_t position = first - cursor.first;
      if (!formula_.loop) {
        store_(static_cast<const std::byte*>(streams[0].data), 0, cursor.out, position, length);
      } else if ((store_.copies() || (formula_.options.nibbles && position % 2 == 0)) &&
                 first + RoundUp(length, kLoopBlock) <= end) {
        formula_.loop(streams, formula_.options, cursor.out + position * result_bits_ / 8, length);
      } else {
        MapOptions unpacked = formula_.options;
        unpacked.nibbles = false;
        formula_.loop(streams, unpacked, cursor.spare.bytes, length);
        store_(cursor.spare.bytes, 0, cursor.out, position, length);
      }
      first += length;
    }
  }

  Formula formula_;
  Ints extents_;
  Converter store_;
  int result_bits_;
  int64_t tile_size_;
  bool in_place_;       // Whether whole blocks need no tile.
  int64_t period_ = 1;  // The longest of any input.
  absl::InlinedVector<Input, 3> inputs_;
};

// A small input that is read many times over: converted once, and a scalar if it is uniform.
absl::StatusOr<Tensor> Prepared(const Evaluator& evaluator, const Tensor& input,
                                ElementType working) {
  LOWBIT_ASSIGN_OR_RETURN(Tensor tensor, ConvertElements(evaluator, input, working));
  LOWBIT_ASSIGN_OR_RETURN(tensor, evaluator.Materialize(tensor));
  if (!tensor.IsUniform()) return tensor;
  LOWBIT_ASSIGN_OR_RETURN(Tensor scalar, Tensor::Allocate(working, {}));
  tensor.Read(0, 1, scalar.mutable_data());
  return scalar;
}

const MapSource* MapSourceOf(const Tensor& tensor) {
  return dynamic_cast<const MapSource*>(tensor.source().get());
}

// Inputs become `working` anyway, so a pending conversion to it can be skipped.
Tensor Unconverted(const Tensor& input, ElementType working) {
  const MapSource* lazy = input.element() == working ? MapSourceOf(input) : nullptr;
  if (!lazy || lazy->formula().loop || !NativeOf(working)) return input;
  const Tensor& source = lazy->inputs()[0].tensor();
  const bool only_converts =
      source.size() == input.size() && lazy->formula().working == UnpackedType(source.element());
  return only_converts ? source.Reshaped(input.extents()) : input;
}

absl::Status CheckComputable(ElementType type) {
  if (IsComputable(type)) return absl::OkStatus();
  return Unsupported("cannot compute with elements of type ", ToString(type));
}

}  // namespace

absl::StatusOr<Tensor> MapElements(const Evaluator& evaluator, const Formula& formula,
                                   absl::Span<const Tensor> inputs, IntSpan extents) {
  for (const Tensor& input : inputs) LOWBIT_RETURN_IF_ERROR(CheckComputable(input.element()));
  LOWBIT_RETURN_IF_ERROR(CheckComputable(formula.result));
  MapSource lazy(evaluator.loops(), formula, extents);
  const int64_t size = ElementCount(extents);
  for (const Tensor& input : inputs) {
    // A broadcast element would be computed again for each of its uses.
    const int budget = input.size() == size ? kCostBudget + 1 - lazy.cost() : 0;
    LOWBIT_ASSIGN_OR_RETURN(
        Tensor tensor,
        SourceOperand(evaluator, Unconverted(input, formula.working), kMaxGrain, budget));
    if (size > kSmallSize && tensor.size() <= std::min(size / 16, kMaxPrepared)) {
      LOWBIT_ASSIGN_OR_RETURN(tensor,
                              Prepared(evaluator, tensor, FetchedType(tensor.element(), formula)));
    }
    lazy.Add(Input(evaluator.loops(), std::move(tensor), formula, extents));
  }
  return FromSource(formula.result, extents, std::move(lazy));
}

Tensors PendingInputs(const Tensor& tensor, const Formula& formula) {
  const MapSource* lazy = MapSourceOf(tensor);
  Tensors inputs;
  if (lazy && lazy->formula().loop == formula.loop && tensor.element() == formula.result &&
      lazy->extents() == tensor.extents()) {
    for (const Input& input : lazy->inputs()) inputs.push_back(input.tensor());
  }
  return inputs;
}

absl::StatusOr<Tensor> ConvertElements(const Evaluator& evaluator, const Tensor& tensor,
                                       ElementType type, bool saturate) {
  if (tensor.element() == type) return tensor;
  const Formula formula = {
      .working = UnpackedType(tensor.element()), .result = type, .saturate = saturate};
  return MapElements(evaluator, formula, {&tensor, 1}, tensor.extents());
}

}  // namespace lowbit
