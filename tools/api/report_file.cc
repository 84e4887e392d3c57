#include "absl/strings/match.h"
#include "lowbit/tools/api/reports.h"

namespace lowbit {

absl::StatusOr<ReportFormat> ReportFormatOf(const std::string& path) {
  if (absl::EndsWithIgnoreCase(path, ".json")) return ReportFormat::kJson;
  if (absl::EndsWithIgnoreCase(path, ".html")) return ReportFormat::kHtml;
  return Invalid(path, ": the name of a report must end in .json or .html");
}

absl::Status SaveReport(const Lowering& lowering, const std::string& path,
                        const ProgressCallback& progress) {
  LOWBIT_ASSIGN_OR_RETURN(const ReportFormat format, ReportFormatOf(path));
  LOWBIT_RETURN_IF_ERROR(CheckSpares(path, lowering.model.sources));
  return WriteFile(path,
                   format == ReportFormat::kJson ? JsonReport(lowering) : HtmlReport(lowering),
                   {.progress = progress});
}

}  // namespace lowbit
