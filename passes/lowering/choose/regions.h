// Sets of real values that would share one type of codes.
#pragma once

#include <vector>

#include "lowbit/passes/rules/rule.h"

namespace lowbit {

// Joins the data and results of each op that preserves codes and that the target runs on them.
class Regions {
 public:
  explicit Regions(const RuleContext& context);

  void Join(ValueId a, ValueId b) { parents_[Index(Find(a))] = Find(b); }
  // One value that stands for the region of `value`.
  ValueId Find(ValueId value);

 private:
  std::vector<ValueId> parents_;
};

}  // namespace lowbit
