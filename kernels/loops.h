// The innermost loops, which isa/ implements once and the build compiles per instruction set.
// Every set gives the same bits. Pointers may have any alignment unless noted.
#pragma once

#include <cstdint>

namespace lowbit {

// The types that the processor computes in.
enum class Native : uint8_t { kBool, kU8, kI8, kU16, kI16, kU32, kI32, kU64, kI64, kF32, kF64 };

// Map loops and products read and write whole blocks of this many elements.
inline constexpr int64_t kLoopBlock = 16;

// A large transposition takes blocks of this many columns, and of kTransposeBlockRows / width rows.
constexpr int64_t TransposeStrip(int64_t width) { return (width < 4 ? 512 : 256) / width; }
inline constexpr int64_t kTransposeBlockRows = 256;
// Its working memory: two blocks of padded rows.
inline constexpr int64_t kTransposeStageBytes = (TransposeStrip(1) + 64) * kTransposeBlockRows * 2;

// Element i of an operand is data[i]. One that repeats is a single block of equal elements.
struct Stream {
  enum class Storage : uint8_t { kWorkingType, kU8, kI8 };

  const void* data;
  bool repeats;
  // A map loop of three or more f32 widens bytes itself, in an operand that does not repeat.
  Storage storage = Storage::kWorkingType;
};

enum class Function : uint8_t {
  kAbs,
  kNegate,
  kRelu,
  kFloor,
  kCeil,
  kRound,
  kSqrt,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kPRelu,
  kEqual,  // Comparisons give 0 or 1.
  kLess,
  kLessEqual,
  kWhere,
  kScaleShift,
  kDivideShift,  // x / scale + shift
  kQuantize,
  kDequantize,
  kFakeQuantize,
};

// How a type that the processor lacks is stored.
struct Encoding {
  static constexpr int32_t kNone = -1;

  int32_t bits = 0;
  // Of floats. The codes have no sign, except a NaN that takes the place of -0.
  int32_t mantissa_bits = 0;
  int32_t bias = 0;
  int32_t largest = 0;
  int32_t infinity = kNone;
  int32_t nan = 0;
  int32_t overflow = 0;  // What a magnitude past the largest becomes: that code or the next.
  // Of packed elements. Packing clamps to this range, and unpacking extends the sign if low < 0.
  int8_t low = INT8_MIN;
  int8_t high = INT8_MAX;
};

// The attributes of the quantizers.
struct MapOptions {
  // Rounds the magnitude, unless it says otherwise.
  enum class Rounding : uint8_t { kHalfEven, kHalfUp, kHalfDown, kFloor, kCeil, kDown, kUp };

  double low = 0;  // The range of the codes.
  double high = 0;
  double top_level = 0;
  Rounding rounding = Rounding::kHalfEven;
  bool zero_first = false;
  bool whole = false;    // Whether FakeQuantize rounds its result.
  bool bytes = false;    // Whether a quantizer writes each code as one byte.
  bool nibbles = false;  // Or two to a byte. Only kQuantize with the default rounding can.
  const Encoding* small_float = nullptr;  // Of those bytes, if they are floats.
};

using MapLoop = void (*)(const Stream* in, const MapOptions& options, void* out, int64_t count);

using CastLoop = void (*)(const void* in, const Encoding& encoding, void* out, int64_t count);

// Row-major matrices, with strides in elements. The rows of b and c have room for whole blocks.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const void* a;
  int64_t a_stride;
  const void* b;
  int64_t b_stride;
  void* c;
  int64_t c_stride;
  bool accumulate;  // c += a * b, not c = a * b.
};

using ProductLoop = void (*)(const Product& product);

// Of binary exponents.
struct ExponentTally {
  int64_t count = 0;
  int64_t sum = 0;
  int64_t most = -1023;
};

struct Loops {
  const char* name;

  // Null unless `type` is a float, or the function is simple arithmetic of u8, i16 or i32.
  MapLoop (*find_map)(Function function, Native type);

  // Null unless one of the types is f32 or i32, or a byte becomes i16. Floats saturate when they
  // become integers.
  CastLoop (*find_cast)(Native from, Native to);
  CastLoop widen_float;   // To f32, from a byte or two each.
  CastLoop narrow_float;  // The inverse.
  CastLoop unpack;        // To a byte each.
  CastLoop pack;          // The inverse. Fills the last byte with zeros.

  // Writes each of `count` elements `times` times, and may overrun by a block.
  void (*repeat)(int width, const void* in, int64_t count, int64_t times, void* out);
  // out[column][row] = in[row][column]. Strides count elements, of 1, 2, 4 or 8 bytes.
  // `stage` is null if `in` is in the cache, and else kTransposeStageBytes of working memory.
  void (*transpose)(int width, const void* in, int64_t in_stride, int64_t rows, int64_t columns,
                    void* out, int64_t out_stride, void* stage);

  // Widens [low, high] to hold all values but NaN.
  void (*widen_bounds)(const double* values, int64_t count, double& low, double& high);
  // Adds values[i] - zeros[i] to negative[i] or to positive[i].
  void (*add_by_sign)(const double* values, const double* zeros, int64_t count, double* negative,
                      double* positive);
  // Takes the finite values whose exponents are at least `least`, which is -1022 or more.
  ExponentTally (*tally_exponents)(const double* values, int64_t count, int least);

  // These round each product and add them in order, so no cut into blocks changes a bit.
  ProductLoop multiply_f32;
  ProductLoop multiply_f64;
  // The elements of a and b are pairs of i16, whose dot products wrap in the i32 of c.
  ProductLoop multiply_pairs;
  // Interleaves each two rows of i16 into one of pairs. Rows have `stride` elements, in whole
  // blocks.
  void (*pair_rows)(const void* in, int64_t pairs, int64_t stride, void* out);
};

// The loops that this processor can run, fastest first. Null past the last.
const Loops* SupportedLoops(int rank = 0);

}  // namespace lowbit
