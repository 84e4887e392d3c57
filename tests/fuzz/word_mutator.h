// Random bytes seldom leave a text well formed, so this mostly swaps one word for another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/string_view.h"
#include "lowbit/passes/quantization/param.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace lowbit {

inline size_t MutateWords(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  // clang-format off
  constexpr absl::string_view kNumbers[] = {
      "0", "1", "2", "3", "-1", "-2", "33", "1,1", "", "?", "nan", "1073741824", "4294967296",
      "281474976710656", "9223372036854775807", "-9223372036854775808"};
  constexpr absl::string_view kTypes[] = {
      "f16", "f64", "u4", "i2", "i8", "u64", "i64", "bool", "string", "f8e5m2", "?", "dynamic"};
  // clang-format on
  std::minstd_rand random(seed);
  if (size == 0 || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);

  std::string text(data, data + size);
  const auto is_word = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
  const auto word_from = [&](size_t at) {
    while (at > 0 && is_word(text[at - 1])) --at;
    const auto first = std::find_if(text.begin() + static_cast<ptrdiff_t>(at), text.end(), is_word);
    return std::pair(first, std::find_if_not(first, text.end(), is_word));
  };
  const bool number = random() % 2 == 0;
  const size_t at = random() % size;
  const auto [first, last] =
      word_from(number ? std::min(text.find_first_of("0123456789", at), size) : at);
  const auto [other, other_end] = word_from(random() % size);
  std::string word(other, other_end);
  if (number) {
    word = std::string(last - first > 1 && absl::ascii_isalpha(*first)
                           ? kTypes[random() % std::size(kTypes)]
                           : kNumbers[random() % std::size(kNumbers)]);
  }
  text.replace(first, last, word);
  text.resize(std::min(text.size(), max_size));
  std::copy(text.begin(), text.end(), data);
  return text.size();
}

}  // namespace lowbit
