// What lowering did, for people and for programs.
#pragma once

#include <string>

#include "lowbit/tools/api/compare.h"
#include "lowbit/tools/api/lowering.h"

namespace lowbit {

// A few lines: the layers now integer, those left in float and why, and the sizes.
std::string Summary(const Lowering& lowering);

// A table of all layers, then the reason for each one in float.
std::string Explain(const Lowering& lowering);

// docs/cli.md describes the keys.
std::string JsonReport(const Lowering& lowering);

// One page that needs no other file.
std::string HtmlReport(const Lowering& lowering);
// Its body, to stand within another page, such as a notebook.
std::string HtmlFragment(const Lowering& lowering);

// The same for a comparison. docs/compare.md describes the keys.
std::string Summary(const ModelComparison& comparison);
std::string JsonReport(const ModelComparison& comparison);
std::string HtmlReport(const ModelComparison& comparison);
std::string HtmlFragment(const ModelComparison& comparison);

// One line: its name, inputs, outputs and size. And that line with a drawing.
std::string Signature(const Model& model);
std::string HtmlFragment(const Model& model);

enum class ReportFormat : uint8_t { kJson, kHtml };

// By the extension, in any letter case: .json or .html.
absl::StatusOr<ReportFormat> ReportFormatOf(const std::string& path);
// Fails if `path` is a file that the model was made from.
absl::Status SaveReport(const Lowering& lowering, const std::string& path,
                        const ProgressCallback& progress = {});

// What a run of named rewrites applied, declined and found, a line each.
std::string DescribeLog(const PassLog& log);

// The name, class and meaning of every rewrite: as aligned columns, or as a Markdown table.
std::string ListRewrites(const Registry& registry);
std::string ListRewritesInMarkdown(const Registry& registry);

}  // namespace lowbit
