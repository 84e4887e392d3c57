#include "lowbit/ir/formats/inflate.h"

#include <algorithm>
#include <vector>

#include "absl/types/span.h"

namespace lowbit {
namespace {

constexpr int kEndOfBlock = 256;

// A canonical Huffman code, as a table that the next `bits` bits of the stream index.
struct Code {
  struct Entry {
    uint16_t symbol = 0;
    uint8_t length = 0;  // 0 where no code starts with these bits.
  };

  explicit Code(absl::Span<const uint8_t> lengths)
      : bits(*std::max_element(lengths.begin(), lengths.end())), table(size_t{1} << bits) {
    uint32_t code = 0;
    for (int length = 1; length <= bits; ++length, code <<= 1) {
      for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
        if (lengths[symbol] != length) continue;
        size_t index = 0;  // Codes are sent from their highest bit down.
        for (int bit = 0; bit < length; ++bit) index = index << 1 | (code >> bit & 1);
        for (; index < table.size(); index += size_t{1} << length) {
          table[index] = {static_cast<uint16_t>(symbol), static_cast<uint8_t>(length)};
        }
        ++code;
      }
    }
  }

  int bits;
  std::vector<Entry> table;
};

class Inflater {
 public:
  Inflater(absl::string_view stream, uint64_t most) : stream_(stream), most_(most) {}

  std::optional<std::string> Run() && {
    for (bool last = false; !last && ok();) {
      last = Take(1) != 0;
      const uint32_t kind = Take(2);
      if (kind == 0) CopyBlock();
      if (kind == 1) DecodeWithFixedCodes();
      if (kind == 2) DecodeWithOwnCodes();
      malformed_ |= kind == 3;
    }
    return ok() ? std::optional(std::move(out_)) : std::nullopt;
  }

 private:
  bool ok() const { return !malformed_ && position_ <= 8 * stream_.size() && out_.size() <= most_; }

  // Up to 16 bits. Those past the end are 0.
  uint32_t Peek(int count) const {
    uint32_t word = 0;
    absl::ClippedSubstr(stream_, position_ / 8).copy(reinterpret_cast<char*>(&word), sizeof(word));
    return word >> position_ % 8 & ((1U << count) - 1);
  }

  uint32_t Take(int count) {
    const uint32_t bits = Peek(count);
    position_ += count;
    return bits;
  }

  int TakeSymbol(const Code& code) {
    const Code::Entry entry = code.table[Peek(code.bits)];
    malformed_ |= entry.length == 0;
    position_ += entry.length;
    return entry.symbol;
  }

  // Lengths and distances have `steps` symbols for each doubling, and extra bits for the rest.
  size_t TakeNumber(int symbol, int steps) {
    const int extra = symbol / steps - 1;
    return extra <= 0 ? symbol : ((steps + symbol % steps) << extra) + Take(extra);
  }

  void CopyBlock() {
    position_ = (position_ + 7) / 8 * 8;
    const size_t size = Take(16);
    malformed_ |= (size ^ Take(16)) != 0xFFFF;
    const absl::string_view bytes = absl::ClippedSubstr(stream_, position_ / 8, size);
    out_.append(bytes.begin(), bytes.end());
    position_ += 8 * size;
  }

  void DecodeWithFixedCodes() {
    std::vector<uint8_t> lengths(288, 8);
    std::fill(lengths.begin() + 144, lengths.begin() + 256, 9);
    std::fill(lengths.begin() + 256, lengths.begin() + 280, 7);
    Decode(Code(lengths), Code(std::vector<uint8_t>(30, 5)));
  }

  void DecodeWithOwnCodes() {
    constexpr int kOrder[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    const size_t literals = Take(5) + 257;
    const size_t total = literals + Take(5) + 1;
    std::vector<uint8_t> lengths(std::size(kOrder));
    for (const int symbol : absl::MakeSpan(kOrder).first(Take(4) + 4)) lengths[symbol] = Take(3);
    const Code of_lengths(lengths);
    lengths.clear();
    while (lengths.size() < total && ok()) {
      const int symbol = TakeSymbol(of_lengths);
      if (symbol < 16) {
        lengths.push_back(symbol);
      } else if (symbol > 16) {
        lengths.resize(lengths.size() + (symbol == 17 ? 3 + Take(3) : 11 + Take(7)));
      } else if (lengths.empty()) {
        malformed_ = true;
      } else {
        lengths.resize(lengths.size() + 3 + Take(2), uint8_t{lengths.back()});
      }
    }
    malformed_ |= lengths.size() != total;
    const absl::Span<const uint8_t> both = lengths;
    if (ok()) Decode(Code(both.first(literals)), Code(both.subspan(literals)));
  }

  void Decode(const Code& literals, const Code& distances) {
    constexpr int kLongest = 285;
    for (int symbol = TakeSymbol(literals); symbol != kEndOfBlock && ok();
         symbol = TakeSymbol(literals)) {
      if (symbol < kEndOfBlock) {
        out_ += static_cast<char>(symbol);
        continue;
      }
      const size_t length = symbol == kLongest ? 258 : 3 + TakeNumber(symbol - kEndOfBlock - 1, 4);
      const size_t distance = 1 + TakeNumber(TakeSymbol(distances), 2);
      malformed_ |= symbol > kLongest || distance > out_.size();
      for (size_t i = 0; i < length && !malformed_; ++i) out_ += out_[out_.size() - distance];
    }
  }

  absl::string_view stream_;
  uint64_t most_;
  size_t position_ = 0;  // In bits.
  bool malformed_ = false;
  std::string out_;
};

}  // namespace

std::optional<std::string> Inflate(absl::string_view stream, uint64_t most) {
  return Inflater(stream, most).Run();
}

}  // namespace lowbit
