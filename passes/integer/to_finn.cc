// FINN builds a layer from a MatMul of annotated integers and the MultiThreshold right after it. So
// biases, zero points and signs ride along as a gain and an offset, until thresholds absorb them.
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "lowbit/ir/ops/contraction.h"
#include "lowbit/ir/ops/elementwise.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/normalization.h"
#include "lowbit/ir/ops/opaque.h"
#include "lowbit/ir/ops/reduction.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/thresholds.h"
#include "lowbit/passes/analysis/widths.h"
#include "lowbit/passes/integer/dialects.h"
#include "lowbit/passes/integer/translator.h"
#include "lowbit/passes/quantization/elements.h"
#include "lowbit/passes/quantization/layer.h"
#include "lowbit/passes/rules/walk.h"

namespace lowbit {
namespace {

// FINN takes depthwise weights as a full matrix, most of it zeros.
constexpr int64_t kMostMatrixEntries = int64_t{1} << 27;

// Weights less their zero point, with a column for each output channel.
struct WeightMatrix {
  int64_t columns = 0;
  std::vector<double> entries;

  int64_t rows() const { return std::ssize(entries) / columns; }
};

class FinnTranslator final : public Translator {
 public:
  FinnTranslator(const Graph& old, const Evaluator& evaluator) : Translator(old, evaluator) {}

 private:
  std::optional<Held> Translate(NodeId node) override {
    const Op& op = old().op(node);
    if (op.As<MultiThreshold>()) return OfThresholds(node);
    if (!IsInteger(old().element(old().input(node, 0))) ||
        constant(held(old().input(node, 0)).id)) {
      return std::nullopt;
    }
    if (op.As<MatMul>() || op.As<Convolution>()) return OfLayer(node);
    if (op.As<Pool>()) return OfMaxPool(node);
    return op.As<Reduce>() ? OfSpatialSum(node) : std::nullopt;
  }

  // FINN builds windows for one image at a time, and qonnx's Im2Col mixes up those of several. So a
  // larger batch stays NCHW, in standard ops.
  bool IsOneImage(ValueId value) const {
    const Shape own = shape(held(value).id);
    return own.rank() == 4 && own[0] == Dim(1);
  }

  // The whole numbers that the new graph holds for an old value.
  Interval RangeHeld(ValueId value, const Held& x) const {
    const Interval range = (ranges().Integers(value) - x.offset.Hull()) * (1 / x.gain).Hull();
    return {std::floor(range.low), std::ceil(range.high)};
  }

  std::optional<Held> OfThresholds(NodeId node) {
    const auto& op = *old().Match<MultiThreshold>(node);
    const ValueId data = old().input(node, 0);
    const Tensor* given = old().constant(old().input(node, 1));
    const bool whole = IsInteger(old().element(data));
    if (given == nullptr || (!whole && old().element(data) != ElementType::kF32))
      return std::nullopt;
    const int64_t count = given->extents().back();
    const Ints own(given->extents().begin(), given->extents().end() - 1);
    const bool last = IsOneImage(data);
    Held x = InFloats(data, last);
    if (x.gain.Hull().low <= 0) x = {Plain(data, last), 1, 0, last};
    Param::Reals positions(ElementCount(own));
    std::iota(positions.begin(), positions.end(), 0);
    const Param places(own, std::move(positions));
    Ints extents = Param::BroadcastExtents(places, x.gain);
    extents =
        BroadcastShapes(Shape(extents), Shape(x.offset.extents()))->extents().value_or(extents);

    // FINN counts from the least code of a datatype, through all of them.
    const Interval codes =
        op.step == 1 ? op.codes(Shape(given->extents())) : Interval{0, static_cast<double>(count)};
    const CodeType type = CodeType::Holding(codes);
    const Interval full = type.bits <= 8 ? type.range() : codes;
    const Interval range = whole ? RangeHeld(data, x) + Interval{0, 1} : kAnyNumber;
    const std::vector<double> sorted = SortThresholds(*given).ToReals();
    const std::array rows = {places.Expand(extents), x.gain.Expand(extents),
                             x.offset.Expand(extents)};
    std::vector<double> table;
    for (size_t row = 0; row < rows[0].size(); ++row) {
      table.insert(table.end(), static_cast<size_t>(codes.low - full.low), range.low);
      for (int64_t i = 0; i < count; ++i) {
        const double t =
            (sorted[static_cast<int64_t>(rows[0][row]) * count + i] - rows[2][row]) / rows[1][row];
        table.push_back(whole ? std::clamp(std::ceil(t), range.low, range.high) : t);
      }
      table.insert(table.end(), static_cast<size_t>(full.high - codes.high), range.high);
    }
    extents.push_back(static_cast<int64_t>(Width(full)));
    const ValueId id = AddMultiThreshold(x.id, Tensor::FromReals(ElementType::kF32, extents, table),
                                         last, 1, full.low, QonnxDatatype(full));
    if (id == kNoValue) return std::nullopt;
    if (whole)
      Annotate(graph(), graph().input(graph().producer(id), 1), kDatatypeKey, QonnxDatatype(range));
    Annotate(graph(), id, kDatatypeKey, QonnxDatatype(full));
    if (op.step == 1) return Held{id, 1, 0, last};
    return Held{id, static_cast<double>(op.step), static_cast<double>(op.low), last};
  }

  // The factors of 1 and -1 by which the graph multiplies the sums of `layer` before its
  // thresholds.
  Param SignsAfter(NodeId layer) const {
    for (Walk walk(old().output(layer)); const ValueId value : walk) {
      const std::optional<NodeId> user = old().sole_user(value);
      if (!user || !old().Match<Binary>(*user)) break;
      const std::optional<Param> other = Param::Of(old(), old().input(*user, 1));
      if (other && old().op(*user).Is(kAdd)) walk.Add(old().output(*user));
      if (other && old().op(*user).Is(kMultiply)) {
        return other->Map([](double factor) { return factor < 0 ? -1 : 1; });
      }
    }
    return 1;
  }

  // Absent unless FINN has a layer for it.
  std::optional<WeightMatrix> MatrixOf(NodeId node, const LayerOperands& in) {
    const std::optional<Param> zero = Known(in.b_zero);
    if (!zero || constant(held(in.b).id) == nullptr) return std::nullopt;
    ValueId weights = Affine(Plain(in.b), 1, 0 - *zero);
    const Ints extents = shape(weights).extents().value_or(Ints());
    if (const auto* matmul = old().Match<MatMul>(node)) {
      if (extents.size() != 2 || matmul->transpose_a) return std::nullopt;
      if (matmul->transpose_b) weights = Add(Transpose{{1, 0}}, {weights});
    } else {
      const auto& op = *old().Match<Convolution>(node);
      const bool depthwise = extents.size() == 4 && extents[1] == 1 && extents[0] == op.groups;
      if (!IsOneImage(in.a) || extents.size() != 4 || op.transposed ||
          (op.groups != 1 && !depthwise))
        return std::nullopt;
      weights = Add(Transpose{{2, 3, 1, 0}}, {weights});
    }
    const Tensor* tensor = constant(weights);
    if (tensor == nullptr || tensor->size() == 0) return std::nullopt;
    return WeightMatrix{tensor->extents().back(), tensor->ToReals()};
  }

  ValueId AddIm2Col(ValueId x, const WindowAxes& axes, bool depthwise) {
    const auto& [h, w] = std::tie(axes[0], axes[1]);
    const Ints in = shape(x).extents().value_or(Ints(4));
    const Ints pads = {h.pad_begin, w.pad_begin, h.pad_end, w.pad_end};
    if (h.kernel * w.kernel * h.stride * w.stride == 1 && pads == Ints(4, 0) && !depthwise)
      return x;
    return AddCustom("Im2Col", {x},
                     {{"stride", Ints{h.stride, w.stride}},
                      {"kernel_size", Ints{h.kernel, w.kernel}},
                      {"pad_amount", pads},
                      {"input_shape", absl::StrCat("(", absl::StrJoin(in, ","), ")")},
                      {"depthwise", int64_t{depthwise}},
                      {"dilations", Ints{h.dilation, w.dilation}}},
                     {in[0], h.output, w.output, h.kernel * w.kernel * in[3]});
  }

  // Of `x`, or of its windows if there are `axes`.
  ValueId AddProduct(ValueId x, WeightMatrix matrix, const WindowAxes& axes, bool depthwise,
                     bool counts_agreements) {
    const Interval hull = HullOf(matrix.entries);
    std::string datatype = QonnxDatatype(hull);
    if (hull == Interval{-1, 1}) {
      datatype = depthwise || absl::c_linear_search(matrix.entries, 0) ? "TERNARY" : "BIPOLAR";
    }
    if (depthwise) {
      std::vector<double> sparse(matrix.entries.size() * matrix.columns);
      for (int64_t i = 0; i < std::ssize(matrix.entries); ++i) {
        sparse[i * matrix.columns + i % matrix.columns] = matrix.entries[i];
      }
      matrix.entries = std::move(sparse);
    }
    if (counts_agreements) {
      for (double& weight : matrix.entries) weight = (weight + 1) / 2;
      datatype = "BINARY";
    }
    if (!axes.empty()) x = AddIm2Col(x, axes, depthwise);
    const ValueId weights = Constant(
        Tensor::FromReals(ElementType::kF32, {matrix.rows(), matrix.columns}, matrix.entries));
    Annotate(graph(), weights, kDatatypeKey, std::move(datatype));
    if (depthwise) {
      Annotate(
          graph(), weights, "tensor_sparsity",
          absl::StrFormat("{'dw': {'kernel_shape': [%d, %d]}}", axes[0].kernel, axes[1].kernel));
    }
    Shape result = shape(x);
    result[result.rank() - 1] = matrix.columns;
    const ValueId sums = counts_agreements
                             ? AddCustom("XnorPopcountMatMul", {x, weights}, {}, result)
                             : Add(MatMul{}, {x, weights});
    Annotate(graph(), sums, kDatatypeKey, counts_agreements ? "UINT32" : "INT32");
    return sums;
  }

  // x - zero, in full.
  ValueId Centered(ValueId x, ValueId zero, bool last) {
    const std::optional<Param> known = Known(zero);
    if (!known) return Add(kSubtract, {Plain(x, last), Plain(zero, last)});
    const Held codes = InFloats(x, last);
    const ValueId id = Affine(codes.id, codes.gain, codes.offset - *known, last);
    Annotate(graph(), id, kDatatypeKey, QonnxDatatype(Hull(ranges()[x] - known->Hull(), 0)));
    return id;
  }

  // In standard ops, which FINN leaves to the host.
  Held OfOtherLayer(NodeId node, const LayerOperands& in) {
    const Values operands = {Centered(in.a, in.a_zero, false), Centered(in.b, in.b_zero, false),
                             Plain(in.bias)};
    const auto in_floats = [&](auto op) {
      op.type = ElementType::kUnknown;
      return Add(std::move(op), operands);
    };
    const auto* matmul = old().Match<MatMul>(node);
    const ValueId id = matmul ? in_floats(*matmul) : in_floats(*old().Match<Convolution>(node));
    Annotate(graph(), id, kDatatypeKey, "INT32");
    return {id};
  }

  std::optional<Held> OfLayer(NodeId node) {
    const LayerOperands in = OperandsOfLayer(old(), node);
    if (!IsInteger(old().element(old().output(node)))) return std::nullopt;
    const auto* convolution = old().Match<Convolution>(node);
    const bool last = convolution != nullptr;
    const bool depthwise = last && convolution->groups > 1;
    std::optional<WeightMatrix> matrix = MatrixOf(node, in);
    const std::optional<Param> zero = Known(in.a_zero);
    const std::optional<WindowAxes> axes =
        last ? convolution->Geometry(old().shape(in.a), old().shape(in.b)) : WindowAxes();
    if (!matrix || !zero || !axes || in.bias != kNoValue || old().shape(in.a).rank() < 2 ||
        (depthwise && std::ssize(matrix->entries) * matrix->columns > kMostMatrixEntries)) {
      return OfOtherLayer(node, in);
    }
    // Padding is 0 in the new graph, so there the operand can have no offset.
    const bool pads =
        absl::c_any_of(*axes, [](const WindowAxis& a) { return a.pad_begin || a.pad_end; });
    Held x = InFloats(in.a, last);
    x.offset = x.offset - *zero;
    if (!x.gain.is_scalar() || !x.offset.is_scalar() || (pads && !x.offset.Is(0))) {
      x = {Centered(in.a, in.a_zero, last)};
    }
    const Interval taken = RangeHeld(in.a, {x.id, x.gain, x.offset + *zero});
    Annotate(graph(), x.id, kDatatypeKey, QonnxDatatype(taken));
    Ints channels(last ? 3 : 1, 1);
    channels[0] = matrix->columns;
    Param signs = SignsAfter(node);
    if (!signs.FitsIn(Shape(channels))) signs = 1;
    const Param::Reals each = signs.Expand(channels);
    Param::Reals totals(matrix->columns);
    for (size_t i = 0; i < matrix->entries.size(); ++i) {
      totals[i % totals.size()] += matrix->entries[i];
      matrix->entries[i] *= each[i % totals.size()];
    }
    const auto is_sign = [](double weight) { return std::abs(weight) == 1; };
    if (!depthwise && x.gain.Is(2) && x.offset.Is(-1) && absl::c_all_of(matrix->entries, is_sign) &&
        IsBipolar(old(), ranges(), in.a, zero->scalar())) {
      const auto length = static_cast<double>(matrix->rows());
      return Held{AddProduct(x.id, *std::move(matrix), *axes, false, true), signs * 2,
                  signs * -length, last};
    }
    return Held{AddProduct(x.id, *std::move(matrix), *axes, depthwise, false), signs * x.gain,
                Param(channels, std::move(totals)) * x.offset, last};
  }

  std::optional<Held> OfMaxPool(NodeId node) {
    const auto& op = *old().Match<Pool>(node);
    const ValueId data = old().input(node, 0);
    const std::optional<WindowAxes> axes = op.Geometry(old().shape(data));
    const auto is_plain = [](const WindowAxis& a) {
      return a.dilation == 1 && a.pad_begin == a.pad_end;
    };
    if (op.kind != Pool::Kind::kMax || !axes || axes->size() != 2 ||
        !absl::c_all_of(*axes, is_plain) || op.ceil_mode || !IsOneImage(data)) {
      return std::nullopt;
    }
    Held x = InFloats(data, true);
    const auto varies_in_space = [](const Param& p) {
      return p.VariesOn(2, 4) || p.VariesOn(3, 4);
    };
    if (x.gain.Hull().low <= 0 || varies_in_space(x.gain) || varies_in_space(x.offset)) {
      x = {Plain(data, true), 1, 0, true};
    }
    const auto& [h, w] = std::tie((*axes)[0], (*axes)[1]);
    const Shape in = shape(x.id);
    x.id = AddCustom("MaxPoolNHWC", {x.id},
                     {{"kernel_shape", op.kernel},
                      {"pads", Ints{h.pad_begin, w.pad_begin, h.pad_end, w.pad_end}},
                      {"strides", Ints{h.stride, w.stride}}},
                     {in[0], h.output, w.output, in[3]});
    return x;
  }

  // FINN sums a whole map exactly as a depthwise convolution with ones.
  std::optional<Held> OfSpatialSum(NodeId node) {
    const auto& op = *old().Match<Reduce>(node);
    const ValueId data = old().input(node, 0);
    if (op.kind != Reduce::Kind::kSum || BitWidth(old().element(data)) > 32) return std::nullopt;
    const Ints in = shape(InFloats(data).id).extents().value_or(Ints());
    const std::optional<Ints> summed = op.Axes(old().operands(node));
    if (!IsOneImage(data) || summed != Ints{2, 3} || ElementCount(in) == 0 ||
        in[1] * in[1] * in[2] * in[3] > kMostMatrixEntries) {
      return summed ? std::optional(Held{
                          Add(Reduce{.axes = summed, .keep_dims = op.keep_dims}, {Plain(data)})})
                    : std::nullopt;
    }
    Held x = InFloats(data, true);
    if (!x.gain.is_scalar() || !x.offset.is_scalar()) x = {Plain(data, true), 1, 0, true};
    Annotate(graph(), x.id, kDatatypeKey, QonnxDatatype(RangeHeld(data, x)));
    const WindowAxes axes = {{.kernel = in[2], .output = 1}, {.kernel = in[3], .output = 1}};
    x.id =
        AddProduct(x.id, {in[1], std::vector<double>(in[1] * in[2] * in[3], 1)}, axes, true, false);
    x.offset = x.offset * static_cast<double>(in[2] * in[3]);
    if (op.keep_dims) return x;
    return Held{Add(Flatten{}, {Add(Transpose{{0, 3, 1, 2}}, {x.id})}), x.gain, x.offset};
  }
};

// Hands datatypes down through the ops that only pick elements, and says where the channels are.
void CompleteAnnotations(Graph& graph) {
  constexpr absl::string_view kLayoutKey = "tensor_layout";
  constexpr const char* kChannelsLast = "['N', 'H', 'W', 'C']";
  for (const NodeId node : graph.Order()) {
    if (graph.output_count(node) != 1 || graph.constant(graph.output(node))) continue;
    const ValueId value = graph.output(node);
    const ValueId data = graph.input(node, 0);
    const auto* custom = graph.Match<Opaque>(node);
    if (custom != nullptr ? custom->type == "Im2Col" || custom->type == "MaxPoolNHWC"
                          : graph.op(node).moves_data() && !graph.op(node).traits().fills) {
      Annotate(graph, value, kDatatypeKey, AnnotationOf(graph, data, kDatatypeKey));
    }
    if (graph.shape(value).rank() == 2) Annotate(graph, value, kLayoutKey, "['N', 'C']");
    if (graph.shape(value).rank() != 4) continue;
    const auto* transpose = graph.Match<Transpose>(node);
    const bool last =
        transpose != nullptr
            ? transpose->order == Ints{0, 2, 3, 1}
            : data != kNoValue && AnnotationOf(graph, data, kLayoutKey) == kChannelsLast;
    Annotate(graph, value, kLayoutKey, last ? kChannelsLast : "['N', 'C', 'H', 'W']");
  }
}

// FINN's transformations change a constant in place, so no two nodes may share one.
absl::Status UnshareConstants(Graph& graph) {
  for (const NodeId node : graph.Order()) {
    for (int port = 0; port < std::ssize(graph.inputs(node)); ++port) {
      const ValueId value = graph.input(node, port);
      if (graph.constant(value) == nullptr || graph.uses(value).size() == 1) continue;
      Patch patch(graph);
      const NodeId maker = graph.producer(value);
      patch.ReplaceInput(node, port, patch.AddInPlaceOf(maker, graph.op(maker), {}));
      LOWBIT_RETURN_IF_ERROR(graph.Apply(std::move(patch)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> ToFinn(Graph graph, const Evaluator& evaluator) {
  std::vector<TensorType> inputs;
  for (const NodeId node : graph.parameters()) {
    TensorType& type = inputs.emplace_back(graph.type(graph.output(node)));
    if (type.rank() > 0 && !type.shape[0].known()) type.shape[0] = 1;
    if (type.shape.is_static()) continue;
    return Invalid("FINN needs fixed shapes, but input ", graph.name(graph.output(node)), " is ",
                   ToString(graph.type(graph.output(node))), "; pin it with --input-shape");
  }
  LOWBIT_RETURN_IF_ERROR(DecomposeAll(graph, [](const Op& op) {
    return op.As<BatchNorm>() || op.As<ScaleShift>() || op.As<Gemm>();
  }));
  LOWBIT_ASSIGN_OR_RETURN(Graph result, FinnTranslator(graph, evaluator).Run(inputs));
  LOWBIT_RETURN_IF_ERROR(UnshareConstants(result));
  CompleteAnnotations(result);
  return result;
}

}  // namespace lowbit
