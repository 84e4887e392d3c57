// The ops that can be read by name.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lowbit/ir/op.h"

namespace lowbit {

class OpRegistry {
 public:
  // All of lowbit's own ops.
  static OpRegistry Standard();

  // Registers an op with its default attributes, replacing any of that name.
  void Add(Op prototype);
  void AddAll(absl::Span<const Op> prototypes) {
    for (const Op& prototype : prototypes) Add(prototype);
  }
  // For an op that is named after its kind: one prototype for each kind up to `last`.
  template <OpStruct T>
  void AddKinds(typename T::Kind last) {
    for (int kind = 0; kind <= static_cast<int>(last); ++kind)
      Add(T{static_cast<typename T::Kind>(kind)});
  }

  const Op* Find(absl::string_view name) const;  // Null if there is none.
  std::vector<std::string> Names() const;        // Sorted.

 private:
  std::map<std::string, Op, std::less<>> ops_;
};

}  // namespace lowbit
