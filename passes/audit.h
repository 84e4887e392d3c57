// What the integer-only rewrites cost, and what they left in float.
#pragma once

#include <string>
#include <vector>

#include "lowbit/passes/report.h"
#include "lowbit/passes/rules/log.h"

namespace lowbit {

// Absent unless `target` requantizes in integers. Covers bodies too.
std::optional<IntegerAudit> AuditIntegers(const Graph& lowered, const Target& target,
                                          const PassLog& log);

}  // namespace lowbit
