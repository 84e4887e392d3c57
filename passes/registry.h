// Everything that a caller can extend: ops, kernels, rewrites and formats.
#pragma once

#include <vector>

#include "lowbit/ir/formats/format_registry.h"
#include "lowbit/ir/op_registry.h"
#include "lowbit/kernels/kernel_registry.h"
#include "lowbit/passes/rules/rule.h"

namespace lowbit {

struct Registry {
  // All of lowbit's own.
  static Registry Standard();

  const Rewrite* FindRewrite(absl::string_view name) const;  // Null if there is none.

  OpRegistry ops;
  KernelRegistry kernels;
  Rewrites rewrites;
  FormatRegistry formats;
};

}  // namespace lowbit
