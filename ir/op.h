// What an op is: a plain struct of attributes, held behind a shared, type-erased handle.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lowbit/ir/interval.h"
#include "lowbit/ir/movement.h"
#include "lowbit/ir/tensor.h"
#include "lowbit/ir/traits.h"

namespace lowbit {

class Builder;
class Graph;
class OpRegistry;

// Ids are dense, and never reused within a graph.
enum class NodeId : int32_t {};
enum class ValueId : int32_t {};
inline constexpr ValueId kNoValue{-1};  // An optional operand that is left out.

constexpr int32_t Index(NodeId id) { return static_cast<int32_t>(id); }
constexpr int32_t Index(ValueId id) { return static_cast<int32_t>(id); }

using Values = absl::InlinedVector<ValueId, 4>;
using ValueSpan = absl::Span<const ValueId>;
using ResultTypes = absl::InlinedVector<TensorType, 1>;

// What is known of one operand without running the graph. All null if it is left out.
struct Operand {
  const TensorType* type = nullptr;
  const Tensor* constant = nullptr;
  const Dims* contents = nullptr;  // The elements of a short integer list computed from shapes.
};

class Operands {
 public:
  Operands() = default;
  void push_back(Operand operand) { list_.push_back(operand); }

  int size() const { return static_cast<int>(list_.size()); }
  bool has(int port) const { return port < size() && list_[port].type != nullptr; }
  const TensorType& type(int port) const { return *list_[port].type; }
  const Shape& shape(int port) const { return type(port).shape; }
  ElementType element(int port) const { return type(port).element; }
  // Null unless the operand is there and constant.
  const Tensor* constant(int port) const { return has(port) ? list_[port].constant : nullptr; }

  // The elements of an integer scalar or list, if their number is known.
  std::optional<Dims> Contents(int port) const;
  // The elements of an integer scalar or list, if all are known.
  std::optional<Ints> Integers(int port) const;

  // Fails unless the first `required` operands are there, and at most `optional` more.
  absl::Status Expect(int required, int optional = 0) const;

 private:
  absl::InlinedVector<Operand, 6> list_;
};

// Asks an op for the range of one result, before that is rounded or wrapped to its type.
struct RangeQuery {
  const Operands& operands;
  absl::Span<const Interval> ranges;  // Of the operands.
  int result = 0;
  ElementType type = ElementType::kUnknown;  // Of that result.

  // [0, 0] for an operand that is left out.
  Interval operator[](int port) const { return operands.has(port) ? ranges[port] : Interval{}; }
  // `range` with room for the error of so many roundings.
  Interval Inexact(const Interval& range, double roundings) const {
    return WithRoundoff(range, type, roundings, Magnitude(range));
  }
};

// A nested graph. It sees outer values only through its last captures.size() parameters:
// captures[i] is the operand of the owning node that feeds the i-th of them. Captured operands
// follow all others, and each is captured by at least one body.
struct Body {
  std::shared_ptr<const Graph> graph;
  Ints captures;
};

// An attribute of an op that we do not know.
struct OpaqueAttribute {
  std::string name;
  std::variant<int64_t, double, std::string, Ints, std::vector<double>, std::vector<std::string>,
               Tensor, Body>
      value;
};

// Points at an enum class whose underlying type is uint8_t; names[i] spells the value i.
struct EnumField {
  template <typename Enum>
  EnumField(Enum* field, absl::Span<const absl::string_view> names)
      : value(reinterpret_cast<uint8_t*>(field)), names(names) {
    static_assert(sizeof(Enum) == 1);
  }

  uint8_t* value;
  absl::Span<const absl::string_view> names;
};

// Names one attribute of an op, for code that prints, parses or compares any op.
struct Field {
  absl::string_view name;
  std::variant<bool*, int64_t*, double*, std::string*, ElementType*, EnumField, Ints*,
               std::optional<int64_t>*, std::optional<Ints>*, std::vector<double>*, Tensor*,
               TensorType*, std::vector<TensorType>*, Body*, std::vector<OpaqueAttribute>*>
      value;
};
using FieldList = std::vector<Field>;

// An op is a copyable struct with
//
//   static constexpr absl::string_view kName;      or   absl::string_view name() const;
//   absl::StatusOr<TensorType> Infer(const Operands&) const;     ResultTypes if not just one
//
// Infer checks every attribute and operand, and tolerates unknown types, ranks and extents.
// All other code may assume that it has passed. Where they apply, the struct also has
//
//   FieldList Fields();                            its attributes
//   std::optional<Dims> InferContents(const Operands&) const;    see Operand::contents
//   std::optional<Movement> Move(const Operands&, int result) const;   if it only copies
//   absl::StatusOr<Values> Decompose(Builder&, ValueSpan inputs) const;   itself in simpler ops
//   Traits traits() const;                         or static constexpr Traits kTraits
//   std::optional<Interval> Bound(const RangeQuery&) const;      holds every result but NaN
//   static constexpr bool kPure = false;           if it may not be folded, merged or reordered
template <typename T>
concept OpStruct = requires(const T& op, const Operands& operands) {
  op.Infer(operands);
};

// The functions of one op struct. Its address identifies the struct.
struct OpClass {
  absl::string_view (*name)(const void*);
  absl::StatusOr<ResultTypes> (*infer)(const void*, const Operands&);
  std::shared_ptr<void> (*copy)(const void*);
  FieldList (*fields)(void*);
  std::optional<Dims> (*infer_contents)(const void*, const Operands&);
  std::optional<Movement> (*move)(const void*, const Operands&, int);
  absl::StatusOr<Values> (*decompose)(const void*, Builder&, ValueSpan);
  Traits (*traits)(const void*);
  std::optional<Interval> (*bound)(const void*, const RangeQuery&);
  bool pure;
  bool flat;  // Whether the struct is too plain to hold a body.
};

template <OpStruct T>
constexpr OpClass MakeOpClass() {
  OpClass result = {};
  result.name = [](const void* op) -> absl::string_view {
    if constexpr (requires { T::kName; }) {
      return T::kName;
    } else {
      return static_cast<const T*>(op)->name();
    }
  };
  result.infer = [](const void* op, const Operands& operands) -> absl::StatusOr<ResultTypes> {
    LOWBIT_ASSIGN_OR_RETURN(auto types, static_cast<const T*>(op)->Infer(operands));
    if constexpr (std::same_as<decltype(types), TensorType>) {
      ResultTypes one;
      one.push_back(std::move(types));
      return one;
    } else {
      return types;
    }
  };
  result.copy = [](const void* op) -> std::shared_ptr<void> {
    return std::make_shared<T>(*static_cast<const T*>(op));
  };
  if constexpr (requires { &T::Fields; }) {
    result.fields = [](void* op) { return static_cast<T*>(op)->Fields(); };
  }
  if constexpr (requires { &T::InferContents; }) {
    result.infer_contents = [](const void* op, const Operands& operands) {
      return static_cast<const T*>(op)->InferContents(operands);
    };
  }
  if constexpr (requires { &T::Move; }) {
    result.move = [](const void* op, const Operands& operands, int index) {
      return static_cast<const T*>(op)->Move(operands, index);
    };
  }
  if constexpr (requires { &T::Decompose; }) {
    result.decompose = [](const void* op, Builder& builder, ValueSpan inputs) {
      return static_cast<const T*>(op)->Decompose(builder, inputs);
    };
  }
  result.traits = []([[maybe_unused]] const void* op) -> Traits {
    if constexpr (requires { T::kTraits; }) {
      return T::kTraits;
    } else if constexpr (requires { &T::traits; }) {
      return static_cast<const T*>(op)->traits();
    } else if constexpr (requires { &T::Move; }) {
      return Copying(/*fills=*/true);
    } else {
      return {.needs_f32 = true};
    }
  };
  if constexpr (requires { &T::Bound; }) {
    result.bound = [](const void* op, const RangeQuery& query) {
      return static_cast<const T*>(op)->Bound(query);
    };
  }
  result.pure = !requires { T::kPure; };
  result.flat = std::is_trivially_copyable_v<T>;
  return result;
}

template <OpStruct T>
inline constexpr OpClass kOpClass = MakeOpClass<T>();

// Any op. Immutable, and cheap to copy.
class Op {
 public:
  Op() = default;
  template <OpStruct T>
  requires(!std::same_as<T, Op>) Op(T op)  // NOLINT(google-explicit-constructor)
      : class_(&kOpClass<T>), data_(std::make_shared<T>(std::move(op))) {}

  const OpClass* op_class() const { return class_; }
  template <OpStruct T>
  const T* As() const {
    return class_ == &kOpClass<T> ? static_cast<const T*>(data_.get()) : nullptr;
  }

  // Whether it is an op of the type and the kind of `like`, such as kAdd.
  template <OpStruct T>
  bool Is(const T& like) const {
    return As<T>() != nullptr && As<T>()->kind == like.kind;
  }

  absl::string_view name() const { return class_->name(data_.get()); }
  Traits traits() const { return class_->traits(data_.get()); }
  bool pure() const { return class_->pure; }
  // Whether it has a Movement, and whether that is one of its first operand alone.
  bool has_movement() const { return class_->move != nullptr && traits().copies; }
  bool moves_data() const { return has_movement() && traits().data == PortMask{0}; }
  // Whether it could run on the codes of its data, and give codes of the same grid.
  bool preserves_codes() const;
  bool decomposes() const { return class_->decompose != nullptr; }

  absl::StatusOr<ResultTypes> InferTypes(const Operands& operands) const {
    return class_->infer(data_.get(), operands);
  }
  std::optional<Dims> InferContents(const Operands& operands) const;
  // Absent if the op does more than copy, or if too little is known of its operands.
  std::optional<Movement> Move(const Operands& operands, int result = 0) const;
  // By its own rule or, if it selects, by its traits. Absent if it has neither.
  std::optional<Interval> Bound(const RangeQuery& query) const;
  // Unimplemented if the op, with these operands, has no simpler form.
  absl::StatusOr<Values> Decompose(Builder& builder, ValueSpan inputs) const;

  // For reading only: the attributes are shared.
  FieldList fields() const;
  // A copy whose attributes `edit` has changed.
  absl::StatusOr<Op> Edited(absl::FunctionRef<absl::Status(const FieldList&)> edit) const;

  // Nested graphs, in the order of the attributes, and a copy with as many others.
  std::vector<Body> bodies() const;
  Op WithBodies(absl::Span<const Body> bodies) const;

 private:
  const OpClass* class_ = nullptr;
  std::shared_ptr<const void> data_;
};

}  // namespace lowbit
