// What the user should know of a lowered model's speed and safety in the runtime that loads it.
#pragma once

#include <string>
#include <vector>

#include "lowbit/ir/formats/formats.h"
#include "lowbit/passes/report.h"

namespace lowbit {

// A line each, for a model that is written in `format`.
std::vector<std::string> Advise(const Graph& lowered, const Report& report, const Target& target,
                                Format format);

}  // namespace lowbit
