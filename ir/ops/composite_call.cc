#include "lowbit/ir/ops/composite_call.h"

#include "lowbit/ir/ops/expansion.h"
#include "lowbit/ir/ops/indexing.h"
#include "lowbit/ir/ops/inference.h"
#include "lowbit/ir/ops/reshaping.h"
#include "lowbit/ir/ops/slicing.h"

namespace lowbit {
namespace {

Dim DimAt(const Shape& shape, int64_t axis) {
  const absl::StatusOr<int> index = NormalizeAxis(axis, shape.rank());
  return index.ok() ? shape[*index] : Dim();
}

}  // namespace

CompositeCall::CompositeCall(const Composite& op, Builder& builder, ValueSpan inputs)
    : op_(&op),
      builder_(&builder),
      inputs_(inputs),
      attributes_read_(op.attributes.size()),
      inputs_read_(inputs.size()) {}

void CompositeCall::RequireAllRead() {
  for (size_t i = 0; i < attributes_read_.size(); ++i) {
    Require(attributes_read_[i], "its attribute '", op_->attributes[i].name, "' is not supported");
  }
  for (int port = 0; port < input_count(); ++port) {
    Require(inputs_read_[port] || !has(port), "its input ", port, " is not supported");
  }
}

ValueId CompositeCall::Maybe(int port) {
  if (has(port)) inputs_read_[port] = true;
  return Optional(inputs_, port);
}

ValueId CompositeCall::Input(int port) {
  Require(has(port), "its input ", port, " is missing");
  return Maybe(port);
}

ValueId CompositeCall::Floats(int port) {
  const ElementType type = builder_->element(Input(port));
  Require(IsFloat(type), "its input ", port, " holds ", ToString(type), "; expected floats");
  return Maybe(port);
}

int CompositeCall::Rank(int port, int least, int most) {
  const Shape shape = builder_->shape(Input(port));
  const bool fits = shape.ranked() && shape.rank() >= least && shape.rank() <= most;
  Require(fits, "its input ", port, " has the shape ", ToString(shape), "; expected rank ", least,
          most > least ? absl::StrCat(" to ", most) : "");
  return fits ? shape.rank() : least;
}

int64_t CompositeCall::Width(int port, int axis) {
  const Shape shape = builder_->shape(Input(port));
  const Dim dim = DimAt(shape, axis);
  const bool fits = dim.known() && dim.value() > 0 && dim.value() <= kMaxWindow;
  Require(fits, "its input ", port, " has the shape ", ToString(shape),
          "; expected a known, positive extent on axis ", axis);
  return fits ? dim.value() : 1;
}

template <typename T>
T CompositeCall::Attribute(absl::string_view name, T fallback) {
  for (size_t i = 0; i < attributes_read_.size(); ++i) {
    if (op_->attributes[i].name != name) continue;
    attributes_read_[i] = true;
    const T* value = std::get_if<T>(&op_->attributes[i].value);
    Require(value != nullptr, "its attribute '", name, "' has the wrong type");
    return value != nullptr ? *value : fallback;
  }
  return fallback;
}

int64_t CompositeCall::Int(absl::string_view name, int64_t fallback) {
  return Attribute(name, fallback);
}

int64_t CompositeCall::Count(absl::string_view name, int64_t fallback) {
  const int64_t count = Int(name, fallback);
  return Require(count > 0 && count <= kMaxWindow, "its attribute '", name, "' is ",
                 count == 0 ? "0 or missing" : absl::StrCat(count), "; expected 1 to ", kMaxWindow)
             ? count
             : 1;
}

double CompositeCall::Real(absl::string_view name, double fallback) {
  return Attribute(name, fallback);
}

std::string CompositeCall::Text(absl::string_view name, absl::string_view fallback) {
  return Attribute(name, std::string(fallback));
}

Ints CompositeCall::List(absl::string_view name) { return Attribute(name, Ints()); }

std::vector<double> CompositeCall::Reals(absl::string_view name) {
  return Attribute(name, std::vector<double>());
}

void CompositeCall::Fixed(absl::string_view name, int64_t fallback) {
  const int64_t value = Int(name, fallback);
  Require(value == fallback, "its attribute '", name, "' is ", value, "; only ", fallback,
          " is supported");
}

ValueId CompositeCall::Number(ValueId like, double value) const {
  const ElementType type = builder_->element(like);
  return builder_->Scalar(IsNumber(type) ? type : ElementType::kF32, value);
}

ValueId CompositeCall::Times(ValueId x, double factor) const {
  return factor == 1 ? x : Add(kMultiply, {x, Number(x, factor)});
}

ValueId CompositeCall::Integer(int64_t value) const {
  return builder_->Constant(Tensor::FromIntegers(ElementType::kI64, {}, {value}));
}

ValueId CompositeCall::Extent(ValueId x, int64_t axis) const {
  const Dim dim = DimAt(builder_->shape(x), axis);
  return dim.known() ? Integer(dim.value()) : Add(Gather{}, {Add(ShapeOf{}, {x}), Integer(axis)});
}

ValueId CompositeCall::Positions(ValueId count, int trailing) const {
  const ValueId list = Add(Range{}, {Integer(0), count, Integer(1)});
  return trailing == 0 ? list : Add(Unsqueeze{AxisRange(1, 1 + trailing)}, {list});
}

ValueId CompositeCall::Sliced(ValueId x, int64_t axis, int64_t start, int64_t end,
                              int64_t step) const {
  Builder& b = *builder_;
  return Add(Slice{}, {x, b.List({start}), b.List({end}), b.List({axis}), b.List({step})});
}

ValueId CompositeCall::Reshaped(ValueId x, IntSpan extents) const {
  if (x == kNoValue || builder_->shape(x) == Shape(extents)) return x;
  const Tensor* tensor = builder_->constant(x);
  if (tensor != nullptr && CheckExtents(extents).ok() && tensor->size() == ElementCount(extents)) {
    return builder_->Constant(tensor->Reshaped(extents));
  }
  return Add(Reshape{Ints(extents.begin(), extents.end())}, {x});
}

}  // namespace lowbit
