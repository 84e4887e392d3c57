// What the decompositions of composite ops are written with.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/ops/composite.h"
#include "lowbit/ir/ops/decomposition.h"

namespace lowbit {

// One composite on its way into a builder. Errors stick there, and getters then return harmless
// values.
class CompositeCall {
 public:
  CompositeCall(const Composite& op, Builder& builder, ValueSpan inputs);

  Builder& builder() const { return *builder_; }
  int64_t version() const { return op_->version; }
  bool ok() const { return builder_->status().ok(); }
  // Fails with this cause unless `holds`. Says whether all is still well.
  template <typename... Parts>
  bool Require(bool holds, const Parts&... cause) {
    if (!holds) builder_->Fail(Unsupported(cause...));
    return ok();
  }
  // Fails if an attribute or an operand is there and was not asked for.
  void RequireAllRead();

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has(int port) const { return Optional(inputs_, port) != kNoValue; }
  ValueId Maybe(int port);  // kNoValue if it is left out.
  ValueId Input(int port);
  ValueId Floats(int port);  // Their type must be known.
  // The rank of the operand, which must be in [least, most].
  int Rank(int port, int least, int most);
  // An extent of the operand that must be known and positive. `axis` may count from the end.
  int64_t Width(int port, int axis);

  int64_t Int(absl::string_view name, int64_t fallback);
  // In [1, 2^30]. It is required if there is no fallback.
  int64_t Count(absl::string_view name, int64_t fallback = 0);
  double Real(absl::string_view name, double fallback);
  std::string Text(absl::string_view name, absl::string_view fallback);
  Ints List(absl::string_view name);
  std::vector<double> Reals(absl::string_view name);
  // An integer attribute of which only the default is supported.
  void Fixed(absl::string_view name, int64_t fallback);

  ValueId Add(Op op, ValueSpan inputs) const { return builder_->Add(std::move(op), inputs); }
  // Just `a` if `b` is kNoValue.
  ValueId Plus(ValueId a, ValueId b) const { return b == kNoValue ? a : Add(kAdd, {a, b}); }
  // A scalar of the type of `like`.
  ValueId Number(ValueId like, double value) const;
  ValueId Times(ValueId x, double factor) const;
  ValueId Integer(int64_t value) const;  // An i64 scalar.
  ValueId Extent(ValueId x, int64_t axis) const;
  // 0, 1, ... up to the scalar `count`, with `trailing` axes of extent 1 after them.
  ValueId Positions(ValueId count, int trailing = 0) const;
  ValueId Sliced(ValueId x, int64_t axis, int64_t start, int64_t end, int64_t step = 1) const;
  // A constant stays one. kNoValue stays too.
  ValueId Reshaped(ValueId x, IntSpan extents) const;

 private:
  template <typename T>
  T Attribute(absl::string_view name, T fallback);

  const Composite* op_;
  Builder* builder_;
  ValueSpan inputs_;
  std::vector<bool> attributes_read_;
  std::vector<bool> inputs_read_;
};

struct CompositeDefinition {
  absl::string_view domain;
  absl::string_view type;
  // Gives the outputs of the source op by position, and kNoValue for those that it lacks.
  Values (*decompose)(CompositeCall&);
  std::vector<Composite::WeightPorts> byte_weights;
};
using CompositeDefinitions = std::vector<CompositeDefinition>;

CompositeDefinitions AttentionComposites();
CompositeDefinitions FusedComposites();
CompositeDefinitions QuantizedComposites();
CompositeDefinitions StandardComposites();

}  // namespace lowbit
