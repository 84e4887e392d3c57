#include "lowbit/tools/testing/golden.h"

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/file.h"
#include "lowbit/ir/formats/text/text.h"
#include "lowbit/ir/verifier.h"
#include "lowbit/passes/analysis/verify.h"
#include "lowbit/tools/testing/equivalence.h"

namespace lowbit {
namespace {

using Lines = std::vector<std::string>;

absl::StatusOr<Lines> ReadLines(const std::string& path) {
  LOWBIT_ASSIGN_OR_RETURN(const SharedBytes file, MapFile(path));
  Lines lines = absl::StrSplit(absl::StripPrefix(file.bytes, "\xEF\xBB\xBF"), '\n');
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  if (lines.back().empty()) lines.pop_back();
  return lines;
}

bool IsRemark(absl::string_view line) { return line.empty() || absl::StartsWith(line, "//"); }

bool StartsCase(absl::string_view line) { return absl::StartsWith(line, "==="); }

std::string JoinLines(Lines::const_iterator first, Lines::const_iterator last) {
  return first == last ? "" : absl::StrCat(absl::StrJoin(first, last, "\n"), "\n");
}

absl::StatusOr<std::vector<GoldenCase>> SplitCases(const Lines& lines, const std::string& path) {
  const auto number = [&](auto line) { return static_cast<int>(line - lines.begin()) + 1; };
  std::vector<GoldenCase> cases;
  for (auto first = absl::c_find_if_not(lines, IsRemark); first != lines.end();) {
    const auto next = std::find_if(first + 1, lines.end(), StartsCase);
    auto last = next;
    while (IsRemark(last[-1])) --last;
    const auto before = std::find(first, last, "--- before");
    const std::string name(absl::StripAsciiWhitespace(absl::StripPrefix(*first, "===")));
    if (!StartsCase(*first) || before == last) {
      return Invalid(path, ":", number(first), ": expected `=== name`, then `--- before`");
    }
    if (absl::c_any_of(cases, [&](const GoldenCase& other) { return other.name == name; })) {
      return Invalid(path, ":", number(first), ": there already is a case named ", name);
    }
    const auto after = std::find_if(before + 1, last,
                                    [](const auto& line) { return absl::StartsWith(line, "---"); });
    cases.push_back({name, path, number(first), Lines(first + 1, before),
                     JoinLines(before + 1, after), number(before + 1), JoinLines(after, last),
                     number(after)});
    first = next;
  }
  return cases;
}

struct Settings {
  Lines run;
  std::string target = "generic";
  PassOptions options;
  std::string numerics;
  std::optional<double> bound;
  EquivalenceOptions equivalence;
};

Lines Words(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(", "), absl::SkipEmpty());
}

absl::Status SetNumbers(absl::string_view key, const std::string& name, absl::string_view text,
                        Settings& settings) {
  std::vector<double> numbers;
  for (absl::string_view word : absl::StrSplit(text, absl::ByAnyChar(", []"), absl::SkipEmpty())) {
    if (!absl::SimpleAtod(word, &numbers.emplace_back())) return Invalid(word, " is no number");
  }
  if (key == "input") {
    settings.equivalence.inputs[name] = numbers;
  } else if (key == "expect") {
    settings.equivalence.expected[name] = numbers;
  } else if (key == "bound" && numbers.size() == 1) {
    settings.bound = numbers[0];
  } else if (key == "strip-levels") {
    settings.options.strip_levels.assign(numbers.begin(), numbers.end());
  } else if (key == "scale-factor" && numbers.size() == 1) {
    settings.options.scale_factors.emplace_back(name, numbers[0]);
  } else if (key == "input-range" && numbers.size() == 2) {
    settings.options.input_ranges.emplace_back(name, Interval{numbers[0], numbers[1]});
  } else {
    return Invalid("there is no such setting");
  }
  return absl::OkStatus();
}

absl::Status Set(absl::string_view line, Settings& settings) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(line, absl::MaxSplits(':', 1));
  const std::pair<std::string, std::string> head = absl::StrSplit(parts.first, ' ');
  const std::string& key = head.first;
  const std::string value(absl::StripAsciiWhitespace(parts.second));
  const std::map<std::string, Lines*> lists = {{"run", &settings.run},
                                               {"allow", &settings.options.allow},
                                               {"skip", &settings.options.skip},
                                               {"keep-float", &settings.options.keep_float}};
  if (const auto list = lists.find(key); list != lists.end()) {
    *list->second = Words(value);
  } else if (key == "target") {
    settings.target = value;
  } else if (key == "numerics") {
    settings.numerics = value;
  } else if (key == "expand") {
    if (!absl::SimpleAtob(value, &settings.options.expand))
      return Invalid("expected true or false");
  } else {
    return SetNumbers(key, std::string(absl::StripPrefix(head.second, "%")), value, settings);
  }
  return absl::OkStatus();
}

absl::StatusOr<Settings> ParseSettings(const GoldenCase& test) {
  Settings settings;
  for (const std::string& line : test.settings) {
    if (!IsRemark(line)) LOWBIT_RETURN_IF_ERROR(Within(line, Set(line, settings)));
  }
  if (settings.run.empty()) return Invalid("the case has no `run:` line");
  LOWBIT_ASSIGN_OR_RETURN(settings.options.target, absl::StartsWith(settings.target, "{")
                                                       ? ParseTarget(settings.target)
                                                       : BuiltinTarget(settings.target));
  return settings;
}

struct Trial {
  Settings settings;
  Graph before;
  Graph after;
  PassLog log;
};

absl::StatusOr<PassLog> Rewritten(Graph& graph, const Settings& settings,
                                  const Pipeline& pipeline) {
  if (settings.run == Lines{"fold"}) return pipeline.Fold(graph, settings.options);
  if (settings.run != Lines{"lower"}) {
    return pipeline.RunRewrites(graph, settings.run, settings.options);
  }
  LOWBIT_ASSIGN_OR_RETURN(Report report, pipeline.Lower(graph, settings.options));
  return std::move(report.log);
}

absl::StatusOr<Trial> Try(const GoldenCase& test, const Pipeline& pipeline) {
  Trial trial;
  LOWBIT_ASSIGN_OR_RETURN(trial.settings, ParseSettings(test));
  LOWBIT_ASSIGN_OR_RETURN(
      trial.before, ParseGraph(test.before, test.path, test.before_line, &pipeline.registry().ops));
  trial.after = trial.before;
  LOWBIT_ASSIGN_OR_RETURN(trial.log, Rewritten(trial.after, trial.settings, pipeline));
  return trial;
}

absl::Status CheckValues(const Trial& trial, const Evaluator& evaluator) {
  const Settings& settings = trial.settings;
  EquivalenceOptions options = settings.equivalence;
  if (settings.numerics == "none" || (trial.log.applied.empty() && options.expected.empty())) {
    return absl::OkStatus();
  }
  const std::map<std::string, Exactness> classes = {{"", NumericsOf(trial.log)},
                                                    {"exact", Exactness::kExact},
                                                    {"close", Exactness::kReal},
                                                    {"lossy", Exactness::kLossy}};
  const auto numerics = classes.find(settings.numerics);
  if (numerics == classes.end()) return Invalid("numerics are exact, close, lossy or none");
  options.numerics = numerics->second;
  options.bounds = settings.bound ? std::vector(trial.before.results().size(), *settings.bound)
                                  : OutputBounds(trial.before, trial.log);
  LOWBIT_RETURN_IF_ERROR(CheckEquivalent(trial.before, trial.after, evaluator, options));
  if (options.numerics != Exactness::kLossy || options.bounds) return absl::OkStatus();
  // Bounds that hold within the graph, and not at its outputs, take a verification.
  LOWBIT_ASSIGN_OR_RETURN(const Verification verification,
                          Verify(trial.before, trial.after, evaluator, {.log = &trial.log}));
  if (verification.verdict() == Verification::Verdict::kPassed) return absl::OkStatus();
  return Invalid("the case needs a `bound:`, or rewrites that keep to their own\n",
                 ToString(verification));
}

std::string Transcript(const Trial& trial) {
  const std::string after = PrintGraph(trial.after);
  std::string text = after == PrintGraph(trial.before) ? "--- unchanged\n" : "--- after\n" + after;
  for (const PassLog::Refusal& refusal : trial.log.refusals) {
    absl::StrAppend(&text, "declined %", refusal.node, ": ", refusal.why.code, "\n");
  }
  for (const PassLog::Note& note : trial.log.notes) {
    absl::StrAppend(&text, "note ", note.rewrite, " %", note.node, ": ", note.text, "\n");
  }
  return text;
}

absl::Status CheckRefusals(const Trial& trial) {
  for (const PassLog::Refusal& refusal : trial.log.refusals) {
    if (refusal.why.reason.empty()) return Invalid(refusal.why.code, " gives no reason");
  }
  // Whole pipelines also name layers and drop unused nodes.
  const bool whole = trial.settings.run == Lines{"lower"} || trial.settings.run == Lines{"fold"};
  if (!whole && trial.log.applied.empty() && PrintGraph(trial.before) != PrintGraph(trial.after)) {
    return Invalid("no rewrite was applied, yet the graph changed");
  }
  return absl::OkStatus();
}

// Reads the file again, since regenerating earlier cases has moved its lines.
absl::Status Regenerate(const GoldenCase& test, const std::string& transcript) {
  LOWBIT_ASSIGN_OR_RETURN(const Lines lines, ReadLines(test.path));
  LOWBIT_ASSIGN_OR_RETURN(const std::vector<GoldenCase> cases, SplitCases(lines, test.path));
  for (const GoldenCase& current : cases) {
    if (current.name != test.name) continue;
    const auto first = lines.begin() + current.expected_line - 1;
    const auto last = first + absl::c_count(current.expected, '\n');
    return WriteFile(test.path,
                     JoinLines(lines.begin(), first) + transcript + JoinLines(last, lines.end()));
  }
  return Invalid("the case is no longer in its file");
}

absl::Status Check(const GoldenCase& test, const Pipeline& pipeline, bool regenerate) {
  LOWBIT_ASSIGN_OR_RETURN(const Trial trial, Try(test, pipeline));
  LOWBIT_RETURN_IF_ERROR(CheckGraph(trial.after));
  LOWBIT_RETURN_IF_ERROR(CheckRefusals(trial));
  const std::string transcript = Transcript(trial);
  if (const absl::Status values = CheckValues(trial, pipeline.evaluator()); !values.ok()) {
    return Invalid(values.message(), "\n", transcript);
  }
  if (transcript == test.expected) return absl::OkStatus();
  if (regenerate) return Regenerate(test, transcript);
  return Invalid("expected\n", test.expected, "but got\n", transcript);
}

}  // namespace

absl::StatusOr<std::vector<GoldenCase>> ReadGoldenFile(const std::string& path) {
  LOWBIT_ASSIGN_OR_RETURN(const Lines lines, ReadLines(path));
  return SplitCases(lines, path);
}

absl::StatusOr<PassLog> RunGolden(const GoldenCase& test, const Pipeline& pipeline) {
  LOWBIT_ASSIGN_OR_RETURN(Trial trial, Try(test, pipeline));
  return std::move(trial.log);
}

absl::Status CheckGolden(const GoldenCase& test, const Pipeline& pipeline, bool regenerate) {
  return Within(absl::StrCat(test.path, ":", test.line, ": ", test.name),
                Check(test, pipeline, regenerate));
}

}  // namespace lowbit
