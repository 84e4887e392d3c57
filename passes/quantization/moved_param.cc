#include "lowbit/passes/quantization/moved_param.h"

#include <algorithm>
#include <vector>

#include "lowbit/passes/quantization/refusals.h"

namespace lowbit {
namespace {

// Input axes [in, in_end) hold the same elements as output axes [out, out_end).
struct Block {
  size_t in, in_end, out, out_end;
};

// The smallest block at the front of both lists, as its two lengths, if it can be told.
std::optional<std::pair<size_t, size_t>> LeadingBlock(absl::Span<const Dim> in,
                                                      absl::Span<const Dim> out) {
  if (in.empty() || out.empty()) return std::nullopt;
  if (in[0].SameAs(out[0])) return std::pair<size_t, size_t>(1, 1);
  if (in[0].SameAs(1)) return std::pair<size_t, size_t>(1, 0);
  if (out[0].SameAs(1)) return std::pair<size_t, size_t>(0, 1);
  size_t i = 0;
  size_t o = 0;
  int64_t in_size = 1;
  int64_t out_size = 1;
  do {
    const bool grow_in = in_size <= out_size;
    if (grow_in ? i == in.size() : o == out.size()) return std::nullopt;
    const Dim& next = grow_in ? in[i++] : out[o++];
    if (!next.known() || next.value() == 0) return std::nullopt;
    (grow_in ? in_size : out_size) *= next.value();
  } while (in_size != out_size);
  return std::pair(i, o);
}

// Cuts a reshape into its smallest blocks. What unknown extents hide becomes one block.
std::vector<Block> CutIntoBlocks(Dims in, Dims out) {
  std::vector<Block> blocks;
  Block rest{0, in.size(), 0, out.size()};
  for (const bool from_back : {false, true}) {
    while (const auto lengths = LeadingBlock(in, out)) {
      const auto [i, o] = *lengths;
      if (from_back) {
        blocks.push_back({rest.in_end - i, rest.in_end, rest.out_end - o, rest.out_end});
        rest = {rest.in, rest.in_end - i, rest.out, rest.out_end - o};
      } else {
        blocks.push_back({rest.in, rest.in + i, rest.out, rest.out + o});
        rest = {rest.in + i, rest.in_end, rest.out + o, rest.out_end};
      }
      in.erase(in.begin(), in.begin() + static_cast<int64_t>(i));
      out.erase(out.begin(), out.begin() + static_cast<int64_t>(o));
    }
    std::reverse(in.begin(), in.end());
    std::reverse(out.begin(), out.end());
  }
  blocks.push_back(rest);
  return blocks;
}

// Sets extents [first, end) to those of `shape`. Says whether they are known.
bool TakeExtents(const Shape& shape, size_t first, size_t end, Ints& extents) {
  for (size_t axis = first; axis < end; ++axis) {
    if (!shape.dims()[axis].known()) return false;
    extents[axis] = shape.dims()[axis].value();
  }
  return true;
}

OrDeclined<Param> Regrouped(const Param& param, const Shape& shape, const Regroup& step) {
  const Shape result = ShapeAfter(step, shape);
  const size_t first = step.first;
  Ints before = param.ExtentsAt(shape.rank());
  Ints after(before.begin(), before.begin() + step.first);
  after.insert(after.end(), step.dims.size(), 1);
  after.insert(after.end(), before.begin() + step.first + step.count, before.end());

  const auto* dims = shape.dims().begin() + step.first;
  for (const Block& block : CutIntoBlocks(Dims(dims, dims + step.count), step.dims)) {
    if (ElementCount(IntSpan(before).subspan(first + block.in, block.in_end - block.in)) == 1) {
      continue;
    }
    if (!TakeExtents(shape, first + block.in, first + block.in_end, before) ||
        !TakeExtents(result, first + block.out, first + block.out_end, after)) {
      return DeclineDynamicShape("an extent that is regrouped with the quantized axis");
    }
  }
  const int64_t size = ElementCount(before);
  if (size > std::max(kMaxParamSize, param.size())) return DeclineLargeParam(size);
  return Param(std::move(after), param.Expand(before));
}

OrDeclined<Param> Picked(const Param& param, const Shape& shape, const Pick& step,
                         std::optional<double> fill) {
  const int rank = shape.rank();
  const bool marks_fill = step.fills && fill && !param.Is(*fill);
  if (!param.VariesOn(step.axis, rank) && !marks_fill) return param;
  if (!step.runs) {
    return DeclineDynamicShape(absl::StrCat("what the op picks along axis ", step.axis));
  }
  int64_t extent = 0;
  for (const Pick::Run& run : *step.runs) extent += run.count;
  if (extent == 0) return Param(param.scalar());
  const int64_t size = param.size() / param.Extent(step.axis, rank) * extent;
  if (size > std::max(kMaxParamSize, param.size())) return DeclineLargeParam(size);

  // A position that may hold anything repeats the first, which never adds to what varies.
  const int64_t filled = fill ? Pick::Run::kFill : 0;
  Ints positions;
  for (const Pick::Run& run : *step.runs) {
    for (int64_t index = 0; index < run.count; ++index) {
      positions.push_back(run.start == Pick::Run::kFill ? filled : run.start + index * run.step);
    }
  }
  return param.Picked(step.axis, rank, positions, fill.value_or(0));
}

}  // namespace

OrDeclined<Param> MoveParam(Param param, Shape shape, absl::Span<const MovementStep> steps,
                            std::optional<double> fill) {
  if (param.is_scalar() && !fill) return param;
  for (const MovementStep& step : steps) {
    // No element reads the parameters of an empty tensor.
    if (std::find(shape.dims().begin(), shape.dims().end(), Dim(0)) != shape.dims().end()) {
      param = fill.value_or(param.scalar());
    }
    if (const auto* pick = std::get_if<Pick>(&step)) {
      LOWBIT_ASSIGN_OR_DECLINE(param, Picked(param, shape, *pick, fill));
    } else if (const auto* permute = std::get_if<Permute>(&step)) {
      param = param.Permuted(permute->order, shape.rank());
    } else if (!param.is_scalar()) {
      LOWBIT_ASSIGN_OR_DECLINE(param, Regrouped(param, shape, std::get<Regroup>(step)));
    }
    shape = ShapeAfter(step, shape);
  }
  return param;
}

OrDeclined<Grid> MoveGrid(const Grid& grid, const Shape& shape,
                          absl::Span<const MovementStep> steps) {
  Grid moved;
  LOWBIT_ASSIGN_OR_DECLINE(moved.scale, MoveParam(grid.scale, shape, steps));
  LOWBIT_ASSIGN_OR_DECLINE(moved.zero, MoveParam(grid.zero, shape, steps));
  return moved;
}

}  // namespace lowbit
