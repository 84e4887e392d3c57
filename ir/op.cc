#include "lowbit/ir/op.h"

namespace lowbit {
namespace {

// Longer lists are data, not shapes.
constexpr int64_t kMaxContents = 4 * kMaxRank;

void ForEachBody(const FieldList& fields, absl::FunctionRef<void(Body&)> visit) {
  for (const Field& field : fields) {
    if (Body* const* body = std::get_if<Body*>(&field.value)) {
      visit(**body);
    } else if (auto* const* list = std::get_if<std::vector<OpaqueAttribute>*>(&field.value)) {
      for (OpaqueAttribute& attribute : **list) {
        if (Body* nested = std::get_if<Body>(&attribute.value)) visit(*nested);
      }
    }
  }
}

bool IsWholeList(const TensorType& type) {
  return (IsInteger(type.element) || type.element == ElementType::kBool) && type.shape.ranked() &&
         type.rank() <= 1;
}

}  // namespace

std::optional<Dims> Operands::Contents(int port) const {
  if (!has(port) || !IsWholeList(type(port))) return std::nullopt;
  if (list_[port].contents != nullptr) return *list_[port].contents;
  if (const Tensor* tensor = constant(port)) {
    const Ints values = tensor->ToIntegers();
    return Dims(values.begin(), values.end());
  }
  const std::optional<int64_t> count = shape(port).elements();
  if (!count || *count > kMaxContents) return std::nullopt;
  return Dims(*count);
}

std::optional<Ints> Operands::Integers(int port) const {
  if (!has(port) || !IsWholeList(type(port))) return std::nullopt;
  if (const Tensor* tensor = constant(port)) return tensor->ToIntegers();
  if (shape(port).elements() == 0) return Ints();
  if (list_[port].contents == nullptr) return std::nullopt;
  Ints values;
  for (const Dim& dim : *list_[port].contents) {
    if (!dim.known()) return std::nullopt;
    values.push_back(dim.value());
  }
  return values;
}

absl::Status Operands::Expect(int required, int optional) const {
  if (size() < required || size() > required + optional) {
    return Invalid("has ", size(), " operands; expected ", required,
                   optional > 0 ? absl::StrCat(" to ", required + optional) : "");
  }
  for (int port = 0; port < required; ++port) {
    if (!has(port)) return Invalid("operand ", port, " is missing");
  }
  return absl::OkStatus();
}

std::optional<Dims> Op::InferContents(const Operands& operands) const {
  if (class_->infer_contents == nullptr) return std::nullopt;
  return class_->infer_contents(data_.get(), operands);
}

std::optional<Movement> Op::Move(const Operands& operands, int result) const {
  if (!has_movement()) return std::nullopt;
  return class_->move(data_.get(), operands, result);
}

bool Op::preserves_codes() const {
  const Traits own = traits();
  return own.copies ? class_->move != nullptr
                    : own.selects && own.monotone && own.data == PortMask{0};
}

std::optional<Interval> Op::Bound(const RangeQuery& query) const {
  if (class_->bound != nullptr) {
    if (std::optional<Interval> range = class_->bound(data_.get(), query)) return range;
  }
  const Traits own = traits();
  if (!own.selects) return std::nullopt;
  const std::optional<Movement> movement =
      own.fills ? Move(query.operands, query.result) : std::nullopt;
  const bool fills = movement ? movement->Fills() : own.fills;
  Interval range = kNoNumber;
  std::optional<Interval> fill;
  for (int port = 0; port < query.operands.size(); ++port) {
    if (own.data.contains(port) || (!own.copies && own.limits.contains(port))) {
      range = Hull(range, query[port]);
    } else if (own.limits.contains(port) || (movement && movement->fill_operand == port)) {
      fill = query[port];
    }
  }
  return fills ? Hull(range, fill.value_or(Interval{})) : range;
}

absl::StatusOr<Values> Op::Decompose(Builder& builder, ValueSpan inputs) const {
  if (!decomposes()) return Unsupported(name(), " has no simpler form");
  return class_->decompose(data_.get(), builder, inputs);
}

FieldList Op::fields() const {
  if (class_->fields == nullptr) return {};
  return class_->fields(const_cast<void*>(data_.get()));
}

absl::StatusOr<Op> Op::Edited(absl::FunctionRef<absl::Status(const FieldList&)> edit) const {
  Op copy = *this;
  copy.data_ = class_->copy(data_.get());
  LOWBIT_RETURN_IF_ERROR(edit(copy.fields()));
  return copy;
}

std::vector<Body> Op::bodies() const {
  std::vector<Body> bodies;

  if (!class_->flat) ForEachBody(fields(), [&](Body& body) { bodies.push_back(body); });
  return bodies;
}

Op Op::WithBodies(absl::Span<const Body> bodies) const {
  Op copy = *this;
  copy.data_ = class_->copy(data_.get());
  size_t next = 0;
  ForEachBody(copy.fields(), [&](Body& body) { body = bodies[next++]; });
  return copy;
}

}  // namespace lowbit
