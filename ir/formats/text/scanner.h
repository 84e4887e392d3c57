// The tokens of the text format.
#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "lowbit/ir/status.h"

namespace lowbit::text {

// Whether `text` is one word: letters, digits and any of "_.+-/".
bool IsWord(absl::string_view text);
std::string Quote(absl::string_view text);
// A word that starts with a letter or "_" as it is, and anything else in quotes.
std::string QuoteIfNeeded(absl::string_view name);

// Reads tokens, skipping spaces and comments. The first error sticks and ends the input, so
// callers need to check only before they use what they read.
class Scanner {
 public:
  Scanner(absl::string_view text, std::string path, int first_line);

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }
  size_t position() const { return position_; }  // Of the next token.
  bool done() const { return position_ == text_.size(); }

  void Fail(size_t position, const absl::Status& status);
  // Fails with "expected `what`, found" the next token.
  void FailExpecting(absl::string_view what);

  char Peek() const { return done() ? '\0' : text_[position_]; }
  bool Accept(char symbol);
  void Expect(char symbol);

  absl::string_view PeekWord() const;  // Empty if something else comes next.
  absl::string_view Word(absl::string_view what);
  // Keywords match in any letter case.
  bool AcceptKeyword(absl::string_view keyword);
  void ExpectKeyword(absl::string_view keyword);

  std::string String();
  // A string without escapes, as it stands in the text.
  std::optional<absl::string_view> AcceptPlainString();
  std::string Name(absl::string_view what);  // A word or a string.
  int64_t Integer();

  // Items between brackets, with commas between them and maybe after the last.
  void List(char open, char close, absl::FunctionRef<void()> item);

  // How many elements single values have filled so far.
  int64_t& filled() { return filled_; }

 private:
  void Advance(size_t count);

  absl::string_view text_;
  std::string path_;
  int first_line_;
  size_t position_ = 0;
  int64_t filled_ = 0;
  absl::Status status_;
};

}  // namespace lowbit::text
