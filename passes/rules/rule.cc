#include "lowbit/passes/rules/rule.h"

#include <fnmatch.h>

#include <algorithm>

namespace lowbit {

bool MatchesGlob(const std::string& glob, const std::string& name) {
  // A name may hold brackets of its own.
  return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

bool RuleContext::KeepsFloat(NodeId layer) const {
  return std::any_of(
      options.keep_float.begin(), options.keep_float.end(),
      [&](const std::string& glob) { return MatchesGlob(glob, graph.Label(layer)); });
}

}  // namespace lowbit
