// MultiThreshold, as a binary search for each element.
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/kernels/structured_kernels.h"
#include "lowbit/kernels/work_type.h"

namespace lowbit {
namespace {

// The comparisons are as good as random, so the search has no branch on them.
template <typename T>
int64_t CountReached(T x, const T* sorted, int64_t count) {
  int64_t first = 0;
  for (; count > 1; count -= count / 2) {
    first += static_cast<int64_t>(x >= sorted[first + count / 2 - 1]) * (count / 2);
  }
  return first + static_cast<int64_t>(x >= sorted[first]);
}

// The row of thresholds for each run of elements that share one. The pattern repeats.
struct ThresholdRows {
  ThresholdRows(IntSpan data, IntSpan own) {
    while (!own.empty() && own.front() == 1) own.remove_prefix(1);
    if (own.empty()) run = kMaxElements;
    data = data.last(own.size());
    for (; !own.empty() && own.back() == 1; own.remove_suffix(1), data.remove_suffix(1)) {
      run *= data.back();
    }
    for (size_t axis = 0; axis < own.size(); ++axis) {
      Ints longer;
      for (const int64_t row : rows) {
        for (int64_t i = 0; i < data[axis]; ++i) longer.push_back(row * own[axis] + i % own[axis]);
      }
      rows = std::move(longer);
    }
  }

  int64_t run = 1;
  Ints rows = {0};
};

absl::StatusOr<Tensor> ComputeMultiThreshold(const MultiThreshold& op, const KernelCall& call) {
  const Evaluator& evaluator = call.evaluator;
  const ElementType type = ArithmeticType(call.inputs[0].element());
  LOWBIT_ASSIGN_OR_RETURN(const Tensor x, Converted(evaluator, call.inputs[0], type));
  LOWBIT_ASSIGN_OR_RETURN(const Tensor table,
                          Converted(evaluator, SortThresholds(call.inputs[1]), type));
  LOWBIT_ASSIGN_OR_RETURN(Tensor codes, Tensor::Allocate(ElementType::kI32, x.extents()));
  const int64_t count = table.extents().back();
  const ThresholdRows pattern(x.extents(), IntSpan(table.extents()).first(table.rank() - 1));
  auto* out = MutableElementsOf<int32_t>(codes);
  WithWorkType(type, [&]<typename T>(T) {
    evaluator.ParallelFor(x.size(), kParallelElements, [&](int64_t begin, int64_t end) {
      size_t place = begin / pattern.run % pattern.rows.size();
      for (int64_t stop = begin - begin % pattern.run; begin < end;) {
        stop = std::min(stop + pattern.run, end);
        const T* row = ElementsOf<T>(table) + pattern.rows[place] * count;
        for (; begin < stop; ++begin) {
          const int64_t reached = CountReached(ElementsOf<T>(x)[begin], row, count);
          out[begin] = static_cast<int32_t>(op.low + op.step * reached);
        }
        if (++place == pattern.rows.size()) place = 0;
      }
    });
  });
  return Converted(evaluator, codes, op.type);
}

}  // namespace

void AddThresholdKernel(KernelRegistry& kernels) { AddKernel(kernels, ComputeMultiThreshold); }

}  // namespace lowbit
