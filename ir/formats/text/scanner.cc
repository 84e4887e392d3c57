#include "lowbit/ir/formats/text/scanner.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "lowbit/ir/formats/printable.h"

namespace lowbit::text {
namespace {

// Text that is copied from a web page has these.
constexpr absl::string_view kNoBreakSpace = "\xC2\xA0";

bool IsWordCharacter(char c) {
  return absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '+' || c == '-' || c == '/';
}

}  // namespace

bool IsWord(absl::string_view text) {
  return !text.empty() && std::all_of(text.begin(), text.end(), IsWordCharacter);
}

std::string Quote(absl::string_view text) {
  return absl::StrCat("\"", Printable(absl::Utf8SafeCEscape(text)), "\"");
}

std::string QuoteIfNeeded(absl::string_view name) {
  const bool plain = IsWord(name) && (absl::ascii_isalpha(name[0]) || name[0] == '_');
  return plain ? std::string(name) : Quote(name);
}

Scanner::Scanner(absl::string_view text, std::string path, int first_line)
    : text_(absl::StripPrefix(text, "\xEF\xBB\xBF")),
      path_(std::move(path)),
      first_line_(first_line) {
  Advance(0);
}

void Scanner::Advance(size_t count) {
  position_ += count;
  while (!done()) {
    if (Peek() == '#') {
      position_ = std::min(text_.find_first_of("\r\n", position_), text_.size());
    } else if (absl::ascii_isspace(Peek())) {
      ++position_;
    } else if (absl::StartsWith(text_.substr(position_), kNoBreakSpace)) {
      position_ += kNoBreakSpace.size();
    } else {
      break;
    }
  }
}

void Scanner::Fail(size_t position, const absl::Status& status) {
  if (!ok() || status.ok()) return;
  int64_t line = first_line_;
  size_t line_start = 0;
  for (size_t i = 0; i < position; ++i) {
    if (text_[i] == '\n' || (text_[i] == '\r' && text_.substr(i, 2) != "\r\n")) {
      ++line;
      line_start = i + 1;
    }
  }
  const std::string place = absl::StrCat(line, ":", position - line_start + 1);
  status_ = Within(path_.empty() ? place : absl::StrCat(path_, ":", place), status);
  position_ = text_.size();
}

void Scanner::FailExpecting(absl::string_view what) {
  constexpr size_t kLongestShown = 40;
  const size_t length = std::clamp<size_t>(PeekWord().size(), 1, kLongestShown);
  const std::string found =
      done() ? "the end of the text"
             : absl::StrCat("'", absl::CHexEscape(text_.substr(position_, length)), "'");
  Fail(position_, Invalid("expected ", what, ", found ", found));
}

bool Scanner::Accept(char symbol) {
  if (Peek() != symbol) return false;
  Advance(1);
  return true;
}

void Scanner::Expect(char symbol) {
  if (!Accept(symbol)) FailExpecting(std::string{'\'', symbol, '\''});
}

absl::string_view Scanner::PeekWord() const {
  size_t end = position_;
  while (end < text_.size() && IsWordCharacter(text_[end])) ++end;
  return text_.substr(position_, end - position_);
}

absl::string_view Scanner::Word(absl::string_view what) {
  const absl::string_view word = PeekWord();
  if (word.empty()) FailExpecting(what);
  Advance(word.size());
  return word;
}

bool Scanner::AcceptKeyword(absl::string_view keyword) {
  if (!absl::EqualsIgnoreCase(PeekWord(), keyword)) return false;
  Advance(keyword.size());
  return true;
}

void Scanner::ExpectKeyword(absl::string_view keyword) {
  if (!AcceptKeyword(keyword)) FailExpecting(absl::StrCat("'", keyword, "'"));
}

std::optional<absl::string_view> Scanner::AcceptPlainString() {
  const size_t end = Peek() == '"' ? text_.find('"', position_ + 1) : absl::string_view::npos;
  if (end == absl::string_view::npos) return std::nullopt;
  const absl::string_view inside = text_.substr(position_ + 1, end - position_ - 1);
  if (absl::StrContains(inside, '\\') || absl::StrContains(inside, '\n')) return std::nullopt;
  Advance(end + 1 - position_);
  return inside;
}

std::string Scanner::String() {
  if (Peek() != '"') {
    FailExpecting("a string in double quotes");
    return "";
  }
  size_t end = position_ + 1;
  while (end < text_.size() && text_[end] != '"' && text_[end] != '\n') {
    end += text_[end] == '\\' ? 2 : 1;
  }
  std::string result;
  std::string error;
  if (end >= text_.size() || text_[end] != '"') {
    Fail(position_, Invalid("the string does not end on its line"));
  } else if (!absl::CUnescape(text_.substr(position_ + 1, end - position_ - 1), &result, &error)) {
    Fail(position_, Invalid("bad escape in a string: ", error));
  } else {
    Advance(end + 1 - position_);
  }
  return result;
}

std::string Scanner::Name(absl::string_view what) {
  return Peek() == '"' ? String() : std::string(Word(what));
}

int64_t Scanner::Integer() {
  const absl::string_view word = PeekWord();
  int64_t value = 0;
  if (!absl::SimpleAtoi(word, &value)) {
    FailExpecting("an integer");
    return 0;
  }
  Advance(word.size());
  return value;
}

void Scanner::List(char open, char close, absl::FunctionRef<void()> item) {
  Expect(open);
  while (ok() && Peek() != close) {
    item();
    if (!Accept(',')) break;
  }
  if (!Accept(close)) FailExpecting(absl::StrCat("',' or ", std::string{'\'', close, '\''}));
}

}  // namespace lowbit::text
